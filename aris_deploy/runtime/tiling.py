"""The positions of fixed tiles along one axis, and the output pixels that each contributes.

The output depends on the tiles, so they are determined by the image and the model, never by memory.
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from aris_deploy.core.geometry import intersect_ranges
from aris_deploy.models.manifest import UNLIMITED
from aris_deploy.models.spec import ModelSpec

# Tile size divided by stride. A tile contributes its central half, so "auto" covers each pixel
# once, and "paper", the released protocol, averages two tiles along each axis.
STRIDES_PER_TILE = {"auto": 2, "paper": 4}
# For the local plugin. A margin of 16 is one HAT window, and costs 1.8 times an untiled pass.
BACKBONE_TILE = 128
BACKBONE_MARGIN = 16


class TileSpan(NamedTuple):
    start: int  # the tile's first source pixel
    origin: int  # the tile's first output pixel
    valid: range  # the output pixels that it contributes


@dataclass(frozen=True)
class Tiling:
    length: int
    tile: int
    stride: int
    scale: Fraction
    margin: int  # source pixels at each side of a tile whose output is discarded
    unit: int = 1  # tiles begin at multiples of this

    @property
    def output_length(self) -> int:
        return math.ceil(self.length * self.scale)

    @property
    def last_start(self) -> int:
        """The last tile's start, aligned to an output pixel. Reflection pads it past the end."""
        unit = math.lcm(self.unit, self.scale.denominator)
        return max(-((self.tile - self.length) // unit) * unit, 0)

    @property
    def _valid_length(self) -> int:
        """A multiple of the stride, so that every pixel is covered by equally many tiles."""
        return (self.tile - 2 * self.margin) // self.stride * self.stride

    def get_needed_range(self, spans: list[TileSpan]) -> range:
        """Return a range of a tile's output that covers all `spans`. It has 4 possible values."""
        center = range(
            self._to_output_index(self.margin), math.ceil((self.tile - self.margin) * self.scale)
        )
        needs_start = any(span.valid.start - span.origin < center.start for span in spans)
        needs_end = any(span.valid.stop - span.origin > center.stop for span in spans)
        return range(
            0 if needs_start else center.start,
            self._to_output_index(self.tile) if needs_end else center.stop,
        )

    def get_spans(self, pixels: range) -> list[TileSpan]:
        """Return the tiles that contribute to `pixels`, in order."""
        if not self.last_start:
            return [TileSpan(0, 0, intersect_ranges(range(self.output_length), pixels))]
        last_regular = self.last_start // self.stride * self.stride
        # The midpoint between the centers of the last regular tile and the end-aligned tile.
        middle = Fraction(last_regular + self.last_start + self._valid_length, 2) + self.margin
        boundary = math.ceil(middle * self.scale)
        earliest = max(math.floor(pixels.start / self.scale) - self.tile, 0)
        latest = min(math.ceil(pixels.stop / self.scale), last_regular)

        valid_ranges = {
            start: range(
                self._to_output_index(start + self.margin) if start else 0,
                min(self._to_output_index(start + self.margin + self._valid_length), boundary),
            )
            for start in range(earliest // self.stride * self.stride, latest + 1, self.stride)
        }
        first_of_last = (
            valid_ranges[self.last_start].start if self.last_start in valid_ranges else boundary
        )
        valid_ranges[self.last_start] = range(first_of_last, self.output_length)
        return [
            TileSpan(start, self._to_output_index(start), overlap)
            for start, valid in valid_ranges.items()
            if (overlap := intersect_ranges(valid, pixels))
        ]

    def _to_output_index(self, source_pixel: int) -> int:
        return math.floor(source_pixel * self.scale)


def create_backbone_tiling(
    spec: ModelSpec,
    length: int,
    scale: Fraction = Fraction(1),
    min_size: int = 1,
    max_size: int = UNLIMITED,
    tile_size: int | None = None,
) -> Tiling:
    """Return a continuous model's tiling of one axis.

    Args:
        spec: The model's specification.
        length: The axis's length in source pixels.
        scale: An exported graph's fixed scale, or 1 for tiles that decode any grid.
        min_size: The minimum tile size.
        max_size: The maximum of `tile_size`.
        tile_size: Replaces the default tile size.
    """
    # At a fixed scale, tiles must begin on query boundaries.
    unit = 1 if scale == 1 else (scale / spec.tail_scale).denominator
    step = math.lcm(spec.input_step, scale.denominator)
    requested_size = min(tile_size, max_size // step * step) if tile_size else BACKBONE_TILE
    tile = step if spec.fixed_input_size else -(-max(requested_size, min_size) // step) * step
    margin = min(BACKBONE_MARGIN, tile // 4)
    if spec.halo is not None:
        margin = spec.halo + 2 * spec.tail_halo + 3
        tile = -(-max(tile, 8 * margin) // step) * step
    stride = (tile - 2 * margin) // unit * unit
    tile = min(tile, -(-max(length, min_size) // step) * step)
    return Tiling(length, tile, stride, scale, margin, unit)
