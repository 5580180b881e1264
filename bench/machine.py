"""What a figure was measured on. Nothing here names a host, a user or a path."""

import os
import platform
import re
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Self

import torch

_DISTRIBUTIONS = ("contrafuse", "torch", "transformers", "triton", "flash-attn", "llama-cpp-python")


@dataclass(frozen=True)
class Machine:
    device: str
    """The processor that the model ran on."""
    cpu: str
    cores: int | None
    threads: int
    torch_cpu_capability: str
    system: str
    versions: dict[str, str]

    @classmethod
    def of(cls, device: torch.device) -> Self:
        versions = {"python": platform.python_version()}
        for distribution in _DISTRIBUTIONS:
            with suppress(PackageNotFoundError):
                versions[distribution] = version(distribution)
        name = cpu = _cpu_name()
        if device.type == "cuda":
            name, versions["cuda"] = torch.cuda.get_device_name(device), str(torch.version.cuda)
        capability, system = torch.backends.cpu.get_cpu_capability(), platform.system()
        return cls(name, cpu, os.cpu_count(), torch.get_num_threads(), capability, system, versions)

    def __str__(self) -> str:
        threads = f", {self.threads} thread{'s' * (self.threads > 1)}" if self.device == self.cpu else ""
        libraries = ", ".join(f"{name} {self.versions[name]}" for name in ("torch", "transformers"))
        return f"{self.device}{threads}; {libraries}"


def _cpu_name() -> str:
    listing = Path("/proc/cpuinfo")
    text = listing.read_text() if listing.exists() else ""
    facts = dict(re.findall(r"^(model name|cpu family|model)\s*: (.+)$", text, re.MULTILINE))
    if len(facts) < 3:
        return platform.processor() or platform.machine()
    # A virtual machine's model name often leaves out the generation.
    return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"
