"""The mapping from output pixels to source coordinates, along one axis.

Positions are computed from a pixel's index in the full output with exact fractions, so a tile or a
box has the same positions as the full image. Consecutive pixels are represented as a `range`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

HALF = Fraction(1, 2)

# Pairs are ordered (rows, columns).
Shape = tuple[int, int]
Region = tuple[range, range]


@dataclass(frozen=True)
class AxisGrid:
    """`length` output pixels. Pixel i covers `step` source pixels from `origin + i * step`."""

    length: int
    step: Fraction
    origin: Fraction = Fraction(0)

    @classmethod
    def from_lengths(cls, source_length: int, length: int) -> "AxisGrid":
        return cls(length, Fraction(source_length, length))

    @classmethod
    def identity(cls, length: int) -> "AxisGrid":
        return cls(length, Fraction(1))

    @property
    def is_identity(self) -> bool:
        return self.step == 1 and self.origin == 0

    def group_pixels(self, size: int) -> "AxisGrid":
        """Return the grid whose cells hold `size` pixels each. The last may extend past the end."""
        return AxisGrid(-(-self.length // size), self.step * size, self.origin)

    def scale_source(self, factor: Fraction) -> "AxisGrid":
        """Return this grid relative to a source that is upsampled by `factor`."""
        return AxisGrid(self.length, self.step * factor, self.origin * factor)

    def crop_source(self, source_start: int) -> "AxisGrid":
        """Return this grid relative to a source that is cropped to begin at `source_start`."""
        return replace(self, origin=self.origin - source_start)

    def get_center(self, pixel: int) -> Fraction:
        """Return a pixel's center, in coordinates where source pixel i is centered on i."""
        return self.origin + (pixel + HALF) * self.step - HALF

    def get_centers(self, pixels: range) -> NDArray[np.float64]:
        return float(self.get_center(pixels.start)) + np.arange(len(pixels)) * float(self.step)

    def get_source_range(self, pixels: range, radius: Fraction | int, source_length: int) -> range:
        """Return the source pixels within `radius` of the centers of `pixels`; at least one."""
        first = math.ceil(self.get_center(pixels.start) - radius)
        last = math.floor(self.get_center(pixels.stop - 1) + radius)
        return range(min(max(first, 0), source_length - 1), max(min(last + 1, source_length), 1))


SamplingGrid = tuple[AxisGrid, AxisGrid]


def create_grids(source: Sequence[int], output: Sequence[int]) -> SamplingGrid:
    """Return the grids that span a source of (height, width) with an output of (height, width)."""
    return AxisGrid.from_lengths(source[0], output[0]), AxisGrid.from_lengths(source[1], output[1])


def is_within(shape: Shape, max_shape: Shape | None) -> bool:
    return max_shape is None or (shape[0] <= max_shape[0] and shape[1] <= max_shape[1])


def format_shape(shape: Shape) -> str:
    """Return WIDTHxHEIGHT, as the command line writes sizes."""
    return f"{shape[1]}x{shape[0]}"


def round_half_up(value: Fraction) -> int:
    return math.floor(value + HALF)


def expand_range(pixels: range, margin: int, length: int) -> range:
    """Return `pixels` with `margin` added on each side, clipped to `range(length)`."""
    return range(max(pixels.start - margin, 0), min(pixels.stop + margin, length))


def get_query_range(
    grid: AxisGrid, pixels: range, tail_scale: int, tail_halo: int
) -> tuple[AxisGrid, range]:
    """Return the query grid and the query indices needed to decode `pixels`.

    A query covers `tail_scale` pixels. The indices are expanded by `tail_halo` on each side.
    """
    queries = grid.group_pixels(tail_scale)
    covering = range(pixels.start // tail_scale, -(-pixels.stop // tail_scale))
    return queries, expand_range(covering, tail_halo, queries.length)


def intersect_ranges(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def to_slice(pixels: range, start: int = 0) -> slice:
    """Return the slice that selects `pixels` from an array whose index 0 is pixel `start`."""
    return slice(pixels.start - start, pixels.stop - start)


def split_range(pixels: range, max_length: int) -> list[range]:
    """Split `pixels` into the fewest near-equal ranges of at most `max_length` pixels."""
    count = -(-len(pixels) // max_length)
    bounds = [pixels.start + len(pixels) * index // count for index in range(count + 1)]
    return list(map(range, bounds, bounds[1:]))


def reflect_indices(indices: NDArray[np.int64], length: int) -> NDArray[np.int64]:
    """Map indices into `range(length)` by symmetric reflection, which repeats the edge pixel."""
    wrapped = indices % (2 * length)
    return np.minimum(wrapped, 2 * length - 1 - wrapped)
