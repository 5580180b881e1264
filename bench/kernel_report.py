"""The kernel benchmark's timings, with the machine that they were taken on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from contrafuse.loading import device_named

from . import kernels
from .machine import Machine
from .output import cell, table


@dataclass(frozen=True)
class Report:
    machine: Machine
    tiny: bool
    rows: list[kernels.KernelTiming]

    def __str__(self) -> str:
        title = f"{self.machine}\nbfloat16, cold caches" + "; tiny sizes, as a rehearsal" * self.tiny
        header = ["op", "case", "fused µs", "GB/s", "eager µs", "compiled µs"]
        header += ["eager / fused", "compiled / fused", "error"]
        notes = [
            f"\ntorch cannot compile {row.op}, {row.case}: {row.why_not_compiled}"
            for row in self.rows
            if row.why_not_compiled
        ]
        return "\n".join([table(title, header, map(_cells, self.rows)), *notes])


def _cells(row: kernels.KernelTiming) -> list[str]:
    fused, peers = row.fused, [peer.microseconds if peer else None for peer in (row.eager, row.compiled)]
    return [
        row.op,
        row.case,
        *(cell(figure, ".1f") for figure in (fused.microseconds, fused.gigabytes_per_second, *peers)),
        *(cell(peer, ".2f", 1 / fused.microseconds) for peer in peers),
        cell(row.error, ".0e"),
    ]


def measure(
    device_name: str | None, ops: Sequence[str], tiny: bool, save: Callable[[Report], object]
) -> Report:
    """`save` gets the report so far after each case, so that a run that is cut short leaves its figures."""
    device = device_named(device_name)
    report = Report(Machine.of(device), tiny, [])
    for row in kernels.run(device, tiny=tiny, ops=ops or kernels.OPS):
        report.rows.append(row)
        save(report)
    return report
