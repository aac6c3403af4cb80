"""The global family's network: one fixed-size tile to a square grid of queries."""

from dataclasses import replace

import torch
from torch import Tensor

from aris_deploy.core.geometry import AxisGrid, Region, SamplingGrid, split_range, to_slice
from aris_deploy.models.backbones.base import Backbone
from aris_deploy.models.config import ModelConfig
from aris_deploy.models.families.global_.config import GlobalConfig
from aris_deploy.models.families.global_.plugin import GlobalPlugin, GridConstants
from aris_deploy.models.network_base import Locate, Network
from aris_deploy.models.positions import add_cubic_skip, add_detail
from aris_kernels import REFERENCE_OPS, Operations
from aris_kernels.fourier.reference import build_grid_encoding, compute_sin_cos_table


class GlobalNetwork(Network):
    sin_cos_table: Tensor  # only in a network prepared for export

    def __init__(self, config: ModelConfig, backbone: Backbone) -> None:
        super().__init__(config, backbone)
        assert isinstance(config.plugin, GlobalConfig)
        self.plugin = GlobalPlugin(config.plugin, config.backbone.features)
        self.pixels_per_query = config.plugin.pixels_per_query

    def forward(
        self,
        images: Tensor,
        grids: SamplingGrid,
        region: Region | None = None,
        *,
        ops: Operations = REFERENCE_OPS,
        chunk: int | None = None,
        constants: GridConstants | None = None,
    ) -> Tensor:
        grid, step = grids[0], self.pixels_per_query
        if grids != (AxisGrid.from_lengths(images.shape[-1], grid.length // step * step),) * 2:
            raise ValueError(
                f"grids must span the tile in a square of a multiple of {step}: {grids}"
            )
        rows, columns = region or (range(grid.length), range(grid.length))
        queries = self._get_query_range(grid, rows), self._get_query_range(grid, columns)
        constants = constants or self.compute_constants(grids, ops, chunk)
        features, tokens = self._decode_tokens(images, constants, ops, chunk, queries)

        result = images.new_empty(*images.shape[:2], len(rows), len(columns))
        strip_height = max(chunk // len(queries[1]), 1) * step if chunk else len(rows)
        for strip in split_range(rows, strip_height):
            strip_queries = self._get_query_range(grid, strip)
            corner = strip_queries.start, queries[1].start
            strip_tokens = tokens[:, to_slice(strip_queries, queries[0].start)]
            pixels = self._render_tokens(strip_tokens, features, corner, grid.length // step, ops)
            pixels = pixels[
                ..., to_slice(strip, corner[0] * step), to_slice(columns, corner[1] * step)
            ]
            pixels = add_cubic_skip(
                pixels, images, grids, (strip, columns), self.config.backbone, ops
            )
            result[:, :, to_slice(strip, rows.start)] = pixels
        return result

    def compute_constants(
        self, grids: SamplingGrid, ops: Operations, chunk: int | None = None
    ) -> GridConstants:
        return self.plugin.compute_constants(grids[0].length // self.pixels_per_query, ops, chunk)

    def render_symbolic(
        self, images: Tensor, size: tuple[int, int], locate: Locate, ops: Operations
    ) -> Tensor:
        grid_size = size[0] // self.pixels_per_query
        features, tokens = self._decode_tokens(
            images, self.plugin.compute_constants(grid_size, ops), ops
        )
        pixels = self._render_tokens(tokens, features, (0, 0), grid_size, ops)
        # Fails for a size that is not square or not a multiple of the step, which is invalid.
        pixels = pixels.reshape(images.shape[0], 3, *size)
        return add_detail(pixels, images, *locate(1), self.config.backbone, ops)

    def prepare_export(self, ops: Operations, max_output_size: int) -> Operations:
        """Tabulate every grid's positional encoding, which no runtime can compute exactly."""
        plugin = self.plugin
        max_size = max(max_output_size // self.pixels_per_query, plugin.tile_grid)
        tables = [compute_sin_cos_table(size, plugin.width // 4) for size in range(1, max_size + 1)]
        self.register_buffer("sin_cos_table", torch.cat(tables).to(plugin.positions.dtype))
        return replace(ops, fourier_codes=self._read_encoding)

    def _read_encoding(self, size: int, *_: object) -> Tensor:
        rows = size * (size - 1) // 2 + torch.arange(size)
        return build_grid_encoding(self.sin_cos_table.index_select(0, rows))

    def _decode_tokens(
        self,
        images: Tensor,
        constants: GridConstants,
        ops: Operations,
        chunk: int | None = None,
        queries: Region | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the backbone's features and the decoded tokens."""
        features = self.backbone.encode(images, ops)
        encoded = self.plugin.encode(features, ops)
        return features, self.plugin.decode(encoded, constants, ops, chunk, queries)

    def _render_tokens(
        self,
        tokens: Tensor,
        features: Tensor,
        corner: tuple[int, int],
        grid_size: int,
        ops: Operations,
    ) -> Tensor:
        patch = self.plugin.patch
        folded = ops.fold(tokens, features, corner[0] * patch, corner[1] * patch, grid_size * patch)
        return self.backbone.tail(folded, ops)

    def _get_query_range(self, grid: AxisGrid, pixels: range) -> range:
        _, features = self.config.spec.get_query_range(grid, pixels)
        return range(features.start // self.plugin.patch, -(-features.stop // self.plugin.patch))
