"""A request that is answered by a process of its own."""

import subprocess
import time
from collections.abc import Sequence
from typing import NamedTuple

from contrafuse.errors import InputError


class Timing(NamedTuple):
    shell_s: float
    """From the start of the process to its end."""
    request_s: float
    """From the image to the last token, once the model has loaded."""
    tower_s: float
    token_ms: float
    """The mean over the tokens after the first."""
    tokens: int


def timed(command: Sequence[object]) -> tuple[float, str, str]:
    """Returns the seconds that the command took, its standard output and its standard error."""
    words, began = list(map(str, command)), time.perf_counter()
    done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        last = done.stderr.strip().rpartition("\n")[2]
        raise InputError(f"`{' '.join(words[:4])} …` ended with status {done.returncode}: {last}")
    return time.perf_counter() - began, done.stdout, done.stderr
