"""The stage of a network that has one integer scale, and takes any input size."""

import math
from dataclasses import dataclass
from fractions import Fraction
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from aris_deploy.core.errors import InputError
from aris_deploy.core.geometry import (
    Region,
    Shape,
    expand_range,
    intersect_ranges,
    is_within,
    to_slice,
)
from aris_deploy.core.resampling import Array, get_device_kwargs
from aris_deploy.models.manifest import Limits
from aris_deploy.models.spec import ExecutionMode, FixedScale, ModelSpec
from aris_deploy.runtime.stages import HALOS_PER_BLOCK, ExecutionContext, Plan, Stage

MAX_OVERLAP = 64
# Tiles begin at multiples of this, so their attention windows and pooling cells are the image's.
TILE_ALIGNMENT = 32
# A tile on the border of two blocks is computed for both.
TILES_PER_BLOCK = 8


class Tile(NamedTuple):
    """Along one axis."""

    source: range
    output: range  # the pixels that it contributes to
    weights: NDArray[np.float32]  # of those pixels


@dataclass(frozen=True)
class HaloTiling:
    """One tile per block, which overlaps its neighbors by the receptive field. It is exact."""

    length: int
    scale: int
    halo: int
    min_size: int

    def get_tiles(self, pixels: range) -> list[Tile]:
        covered = range(pixels.start // self.scale, -(-pixels.stop // self.scale))
        source = expand_range(covered, self.halo, self.length)
        # Real pixels are preferred to padding, which would hide the image's edge from the network.
        stop = min(max(source.stop, source.start + self.min_size), self.length)
        source = range(max(min(source.start, stop - self.min_size), 0), stop)
        return [Tile(source, pixels, np.ones(len(pixels), np.float32))]

    def get_max_source_length(self, pixel_count: int) -> int:
        return min(max(pixel_count // self.scale + 2 + 2 * self.halo, self.min_size), self.length)


@dataclass(frozen=True)
class BlendedTiling:
    """Fixed tiles. The outer quarters of an overlap are discarded, and its center cross-fades."""

    length: int
    scale: int
    size: int
    step: int  # tile sizes are multiples of this

    def get_tiles(self, pixels: range) -> list[Tile]:
        if self.length <= self.size:
            return [Tile(range(self.length), pixels, np.ones(len(pixels), np.float32))]
        overlap = min(self.size // 4, MAX_OVERLAP)
        alignment = math.lcm(self.step, math.gcd(TILE_ALIGNMENT, overlap))
        stride = max((self.size - overlap) // alignment * alignment, self.step)
        overlap, last_index = self.size - stride, -((self.size - self.length) // stride)
        first_index = max((pixels.start // self.scale - self.size) // stride, 0)
        tiles = []
        for index in range(first_index, min(pixels.stop // self.scale // stride, last_index) + 1):
            start = index * stride
            stop = min(start + self.size, self.length)
            output = intersect_ranges(range(start * self.scale, stop * self.scale), pixels)
            positions = (np.arange(output.start, output.stop) + 0.5) / self.scale - start
            weights = _fade_in(positions, overlap) if index else np.ones_like(positions)
            if index < last_index:
                weights -= _fade_in(positions - stride, overlap)
            else:  # a short tile would give pooling layers too little context
                start = -((self.size - self.length) // alignment) * alignment
            if len(used := np.flatnonzero(weights)):
                span = slice(used[0], used[-1] + 1)
                tiles.append(Tile(range(start, stop), output[span], weights[span].astype("f4")))
        return tiles

    def get_max_source_length(self, pixel_count: int) -> int:
        return min(pixel_count // self.scale + 2 * self.size, self.length)


def _fade_in(positions: NDArray[np.float64], overlap: int) -> NDArray[np.float64]:
    if not overlap:
        return (positions > 0).astype(np.float64)
    return np.clip(2 * positions / overlap - 0.5, 0, 1)


AxisTiling = HaloTiling | BlendedTiling


@dataclass(frozen=True)
class FixedScalePass(Stage):
    runs_network = True

    spec: ModelSpec
    fixed: FixedScale
    min_shape: Shape
    tilings: tuple[AxisTiling, AxisTiling]

    @classmethod
    def create(
        cls, spec: ModelSpec, source: Shape, limits: Limits, tile_size: int | None
    ) -> "FixedScalePass":
        """`tile_size` overrides the model's. A model with a halo has none."""
        fixed, step = spec.fixed, spec.input_step
        assert fixed
        if tile_size and not fixed.allows_tiling:
            raise InputError(f"this model tiles by itself, so it takes no tile_size={tile_size}")
        min_rows, min_columns = (max(length, fixed.min_size) for length in limits.min_shape)

        def create_tiling(length: int, min_size: int, max_size: int) -> AxisTiling:
            if spec.halo is not None:
                return HaloTiling(length, fixed.scale, spec.halo, min_size)
            size = max(tile_size or fixed.tile_size or length, min_size)
            return BlendedTiling(length, fixed.scale, min(-(-size // step) * step, max_size), step)

        rows, columns = map(create_tiling, source, (min_rows, min_columns), limits.max_shape)
        return cls(spec, fixed, (min_rows, min_columns), (rows, columns))

    @property
    def needs_whole_source(self) -> bool:
        return self.fixed.tile_size is None and any(
            isinstance(tiling, BlendedTiling) and tiling.size >= tiling.length
            for tiling in self.tilings
        )

    @property
    def has_adjustable_tiles(self) -> bool:
        return self.fixed.allows_tiling and (self.get_min_source_size() or 0) > max(self.min_shape)

    def get_scale(self, axis: int) -> Fraction:
        return Fraction(self.fixed.scale)

    def get_source_range(self, axis: int, pixels: range) -> range:
        sources = [tile.source for tile in self.tilings[axis].get_tiles(pixels)]
        return range(min(source.start for source in sources), sources[-1].stop)

    def get_max_source_length(self, axis: int, pixel_count: int) -> int:
        return self.tilings[axis].get_max_source_length(pixel_count)

    def get_min_source_size(self) -> int | None:
        sizes = [tiling.size for tiling in self.tilings if isinstance(tiling, BlendedTiling)]
        return max(sizes, default=None)

    def get_preferred_source_size(self) -> int:
        tile_size = self.get_min_source_size()
        return TILES_PER_BLOCK * tile_size if tile_size else HALOS_PER_BLOCK * (self.spec.halo or 0)

    def fits_limits(self, limits: Limits, source: Shape, output: Shape) -> bool:
        return self.spec.halo is None or is_within(source, limits.max_shape)

    def execute(
        self, context: ExecutionContext, planes: Array, source: Region, region: Region
    ) -> Array:
        backend, device = context.backend, get_device_kwargs(planes)
        xp, scale = backend.xp, self.fixed.scale
        result = xp.zeros((len(planes), 3, *map(len, region)), dtype=planes.dtype, **device)
        axes = (self.tilings[axis].get_tiles(region[axis]) for axis in (0, 1))
        for rows, columns in product(*axes):
            tiles = rows, columns
            shape = self._get_padded_shape((len(rows.source), len(columns.source)))
            row_indices, column_indices = (
                xp.asarray(_pad_indices(tile.source, size) - pixels.start, **device)
                for tile, size, pixels in zip(tiles, shape, source, strict=True)
            )
            needed_rows, needed_columns = (
                range(tile.output.start - origin, tile.output.stop - origin)
                for tile, origin in ((tile, tile.source.start * scale) for tile in tiles)
            )
            weights = xp.asarray(rows.weights[:, None], **device)
            weights = weights * xp.asarray(columns.weights, **device)
            targets = (
                to_slice(rows.output, region[0].start),
                to_slice(columns.output, region[1].start),
            )
            for index in range(len(planes)):
                inputs = planes[index, None][..., row_indices, :][..., column_indices]
                needed = needed_rows, needed_columns
                pixels = backend.run_tiles(inputs, Fraction(scale), needed, context.plan.chunk)
                result[index, :, *targets] += pixels[0] * weights
        return backend.check_finite(result)

    def estimate_bytes(self, mode: ExecutionMode, source: Shape, output: Shape, plan: Plan) -> int:
        rows, columns = (
            min(tiling.size, length) if isinstance(tiling, BlendedTiling) else length
            for tiling, length in zip(self.tilings, source, strict=True)
        )
        tile = self._get_padded_shape((rows, columns))
        per_tile = self.spec.memory.estimate_pass(mode, tile, output, self.get_scales(), plan.chunk)
        return mode.get_plane_bytes(output) + per_tile

    def _get_padded_shape(self, shape: Shape) -> Shape:
        step = self.spec.input_step
        rows, columns = (-(-size // step) * step for size in map(max, shape, self.min_shape))
        return (max(rows, columns),) * 2 if self.fixed.is_square else (rows, columns)


def _pad_indices(pixels: range, size: int) -> NDArray[np.int64]:
    """Extend to `size` as spandrel does: reflect about the last pixel, then repeat the first."""
    last = len(pixels) - 1
    return pixels.start + np.maximum(last - np.abs(last - np.arange(size)), 0)
