"""The local family's network."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from aris_deploy.core.geometry import AxisGrid, Region, SamplingGrid, to_slice
from aris_deploy.models.backbones.base import Backbone
from aris_deploy.models.config import ModelConfig
from aris_deploy.models.families.local.config import LocalConfig
from aris_deploy.models.families.local.plugin import LocalPlugin
from aris_deploy.models.network_base import FusedNetwork, Locate, Network
from aris_deploy.models.positions import add_cubic_skip, add_detail, crop_support
from aris_deploy.models.regions import render_in_chunks
from aris_kernels import REFERENCE_OPS, Autotuner, Operations, Positions


class Queries(NamedTuple):
    """The queries needed for consecutive output pixels, along one axis."""

    axis_grid: AxisGrid
    span: range
    crop: slice  # selects those pixels from the tail's output


class LocalNetwork(Network):
    def __init__(self, config: ModelConfig, backbone: Backbone) -> None:
        super().__init__(config, backbone)
        assert isinstance(config.plugin, LocalConfig)
        self.plugin = LocalPlugin(config.plugin, config.backbone.features)

    def forward(
        self,
        images: Tensor,
        grids: SamplingGrid,
        region: Region | None = None,
        *,
        ops: Operations = REFERENCE_OPS,
        chunk: int | None = None,
        constants: Any = None,
    ) -> Tensor:
        encoded = self.backbone.encode(images, ops)

        def render(subregion: Region) -> Tensor:
            rows, columns = map(self.locate_queries, grids, subregion)
            features, row_positions = crop_support(rows.axis_grid, rows.span, 1, encoded, 1)
            features, column_positions = crop_support(
                columns.axis_grid, columns.span, 1, features, 2
            )
            pixels = self._decode(features, row_positions, column_positions, ops)
            pixels = pixels[..., rows.crop, columns.crop]
            return add_cubic_skip(pixels, images, grids, subregion, self.config.backbone, ops)

        return render_in_chunks(render, images, grids, region, chunk, self.config.spec.tail_scale)

    def render_symbolic(
        self, images: Tensor, size: tuple[int, int], locate: Locate, ops: Operations
    ) -> Tensor:
        queries = locate(self.config.spec.tail_scale)
        pixels = self._decode(self.backbone.encode(images, ops), *queries, ops)
        pixels = F.pad(pixels, (0, size[1] - pixels.shape[3], 0, size[0] - pixels.shape[2]))
        return add_detail(pixels, images, *locate(1), self.config.backbone, ops)

    def create_fused_triton(
        self, device: torch.device, dtype: torch.dtype, autotuner: Autotuner | None
    ) -> FusedNetwork:
        from aris_deploy.models.families.local.fused_triton import TritonLocalNetwork

        return TritonLocalNetwork(self, device, dtype, autotuner)

    def create_fused_cpu(self) -> FusedNetwork:
        from aris_deploy.models.families.local.fused_cpu import CpuLocalNetwork

        return CpuLocalNetwork(self)

    def locate_queries(self, grid: AxisGrid, pixels: range) -> Queries:
        queries, span = self.config.spec.get_query_range(grid, pixels)
        return Queries(queries, span, to_slice(pixels, span.start * self.config.spec.tail_scale))

    def _decode(
        self, features: Tensor, rows: Positions, columns: Positions, ops: Operations
    ) -> Tensor:
        return self.backbone.tail(self.plugin(features, rows, columns, ops), ops)
