"""The stages whose result depends on fixed tiles."""

import math
from dataclasses import dataclass
from fractions import Fraction

from aris_deploy.core.geometry import HALF, Region, SamplingGrid, Shape, is_within
from aris_deploy.core.resampling import Array
from aris_deploy.models.manifest import Limits
from aris_deploy.models.spec import ExecutionMode, ModelSpec
from aris_deploy.runtime.stages import ExecutionContext, Plan, Stage
from aris_deploy.runtime.tiles import TileGrid
from aris_deploy.runtime.tiling import TileSpan, Tiling


@dataclass(frozen=True)
class TilePass(Stage):
    """A pass over fixed-size tiles, each upscaled by the tilings' scale."""

    runs_network = True

    spec: ModelSpec
    tilings: tuple[Tiling, Tiling]

    def get_spans(self, axis: int, pixels: range) -> list[TileSpan]:
        return self.tilings[axis].get_spans(pixels)

    def get_scale(self, axis: int) -> Fraction:
        return self.tilings[axis].scale

    def get_source_range(self, axis: int, pixels: range) -> range:
        tiling, spans = self.tilings[axis], self.get_spans(axis, pixels)
        return range(spans[0].start, min(spans[-1].start + tiling.tile, tiling.length))

    def get_max_source_length(self, axis: int, pixel_count: int) -> int:
        tiling = self.tilings[axis]
        return min(math.ceil(pixel_count / self.get_scale(axis)) + 2 * tiling.tile, tiling.length)

    def execute(
        self, context: ExecutionContext, planes: Array, source: Region, region: Region
    ) -> Array:
        spans = self.get_spans(0, region[0]), self.get_spans(1, region[1])
        tiles = TileGrid(context.backend, self.tilings, spans, planes, region)
        return context.backend.check_finite(self._run_tiles(tiles, context.plan))

    def estimate_bytes(self, mode: ExecutionMode, source: Shape, output: Shape, plan: Plan) -> int:
        tile, scales = (self.tilings[0].tile, self.tilings[1].tile), self.get_scales()
        tile_output = math.ceil(tile[0] * scales[0]), math.ceil(tile[1] * scales[1])
        batch_size, rendered = self._get_workload(tile_output, output, plan)
        per_tile = self.spec.memory.estimate_pass(mode, tile, rendered, scales, plan.chunk)
        return mode.get_plane_bytes(source) + mode.get_plane_bytes(output) + batch_size * per_tile

    def estimate_cached_bytes(self, mode: ExecutionMode) -> int:
        return self.spec.memory.estimate_constants(mode, self.get_scale(0))

    def get_min_source_size(self) -> int:
        return max(tiling.tile for tiling in self.tilings)

    def split_blocks(self, axis: int, pixels: range, max_length: int) -> list[range]:
        """Split at tile boundaries, so that no tile is decoded for two blocks."""
        starts = [pixels.start]
        while pixels.stop - starts[-1] > max_length:
            spans = self.get_spans(axis, range(starts[-1], starts[-1] + max_length + 1))
            starts.append(spans[-1].valid.start)
        return list(map(range, starts, [*starts[1:], pixels.stop]))

    def _run_tiles(self, tiles: TileGrid, plan: Plan) -> Array:
        return tiles.run_batches(plan.batch, plan.chunk)

    def _get_workload(self, tile_output: Shape, output: Shape, plan: Plan) -> tuple[int, Shape]:
        """Return the tiles per network call, and the shape rendered of each."""
        return plan.batch, tile_output


@dataclass(frozen=True)
class LocalTilePass(TilePass):
    """A pass of a continuous model with an unbounded receptive field. Its tilings have scale 1."""

    grids: SamplingGrid

    def get_spans(self, axis: int, pixels: range) -> list[TileSpan]:
        """Assign each pixel to the tile whose valid region contains its center."""
        tiling, grid = self.tilings[axis], self.grids[axis]
        first, last = (
            min(max(math.floor(grid.get_center(pixel) + HALF), 0), tiling.length - 1)
            for pixel in (pixels[0], pixels[-1])
        )
        spans = tiling.get_spans(range(first, last + 1))
        starts = (
            math.ceil((span.valid.start - grid.origin) / grid.step - HALF) for span in spans[1:]
        )
        bounds = [pixels.start, *starts, pixels.stop]
        return [
            TileSpan(span.start, 0, valid)
            for span, valid in zip(spans, map(range, bounds, bounds[1:]), strict=True)
        ]

    def get_scale(self, axis: int) -> Fraction:
        return 1 / self.grids[axis].step

    def fits_limits(self, limits: Limits, source: Shape, output: Shape) -> bool:
        rows, columns = (self.tilings[axis].tile * self.get_scale(axis) for axis in (0, 1))
        rendered = min(math.ceil(rows), output[0]), min(math.ceil(columns), output[1])
        return is_within(rendered, limits.max_output_shape)

    def _run_tiles(self, tiles: TileGrid, plan: Plan) -> Array:
        return tiles.run_individually(self.grids, plan.chunk)

    def _get_workload(self, tile_output: Shape, output: Shape, plan: Plan) -> tuple[int, Shape]:
        return 1, (min(tile_output[0], output[0]), min(tile_output[1], output[1]))
