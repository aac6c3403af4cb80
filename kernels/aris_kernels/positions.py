"""The positions of output samples in source coordinates."""

from typing import NamedTuple

import torch
from torch import Tensor

# The resolution of the Triton kernels' fractions.
INTEGER_TOLERANCE = 2.0**-23


class Positions(NamedTuple):
    """Positions along one axis, split into floor and fraction so that float32 suits any size."""

    floor_index: Tensor  # int32: the floor of the position; may be out of bounds
    fraction: Tensor  # float32, 0..1: the position minus its floor
    cell: float | Tensor  # the distance between outputs; a tensor in export and in `per_sample`

    @classmethod
    def from_centers(
        cls, centers: Tensor, cell: float | Tensor, tolerance: float | Tensor = INTEGER_TOLERANCE
    ) -> "Positions":
        """Split `centers`, given in source coordinates, into floor and fraction.

        A center within `tolerance` of an integer is that integer. Its rounding error would
        otherwise select the neighbors, and at high contrast attention can favor one of weight 0.
        """
        floor = (centers + tolerance).floor()
        fraction = centers - floor
        return cls(floor.int(), (fraction * (fraction > tolerance)).float(), cell)

    @classmethod
    def from_lengths(cls, length: int, count: int) -> "Positions":
        """Return the positions of `count` outputs that span `length` source pixels, on the CPU."""
        indices = torch.arange(count, dtype=torch.float64, device="cpu")
        return cls.from_centers((indices + 0.5) * (length / count) - 0.5, length / count)

    def to(self, device: torch.device) -> "Positions":
        return Positions(self.floor_index.to(device), self.fraction.to(device), self.cell)
