"""The implicit family's network."""

from typing import Any

from torch import Tensor

from aris_deploy.core.geometry import Region, SamplingGrid
from aris_deploy.models.backbones.shuffle import ShuffleBackbone
from aris_deploy.models.config import ModelConfig
from aris_deploy.models.families.implicit.config import ImplicitConfig
from aris_deploy.models.families.implicit.decoders import DECODERS
from aris_deploy.models.layers import to_channels_last
from aris_deploy.models.network_base import Locate, Network
from aris_deploy.models.positions import crop_support
from aris_deploy.models.regions import render_in_chunks
from aris_kernels import REFERENCE_OPS, Operations, Positions
from aris_kernels.local_ensemble.reference import blend_neighbors


class ImplicitNetwork(Network):
    backbone: ShuffleBackbone

    def __init__(self, config: ModelConfig, backbone: ShuffleBackbone) -> None:
        super().__init__(config, backbone)
        assert isinstance(config.plugin, ImplicitConfig)
        self.plugin = DECODERS[config.plugin.method](config.plugin, config.backbone.features)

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
        maps = self._encode(images, ops)

        def render(subregion: Region) -> Tensor:
            supports = []
            for source in maps:
                source, rows = crop_support(grids[0], subregion[0], 1, source, 1)
                source, columns = crop_support(grids[1], subregion[1], 1, source, 2)
                supports.append(source.contiguous())
            return self._decode(supports, rows, columns, ops)

        return render_in_chunks(render, images, grids, region, chunk)

    def render_symbolic(
        self, images: Tensor, size: tuple[int, int], locate: Locate, ops: Operations
    ) -> Tensor:
        return self._decode(self._encode(images, ops), *locate(1), ops)

    def _encode(self, images: Tensor, ops: Operations) -> list[Tensor]:
        """Return the projected features, and the normalized images if the decoder adds them."""
        projected = self.plugin.projection(self.backbone.encode(images, ops), ops)
        if not self.plugin.has_bilinear_skip:
            return [projected]
        return [projected, to_channels_last(self.backbone.remove_mean(images))]

    def _decode(
        self, maps: list[Tensor], rows: Positions, columns: Positions, ops: Operations
    ) -> Tensor:
        pixels = self.plugin(maps[0], rows, columns, ops)
        for images in maps[1:]:
            pixels = pixels + blend_neighbors(images, rows, columns, lambda pixels, *_: pixels)
        return self.backbone.convert_to_images(pixels)
