"""The stages of a pipeline. Each executes itself and estimates its memory.

A stage computes any region of its output from a region of its source, so images are processed in
blocks and no full intermediate result is stored. Axis 0 is the rows, and axis 1 the columns.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import ClassVar

from aris_deploy.core.geometry import (
    AxisGrid,
    Region,
    SamplingGrid,
    Shape,
    create_grids,
    expand_range,
    is_within,
    split_range,
    to_slice,
)
from aris_deploy.core.resampling import Array, get_cubic_radius, resample
from aris_deploy.models.manifest import Limits
from aris_deploy.models.spec import ExecutionMode, ModelSpec
from aris_deploy.runtime.backends.base import Backend

# The filter's indices and weights along an axis, per pixel, while they are built in float64.
FILTER_TABLE_BYTES = 4 * 8 * 8
# A block of this many halos costs 1.56 times its share of an untiled pass.
HALOS_PER_BLOCK = 8


@dataclass(frozen=True)
class Plan:
    block: Shape  # the maximum output shape that is rendered at once
    batch: int  # fixed-size tiles per network call
    chunk: int  # queries decoded at once, per image or tile
    memory: int = 0  # an upper bound on the working memory, in bytes


@dataclass(frozen=True)
class ExecutionContext:
    backend: Backend
    plan: Plan
    read_input: Callable[[Region], Array]  # returns the planes of a region of the input image


def crop_grids(grids: SamplingGrid, source: Region) -> SamplingGrid:
    return grids[0].crop_source(source[0].start), grids[1].crop_source(source[1].start)


class Stage(ABC):
    runs_network: ClassVar[bool] = False

    @property
    def needs_whole_source(self) -> bool:
        return False

    @property
    def has_adjustable_tiles(self) -> bool:
        return False

    @abstractmethod
    def get_scale(self, axis: int) -> Fraction:
        """Return the output pixels per source pixel."""

    @abstractmethod
    def get_source_range(self, axis: int, pixels: range) -> range:
        """Return the source pixels that these output pixels need."""

    @abstractmethod
    def get_max_source_length(self, axis: int, pixel_count: int) -> int:
        """Return a bound on the length of `get_source_range` for any `pixel_count` pixels."""

    @abstractmethod
    def execute(
        self, context: ExecutionContext, planes: Array, source: Region, region: Region
    ) -> Array:
        """Return the planes of `region`, from the `planes` of `source`."""

    @abstractmethod
    def estimate_bytes(self, mode: ExecutionMode, source: Shape, output: Shape, plan: Plan) -> int:
        """Return a bound on the bytes that `execute` allocates."""

    def estimate_cached_bytes(self, mode: ExecutionMode) -> int:
        """Return the bytes that stay allocated from one block to the next."""
        return 0

    def get_min_source_size(self) -> int | None:
        """Return the source size below which smaller blocks save no memory, or None."""
        return None

    def get_preferred_source_size(self) -> int:
        """Return the block size, in source pixels, below which overlaps waste much of the work."""
        return 0

    def fits_limits(self, limits: Limits, source: Shape, output: Shape) -> bool:
        """Return whether an exported graph can compute a block of `output` from `source`."""
        return True

    def get_fused_grids(self, source: Region) -> SamplingGrid:
        """Return the grids for `Backend.run_fused`. Every pass of a fused model has them."""
        raise NotImplementedError

    def split_blocks(self, axis: int, pixels: range, max_length: int) -> list[range]:
        return split_range(pixels, max_length)

    def get_source_region(self, region: Region) -> Region:
        return self.get_source_range(0, region[0]), self.get_source_range(1, region[1])

    def get_max_source_shape(self, output: Shape) -> Shape:
        return self.get_max_source_length(0, output[0]), self.get_max_source_length(1, output[1])

    def get_scales(self) -> tuple[Fraction, Fraction]:
        return self.get_scale(0), self.get_scale(1)


@dataclass(frozen=True)
class Resampling(Stage):
    source: Shape
    grids: SamplingGrid

    def get_scale(self, axis: int) -> Fraction:
        return 1 / self.grids[axis].step

    def get_source_range(self, axis: int, pixels: range) -> range:
        grid = self.grids[axis]
        return grid.get_source_range(pixels, get_cubic_radius(grid), self.source[axis])

    def get_max_source_length(self, axis: int, pixel_count: int) -> int:
        grid = self.grids[axis]
        return min(
            math.ceil(pixel_count * grid.step + 2 * get_cubic_radius(grid)), self.source[axis]
        )

    def execute(
        self, context: ExecutionContext, planes: Array, source: Region, region: Region
    ) -> Array:
        return resample(context.backend.xp, planes, crop_grids(self.grids, source), region)

    def estimate_bytes(self, mode: ExecutionMode, source: Shape, output: Shape, plan: Plan) -> int:
        columns_first = output[0] >= source[0]
        intermediate = (source[0], output[1]) if columns_first else (output[0], source[1])
        # A block at the border has fewer rows, so it may resample the axes in the other order.
        array_bytes = max(mode.get_plane_bytes(intermediate), mode.get_plane_bytes(output))
        # Three arrays are live at once, but glibc can allocate new pages for each of four taps.
        return 6 * array_bytes + FILTER_TABLE_BYTES * max(*source, *output)


@dataclass(frozen=True)
class BackProjection(Stage):
    """One back-projection iteration: output += upsample(input - downsample(output))."""

    upsampling: Resampling

    @property
    def downsampling(self) -> Resampling:
        grids = self.upsampling.grids
        rows, columns = (
            AxisGrid(length, 1 / grid.step, -grid.origin / grid.step)
            for length, grid in zip(self.upsampling.source, grids, strict=True)
        )
        return Resampling((grids[0].length, grids[1].length), (rows, columns))

    def get_scale(self, axis: int) -> Fraction:
        return Fraction(1)

    def get_source_range(self, axis: int, pixels: range) -> range:
        return self.downsampling.get_source_range(
            axis, self.upsampling.get_source_range(axis, pixels)
        )

    def get_max_source_length(self, axis: int, pixel_count: int) -> int:
        input_length = self.upsampling.get_max_source_length(axis, pixel_count)
        return self.downsampling.get_max_source_length(axis, input_length)

    def execute(
        self, context: ExecutionContext, planes: Array, source: Region, region: Region
    ) -> Array:
        inputs = self.upsampling.get_source_region(region)
        error = context.read_input(inputs) - self.downsampling.execute(
            context, planes, source, inputs
        )
        result = self.upsampling.execute(context, error, inputs, region)
        result += planes[..., *map(to_slice, region, (axis.start for axis in source))]
        return result

    def estimate_bytes(self, mode: ExecutionMode, source: Shape, output: Shape, plan: Plan) -> int:
        return self.upsampling.estimate_bytes(mode, source, source, plan)


@dataclass(frozen=True)
class LocalPass(Stage):
    """A pass of a continuous model whose receptive radius is `halo`, so any block is exact."""

    runs_network = True

    spec: ModelSpec
    source: Shape
    grids: SamplingGrid
    halo: int

    def get_scale(self, axis: int) -> Fraction:
        return 1 / self.grids[axis].step

    def get_source_range(self, axis: int, pixels: range) -> range:
        queries, span = self.spec.get_query_range(self.grids[axis], pixels)
        length = self.source[axis]
        return expand_range(queries.get_source_range(span, 1, length), self.halo, length)

    def get_max_source_length(self, axis: int, pixel_count: int) -> int:
        query_pixels = self.spec.count_queries(pixel_count) * self.spec.tail_scale
        feature_count = math.ceil(query_pixels * self.grids[axis].step) + 3
        return min(feature_count + 2 * self.halo, self.source[axis])

    def execute(
        self, context: ExecutionContext, planes: Array, source: Region, region: Region
    ) -> Array:
        backend, grids = context.backend, crop_grids(self.grids, source)
        return backend.check_finite(backend.run_local(planes, grids, region, context.plan.chunk))

    def estimate_bytes(self, mode: ExecutionMode, source: Shape, output: Shape, plan: Plan) -> int:
        return self.spec.memory.estimate_pass(mode, source, output, self.get_scales(), plan.chunk)

    def get_preferred_source_size(self) -> int:
        return HALOS_PER_BLOCK * self.halo

    def fits_limits(self, limits: Limits, source: Shape, output: Shape) -> bool:
        return is_within(source, limits.max_shape) and is_within(output, limits.max_output_shape)

    def get_fused_grids(self, source: Region) -> SamplingGrid:
        return crop_grids(self.grids, source)


@dataclass(frozen=True)
class WholeImagePass(Stage):
    """A pass of a graph that has no `box`, and so maps its whole input to its whole output."""

    runs_network = True

    spec: ModelSpec
    source: Shape
    output: Shape

    @property
    def needs_whole_source(self) -> bool:
        return True

    def get_scale(self, axis: int) -> Fraction:
        return Fraction(self.output[axis], self.source[axis])

    def get_source_range(self, axis: int, pixels: range) -> range:
        return range(self.source[axis])

    def get_max_source_length(self, axis: int, pixel_count: int) -> int:
        return self.source[axis]

    def get_min_source_size(self) -> int:
        return max(self.source)

    def execute(
        self, context: ExecutionContext, planes: Array, source: Region, region: Region
    ) -> Array:
        backend, grids = context.backend, create_grids(self.source, self.output)
        return backend.check_finite(backend.run_local(planes, grids, region, context.plan.chunk))

    def estimate_bytes(self, mode: ExecutionMode, source: Shape, output: Shape, plan: Plan) -> int:
        scales = self.get_scales()
        return self.spec.memory.estimate_pass(mode, source, self.output, scales, plan.chunk)
