"""The kernel benchmark's timings, with the machine that they were taken on."""

from collections.abc import Sequence
from dataclasses import dataclass

from contrafuse.bench import kernels
from contrafuse.bench.machine import Machine
from contrafuse.bench.output import cell, table
from contrafuse.errors import InputError
from contrafuse.loading import device_named


@dataclass(frozen=True)
class Report:
    machine: Machine
    tiny: bool
    rows: list[kernels.KernelTiming]

    def __str__(self) -> str:
        title = f"{self.machine}\nbfloat16, cold caches" + "; tiny sizes, as a rehearsal" * self.tiny
        header = ["op", "case", "fused µs", "GB/s", "eager µs", "compiled µs"]
        cells = (
            [
                *(row.op, row.case, cell(row.fused.microseconds, ".1f")),
                cell(row.fused.gigabytes_per_second, ".1f"),
                *(cell(peer.microseconds, ".1f") for peer in (row.eager, row.compiled)),
                *(
                    cell(peer.microseconds / row.fused.microseconds, ".2f")
                    for peer in (row.eager, row.compiled)
                ),
                cell(row.error, ".0e"),
            ]
            for row in self.rows
        )
        return table(title, [*header, "eager / fused", "compiled / fused", "error"], cells)


def measure(device_name: str | None, ops: Sequence[str], tiny: bool) -> Report:
    if unknown := [op for op in ops if op not in kernels.OPS]:
        raise InputError(f"unknown op {unknown[0]!r}; choose from {', '.join(kernels.OPS)}")
    device = device_named(device_name)
    return Report(Machine.of(device), tiny, list(kernels.run(device, tiny=tiny, ops=ops or kernels.OPS)))
