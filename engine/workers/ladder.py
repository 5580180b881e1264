"""Steps down from the fastest backend to the first that works on this device and model."""

import logging
import textwrap
from collections.abc import Hashable, Sequence

import torch

from ..ops.audit import MismatchError
from ..ops.contract import Backend
from .self_check import SelfCheck

_verdicts: dict[tuple[Backend, Hashable], bool] = {}
"""Whether a backend works, by the key of its check. Every engine of the process goes by them."""


class Ladder:
    """Holds backends from the fastest to the safest. The last is taken on trust."""

    def __init__(self, backends: Sequence[Backend], check: SelfCheck) -> None:
        self._backends, self._check = list(backends), check
        self._descend([])

    @property
    def backend(self) -> Backend:
        return self._backends[0]

    def step_down(self, error: Exception) -> bool:
        """Gives up a backend that has failed after its check. Returns False if no other would do better."""
        # An op raises ValueError for a bad argument, which says nothing of the device.
        if len(self._backends) == 1 or isinstance(error, ValueError) or _is_out_of_memory(error):
            return False
        self._descend([self._reject(error)])
        return True

    def _descend(self, failures: list[str]) -> None:
        while len(self._backends) > 1:
            key = self.backend, self._check.key
            if key not in _verdicts:
                try:
                    if self._check.run(self.backend):
                        _verdicts[key] = True
                    break
                except Exception as error:  # A compiler or a driver can raise anything.
                    failures.append(self._reject(error))
            elif _verdicts[key]:
                break
            else:
                del self._backends[0]
        if failures:
            logging.getLogger("contrafuse").warning(
                "using the slower backend %r, because %s", self.backend.name, ", and ".join(failures)
            )

    def _reject(self, error: Exception) -> str:
        """Drops the current backend, and returns why."""
        cause = str(error) if isinstance(error, MismatchError) else f"{type(error).__name__}: {error}"
        device = self._check.device
        failure = f"{self.backend.name!r} failed on {device} ({textwrap.shorten(cause, 300)})"
        try:
            _probe(device)
        except Exception as broken:
            if not _is_out_of_memory(broken):
                raise RuntimeError(
                    f"the backend {failure} and left the device unusable; "
                    'start a new process, and pass backend="torch" (or --backend torch)'
                ) from error
        if not _is_out_of_memory(error):
            _verdicts[self.backend, self._check.key] = False
        del self._backends[0]
        return failure


def _probe(device: torch.device) -> None:
    """Raises if the device is of no more use to this process.

    After an illegal access every CUDA call fails. After a capture that could not be ended, torch may refuse
    only to draw from the default generator, which sampling needs.
    """
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.rand(1, device=device).item()


def _is_out_of_memory(error: Exception) -> bool:
    """Only torch's allocator has a class for it. The driver, Triton and cuBLAS say so in words."""
    named = any(words in str(error) for words in ("out of memory", "ALLOC_FAILED"))
    return named or isinstance(error, torch.OutOfMemoryError | MemoryError)
