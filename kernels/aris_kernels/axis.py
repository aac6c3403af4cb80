"""Evenly spaced positions, which a kernel computes itself instead of reading a table."""

import math
from fractions import Fraction
from typing import NamedTuple

import torch

from aris_kernels.positions import Positions

# An int64 then holds positions up to 2^27, and 2^13 steps accumulate an error under 2^-23.
FRACTION_BITS = 36


class Axis(NamedTuple):
    """`length` outputs. Output i is centered on source coordinate `first + i * step`."""

    first: Fraction
    step: Fraction
    length: int

    @classmethod
    def from_lengths(cls, source_length: int, length: int) -> "Axis":
        step = Fraction(source_length, length)
        return cls((step - 1) / 2, step, length)

    def to_positions(self, device: torch.device) -> Positions:
        # Made on the device: an upload would synchronize, which a CUDA graph cannot.
        indices = torch.arange(self.length, dtype=torch.float64, device=device)
        return Positions.from_centers(
            float(self.first) + float(self.step) * indices, float(self.step)
        )

    def to_fixed_point(self) -> tuple[int, int]:
        """Return `first` and `step`, rounded up so that an integer position keeps its floor."""
        return math.ceil(self.first * 2**FRACTION_BITS), math.ceil(self.step * 2**FRACTION_BITS)
