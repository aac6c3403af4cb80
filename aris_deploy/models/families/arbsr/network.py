"""ArbSR's network."""

from typing import Any

import torch
from torch import Tensor, nn

from aris_deploy.core.geometry import Region, SamplingGrid, to_slice
from aris_deploy.models.backbones.rcan import RcanBackbone
from aris_deploy.models.config import ModelConfig
from aris_deploy.models.families.arbsr.config import ArbSrConfig
from aris_deploy.models.families.arbsr.plugin import Adapter, Upsampler
from aris_deploy.models.network_base import Locate, Network
from aris_deploy.models.positions import get_positions
from aris_deploy.models.regions import render_in_chunks
from aris_kernels import REFERENCE_OPS, Operations


class ArbSrNetwork(Network):
    backbone: RcanBackbone

    def __init__(self, config: ModelConfig, backbone: RcanBackbone) -> None:
        super().__init__(config, backbone)
        plugin, features = config.plugin, config.backbone.features
        assert isinstance(plugin, ArbSrConfig)
        self.adapters = nn.ModuleList(Adapter(plugin, features) for _ in backbone.groups)
        self.plugin = Upsampler(plugin, features)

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
        features = self._encode(images, float(grids[0].step), float(grids[1].step), ops)

        def render(subregion: Region) -> Tensor:
            spans = [
                self.config.spec.get_query_range(*pair)[1]
                for pair in zip(grids, subregion, strict=True)
            ]
            rows, columns = (
                get_positions(grid, span, images.device)
                for grid, span in zip(grids, spans, strict=True)
            )
            pixels = self.backbone.convert_to_images(self.plugin(features, rows, columns, ops))
            row_slice, column_slice = map(to_slice, subregion, (span.start for span in spans))
            return pixels[..., row_slice, column_slice]

        return render_in_chunks(render, images, grids, region, chunk)

    def render_symbolic(
        self, images: Tensor, size: tuple[int, int], locate: Locate, ops: Operations
    ) -> Tensor:
        rows, columns = locate(1)
        features = self._encode(images, rows.cell, columns.cell, ops)
        return self.backbone.convert_to_images(self.plugin(features, rows, columns, ops))

    def _encode(
        self, images: Tensor, height: float | Tensor, width: float | Tensor, ops: Operations
    ) -> Tensor:
        """`height` and `width` are those of an output pixel."""
        cells = torch.stack([images.new_ones(1) * height, images.new_ones(1) * width], -1)
        return self.backbone.encode(
            images, ops, lambda index, features: self.adapters[index](features, cells, ops)
        )
