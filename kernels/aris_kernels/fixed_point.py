"""Triton helpers that decode the result of `Axis.to_fixed_point`."""

import triton
import triton.language as tl

from aris_kernels import axis

FRACTION_BITS = tl.constexpr(axis.FRACTION_BITS)
# The fraction bits that float32 represents exactly.
MANTISSA_BITS = tl.constexpr(23)


@triton.jit
def locate(index: tl.tensor, first: tl.tensor, step: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the floor and the fractional part of output `index`'s position."""
    position = first.to(tl.int64) + tl.cast(index, tl.int64) * step
    fraction = (position >> (FRACTION_BITS - MANTISSA_BITS)).to(tl.int32) & (2**MANTISSA_BITS - 1)
    return (position >> FRACTION_BITS).to(tl.int32), fraction.to(tl.float32) * 2.0**-MANTISSA_BITS


@triton.jit
def clamp_index(index: tl.tensor, length: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(index, 0), length - 1)
