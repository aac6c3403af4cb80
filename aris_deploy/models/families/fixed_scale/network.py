"""The fixed-scale family's network."""

from typing import Any

from torch import Tensor

from aris_deploy.core.geometry import Region, SamplingGrid, create_grids, to_slice
from aris_deploy.models.network_base import Locate, Network
from aris_kernels import REFERENCE_OPS, Operations


class FixedScaleNetwork(Network):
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
        shape, scale = images.shape[2:], self.config.backbone.tail_scale
        if grids != create_grids(shape, [length * scale for length in shape]):
            raise ValueError(f"grids must span the images at x{scale}, got {grids}")
        pixels = self._upscale(images, ops)
        return pixels[..., to_slice(region[0]), to_slice(region[1])] if region else pixels

    def render_symbolic(
        self, images: Tensor, size: tuple[int, int], locate: Locate, ops: Operations
    ) -> Tensor:
        return self._upscale(images, ops)

    def _upscale(self, images: Tensor, ops: Operations) -> Tensor:
        return self.backbone.tail(self.backbone.encode(images, ops), ops)
