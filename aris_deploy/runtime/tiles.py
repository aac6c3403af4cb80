"""Extracting fixed tiles from a block and stitching their results, in any array library."""

from collections import defaultdict
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from aris_deploy.core.geometry import Region, SamplingGrid, reflect_indices, split_range, to_slice
from aris_deploy.core.resampling import Array, get_device_kwargs
from aris_deploy.runtime.backends.base import Backend
from aris_deploy.runtime.tiling import TileSpan, Tiling


class _Tile(NamedTuple):
    plane: int
    row: int  # an index into the row spans
    column: int


class TileGrid:
    """The tiles of one region. A batch is extracted by one gather and stitched by one scatter."""

    def __init__(
        self,
        backend: Backend,
        tilings: tuple[Tiling, Tiling],
        spans: tuple[list[TileSpan], list[TileSpan]],
        planes: Array,
        region: Region,
    ) -> None:
        self._backend, self._tilings, self._spans = backend, tilings, spans
        self._planes, self._region = planes, region
        # Pixels outside a tile's valid region are scattered to an extra row and column.
        shape = (len(planes), 3, len(region[0]) + 1, len(region[1]) + 1)
        self._accumulator = backend.xp.zeros(shape, dtype=planes.dtype, **get_device_kwargs(planes))
        counts = len(planes), *map(len, self._spans)
        self._tiles = [_Tile(*indices) for indices in product(*map(range, counts))]
        self._coverage = self._count_coverage(0), self._count_coverage(1)

    def run_batches(self, batch_size: int, chunk: int) -> Array:
        result = self._accumulator[..., :-1, :-1]
        # Interior tiles are batched together: only their centers need the last layers.
        tiles = sorted(self._tiles, key=lambda tile: sum(map(len, self._get_needed_region([tile]))))
        for batch in split_range(range(len(tiles)), batch_size):
            self._add_batch(tiles[to_slice(batch)], chunk)
        for counts, shape in zip(self._coverage, [(-1, 1), (-1,)], strict=True):
            if counts.max() > 1:
                result /= self._upload(counts.reshape(shape))
        return result

    def run_individually(self, grids: SamplingGrid, chunk: int) -> Array:
        """Run one tile position per call, since each has its own grids. Planes form the batch."""
        for (row, rows), (column, columns) in product(*map(enumerate, self._spans)):
            tiles = self._extract_tiles(
                [_Tile(plane, row, column) for plane in range(len(self._planes))]
            )
            cropped = (
                grids[0].crop_source(rows.start),
                grids[1].crop_source(columns.start),
            )
            valid_region = rows.valid, columns.valid
            slices = map(to_slice, valid_region, (pixels.start for pixels in self._region))
            self._accumulator[..., *slices] = self._backend.run_local(
                tiles, cropped, valid_region, chunk
            )
        return self._accumulator[..., :-1, :-1]

    def _add_batch(self, tiles: list[_Tile], chunk: int) -> None:
        needed = self._get_needed_region(tiles)
        # Only adjacent tiles overlap, so those of equal parity can be added in one scatter.
        groups = defaultdict(list)
        overlaps = max(counts.max() for counts in self._coverage) > 1
        for index, tile in enumerate(tiles):
            groups[(tile.row % 2, tile.column % 2) if overlaps else None].append(index)
        # Uploaded before the network is launched, since an upload synchronizes with the device.
        targets = [
            (
                self._upload(np.array(group)),
                self._get_output_indices([tiles[i] for i in group], needed),
            )
            for group in groups.values()
        ]
        decoded = self._backend.run_tiles(
            self._extract_tiles(tiles), self._tilings[0].scale, needed, chunk
        )
        for group, indices in targets:
            if overlaps:
                self._accumulator[indices] += decoded[group]
            else:
                self._accumulator[indices] = decoded

    def _get_needed_region(self, tiles: list[_Tile]) -> Region:
        rows, columns = (
            tiling.get_needed_range([spans[tile[1 + axis]] for tile in tiles])
            for axis, (tiling, spans) in enumerate(zip(self._tilings, self._spans, strict=True))
        )
        return rows, columns

    def _extract_tiles(self, tiles: list[_Tile]) -> Array:
        sources = []
        for axis, (tiling, spans) in enumerate(zip(self._tilings, self._spans, strict=True)):
            starts = np.array([spans[tile[1 + axis]].start for tile in tiles])
            pixels = reflect_indices(starts[:, None] + np.arange(tiling.tile), tiling.length)
            sources.append(pixels - spans[0].start)
        return self._planes[self._broadcast_indices(tiles, *sources)]

    def _get_output_indices(self, tiles: list[_Tile], needed: Region) -> tuple[Array, ...]:
        targets = []
        for axis, (spans, region) in enumerate(zip(self._spans, self._region, strict=True)):
            tile_spans = [spans[tile[1 + axis]] for tile in tiles]
            bounds = np.array(
                [(span.origin, span.valid.start, span.valid.stop) for span in tile_spans]
            )
            pixels = bounds[:, :1] + np.arange(needed[axis].start, needed[axis].stop)
            is_valid = (bounds[:, 1:2] <= pixels) & (pixels < bounds[:, 2:])
            targets.append(np.where(is_valid, pixels - region.start, len(region)))
        return self._broadcast_indices(tiles, *targets)

    def _broadcast_indices(
        self, tiles: list[_Tile], rows: NDArray[np.int64], columns: NDArray[np.int64]
    ) -> tuple[Array, ...]:
        """Return indices that broadcast to (tiles, 3, rows, columns)."""
        planes = np.array([tile.plane for tile in tiles]).reshape(-1, 1, 1, 1)
        channels = np.arange(3).reshape(1, 3, 1, 1)
        indices = planes, channels, rows[:, None, :, None], columns[:, None, None, :]
        return tuple(map(self._upload, indices))

    def _upload(self, array: Array) -> Array:
        return self._backend.xp.asarray(array, **get_device_kwargs(self._accumulator))

    def _count_coverage(self, axis: int) -> NDArray[np.float32]:
        """Return the number of tiles that contribute to each pixel."""
        counts = np.zeros(len(self._region[axis]), np.float32)
        for span in self._spans[axis]:
            counts[to_slice(span.valid, self._region[axis].start)] += 1
        return counts
