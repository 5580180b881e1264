# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Where Triton needs help: operations that its interpreter gets wrong, and a fact its compiler loses."""

import math
from collections.abc import Iterator

import triton
import triton.language as tl
from torch import Tensor

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def narrow(x, dtype: tl.constexpr):
    """Rounds float32 to the nearest value of `dtype`, ties to even."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16).to(dtype, bitcast=True)
    else:
        rounded = x.to(dtype)
    return rounded


@triton.jit
def widen(weights, dtype: tl.constexpr):
    """Turns int8 weights into `dtype`, which holds them exactly. Others have that dtype already."""
    if weights.dtype == tl.int8:
        weights = narrow(weights.to(tl.float32), dtype)
    return weights


@triton.jit
def dot(a, b, total=None):
    """total + a @ b in float32, never through TF32."""
    if INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")


def alignment(width: int, *tensors: Tensor) -> int:
    """The bytes, up to 16, on which every row of `width` elements starts in all the tensors.

    The compiler forgets this when `tl.where` chooses between pointers, and then moves one element at a time.
    """
    return math.gcd(16, width * tensors[0].itemsize, *(tensor.data_ptr() for tensor in tensors))


def _count(start: tl.tensor, stop: tl.tensor, step: int) -> Iterator[tl.tensor]:
    while start < stop:
        yield start
        start += step


# A range whose bounds are known only at run time. The interpreter of Triton 3.6 cannot turn such a bound
# into an int under NumPy 2.4 and later, and the compiler does not pipeline a `while` loop.
dynamic_range = _count if INTERPRETED else tl.range
