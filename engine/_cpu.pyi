from collections.abc import Callable
from typing import Literal

def instruction_sets() -> list[str]: ...
def bind(
    op: Literal["project", "attend", "full_attention", "activate", "step", "checksum"],
    instruction_set: str,
    count_threads: Callable[[], int],
    operands: tuple[object, ...],
    /,
) -> Callable[[], None]: ...
