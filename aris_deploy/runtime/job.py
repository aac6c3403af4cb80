"""One call's images, and the rendering of one block of them."""

import sys
from dataclasses import dataclass, field
from functools import partial

from aris_deploy.core.geometry import (
    AxisGrid,
    Region,
    SamplingGrid,
    Shape,
    expand_range,
    round_half_up,
    to_slice,
)
from aris_deploy.core.resampling import Array
from aris_deploy.images.arrays import ImageBatch, get_array_library
from aris_deploy.runtime.backends.base import Backend
from aris_deploy.runtime.channels import ChannelConverter
from aris_deploy.runtime.executor import execute_stages
from aris_deploy.runtime.memory_estimator import MemoryEstimator, is_single_fused_pass
from aris_deploy.runtime.pipeline import PipelineBuilder
from aris_deploy.runtime.plan import Planner
from aris_deploy.runtime.stages import ExecutionContext, Plan, Stage
from aris_deploy.runtime.target import Target


@dataclass(frozen=True, eq=False)
class Geometry:
    """The state that depends only on a request's shapes. It is cached across calls."""

    source: Shape
    # With wrap padding, the pipeline's source is this many periods of the image along each axis.
    repeats: Shape
    target: Target
    pipeline: list[Stage]
    channels: ChannelConverter
    _crops: dict[Region, tuple[Region, SamplingGrid]] = field(default_factory=dict)

    def create_planner(self, backend: Backend) -> Planner:
        estimator = MemoryEstimator(backend.capabilities, self.channels)
        return Planner(estimator, self.pipeline, self.target.shape)

    def is_fused(self, backend: Backend) -> bool:
        return is_single_fused_pass(self.pipeline, backend.capabilities, self.channels)

    def crop_source(self, region: Region) -> tuple[Region, SamplingGrid]:
        """Return the source region that the single pass needs for `region`, and its grids."""
        if region not in self._crops:
            (stage,) = self.pipeline
            source = stage.get_source_region(region)
            self._crops.clear()  # only a single-block image repeats its region
            self._crops[region] = source, stage.get_fused_grids(source)
        return self._crops[region]


def create_geometry(
    builder: PipelineBuilder,
    source: Shape,
    target: Target,
    channel_count: int,
    max_value: int,
    padding: str,
    alpha: str,
) -> Geometry:
    pipeline, repeats = builder.build(source, target.grids), (1, 1)
    is_downsampling = not pipeline[0].runs_network
    channels = ChannelConverter(channel_count, max_value, is_downsampling, alpha == "separate")
    if padding == "wrap":
        repeats, target, pipeline = _tile_source(builder, source, target, channels.margin)
    return Geometry(source, repeats, target, pipeline, channels)


def _tile_source(
    builder: PipelineBuilder, source: Shape, target: Target, margin: int
) -> tuple[Shape, Target, list[Stage]]:
    """Surround the source with copies until the result depends on no border. Nothing is copied."""
    repeats = 3, 3
    while True:
        (rows, row_pixels), (columns, column_pixels) = (
            _extend_axis(target.grids[axis], target.region[axis], repeats[axis] // 2 * source[axis])
            for axis in (0, 1)
        )
        tiled_target = Target((rows, columns), (row_pixels, column_pixels))
        shape = source[0] * repeats[0], source[1] * repeats[1]
        pipeline, needed = builder.build(shape, tiled_target.grids), tiled_target.region
        for stage in reversed(pipeline):
            needed = stage.get_source_region(needed)
        is_short = [
            needed[axis].start <= margin or needed[axis].stop >= shape[axis] - margin
            for axis in (0, 1)
        ]
        if not any(is_short) or any(stage.needs_whole_source for stage in pipeline):
            return repeats, tiled_target, pipeline
        repeats = repeats[0] + 2 * is_short[0], repeats[1] + 2 * is_short[1]


def _extend_axis(grid: AxisGrid, pixels: range, padding: int) -> tuple[AxisGrid, range]:
    """Return `grid` and `pixels` for a source with `padding` more pixels on each side."""
    offset = round_half_up(padding / grid.step)
    origin = grid.origin + padding - offset * grid.step
    extended = AxisGrid(grid.length + 2 * offset, grid.step, origin)
    return extended, range(pixels.start + offset, pixels.stop + offset)


@dataclass(frozen=True)
class RenderJob:
    source: ImageBatch
    result: ImageBatch
    geometry: Geometry

    def render(self, frames: range, region: Region, backend: Backend, plan: Plan) -> None:
        """Render one block. Only it and the source pixels that it needs are on the device."""
        geometry, origin = self.geometry, self.geometry.target.region
        rows, columns = to_slice(region[0], origin[0].start), to_slice(region[1], origin[1].start)
        destination = self.result.pixels[to_slice(frames), rows, columns]
        with backend.execution_context(self.source.stream):
            if geometry.is_fused(backend):
                source, grids = geometry.crop_source(region)
                pixels = self._crop_pixels(frames, source)
                backend.run_fused(pixels, destination, grids, region, plan.chunk)
                return
            context = ExecutionContext(backend, plan, partial(self._read_planes, frames, backend))
            planes = execute_stages(geometry.pipeline, region, context)
            backend.store(geometry.channels.from_planes(backend.xp, planes), destination)

    def _read_planes(self, frames: range, backend: Backend, region: Region) -> Array:
        channels, shape, repeats = self.geometry.channels, self.source.shape, self.geometry.repeats
        rows, columns = (
            expand_range(region[axis], channels.margin, shape[axis] * repeats[axis])
            for axis in (0, 1)
        )
        pixels = backend.upload(self._crop_pixels(frames, (rows, columns)))
        planes = channels.to_planes(backend.xp, pixels)
        return planes[..., to_slice(region[0], rows.start), to_slice(region[1], columns.start)]

    def _crop_pixels(self, frames: range, region: Region) -> Array:
        """Return `region` of the periodic continuation of the frames."""
        pixels = self.source.pixels[to_slice(frames)]
        if self.geometry.repeats == (1, 1):
            return pixels[:, to_slice(region[0]), to_slice(region[1])]
        concatenate = sys.modules[str(get_array_library(pixels))].concatenate
        row_slices, column_slices = map(_split_periods, region, self.source.shape)
        strips = [
            concatenate([pixels[:, rows, columns] for columns in column_slices], axis=2)
            for rows in row_slices
        ]
        return concatenate(strips, axis=1)


def _split_periods(pixels: range, period: int) -> list[slice]:
    starts = range(pixels.start - pixels.start % period, pixels.stop, period)
    return [slice(max(pixels.start - start, 0), pixels.stop - start) for start in starts]
