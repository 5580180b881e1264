"""Compiles the very launches that a function makes, for GPUs that this machine need not have.

    def scenario():  # at the top level of a test module; CPU tensors will do, since nothing runs
        bind_something(torch.empty(...))()

    for kernel in compiled(scenario):
        assert kernel.spilled == 0

The function runs once for each architecture, in a child process whose Triton driver describes that GPU.
Triton's own launcher specialises the arguments, so alignment hints and constants are those of a real launch.
"""

import inspect
import json
import linecache
import os
import re
import runpy
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

SHARED_BYTES = {75: 64 << 10, 80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}
"""The most that each architecture which we support gives one program."""
ARCHITECTURES = (80, 90)
"""Those whose machine code the tests inspect."""


@dataclass(frozen=True)
class Kernel:
    name: str
    architecture: int
    registers: int
    spilled: int
    """Bytes of stack for each thread."""
    shared: int
    """Bytes of shared memory."""
    ptx: str

    def __repr__(self):
        return f"{self.name} for sm_{self.architecture}"

    @property
    def fits(self):
        return self.shared <= SHARED_BYTES[self.architecture]

    @property
    def load_widths(self):
        """The bits that each global load instruction reads, asynchronous copies included."""
        return _load_widths(self.ptx)

    def load_widths_of(self, source):
        """The same, for the lines of Python that contain `source`."""
        files = dict(re.findall(r'\.file\s+(\d+)\s+"(.*?)"', self.ptx))
        # Newer LLVMs number an inline assembly's later lines as if they were the next lines of Python.
        ptx = re.sub(r"(\tmov\.u\d+ [^\n]*\n)\t\.loc[^\n]*\n", r"\1", self.ptx)
        pieces = re.findall(r"\.loc\s+(\d+) (\d+)(.*?)(?=\.loc\s|\Z)", ptx, re.DOTALL)
        return _load_widths(
            "".join(
                code for file, line, code in pieces if source in linecache.getline(files[file], int(line))
            )
        )


def _load_widths(ptx):
    loads = re.findall(r"\bld\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx)
    copies = re.findall(r"\bcp\.async\.c[ag]\.shared\.global[^;]*?\],\s*\[[^\]]*\],\s*(\w+)", ptx)
    return [int(lanes or 1) * int(bits) for lanes, bits in loads] + [8 * int(n, 0) for n in copies]


@cache
def compiled(scenario, *arguments, architectures=ARCHITECTURES):
    """Every distinct kernel that `scenario(*arguments)` launches. The arguments must survive JSON."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        each = pool.map(partial(_in_child, scenario, arguments), architectures)
        return [kernel for kernels in each for kernel in kernels]


def _in_child(scenario, arguments, architecture):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    with tempfile.NamedTemporaryFile("r") as report:
        job = [
            inspect.getfile(scenario),
            scenario.__name__,
            json.dumps(arguments),
            str(architecture),
            report.name,
        ]
        child = subprocess.run(
            [sys.executable, __file__, *job], env=environment, capture_output=True, text=True
        )
        assert child.returncode == 0, child.stderr
        kernels = [Kernel(**fields) for fields in json.load(report)]
    assert kernels, f"{scenario.__name__} launched no kernel"
    return kernels


def _compile(scenario, architecture):
    import triton
    from triton.backends.compiler import GPUTarget

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
            get_current_device=lambda: architecture,  # Triton keeps its kernels by device
            get_current_stream=lambda device: 0,
            utils=SimpleNamespace(
                get_device_properties=lambda device: {"max_shared_mem": SHARED_BYTES[device]}
            ),
        )
    )
    launch, binaries = triton.JITFunction.run, {}

    def compile_only(function, *args, warmup, **kwargs):
        binary = launch(function, *args, warmup=True, **kwargs)
        binaries[binary.hash] = binary

    triton.JITFunction.run = compile_only
    scenario()
    triton.JITFunction.run = launch

    for binary in binaries.values():
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            Path(cubin.name).write_bytes(binary.asm["cubin"])
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name])
        registers, stack = map(int, re.search(rb"REG:(\d+) STACK:(\d+)", usage).groups())
        yield Kernel(binary.name, architecture, registers, stack, binary.metadata.shared, binary.asm["ptx"])


def _main(path, name, arguments, architecture, report):
    scenario = partial(runpy.run_path(path)[name], *json.loads(arguments))
    kernels = [asdict(kernel) for kernel in _compile(scenario, int(architecture))]
    Path(report).write_text(json.dumps(kernels))


if __name__ == "__main__":
    _main(*sys.argv[1:])
