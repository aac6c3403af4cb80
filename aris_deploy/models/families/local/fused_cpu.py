"""The fused path in x86 kernels, in float32."""

from dataclasses import replace

import torch
from torch import Tensor

from aris_deploy.models.backbones.conv import DETAIL_GAIN
from aris_deploy.models.families.local.fused import FusedLocalNetwork, Reconstruct
from aris_deploy.models.families.local.network import LocalNetwork
from aris_deploy.models.network import pack_weights
from aris_kernels import ONEDNN_OPS, Axis
from aris_kernels.differences.cpu_kernel import extract_differences
from aris_kernels.linear import winograd
from aris_kernels.local_decoder.cpu_kernel import decode_local, pack_decoder
from aris_kernels.reconstruction.cpu_kernel import reconstruct


class CpuLocalNetwork(FusedLocalNetwork):
    implementation = "fused_cpu"
    float_image_dtype = torch.float32

    def __init__(self, network: LocalNetwork) -> None:
        super().__init__(network, torch.device("cpu"), torch.float32)
        self._ops, plugin = ONEDNN_OPS, self.network.plugin
        self._decoder = pack_decoder(plugin.get_offset_weights(), plugin.get_decoder_weights())
        pack_weights(self._backbone, self._ops)

    def _decode(self, features: Tensor, axes: tuple[Axis, Axis]) -> Tensor:
        return decode_local(features, axes, self._decoder)

    def _read_images(self, images: Tensor, clamp: bool) -> tuple[Tensor, Reconstruct]:
        differences, source = extract_differences(images, DETAIL_GAIN, self._chroma_limit)
        settings = 1 / DETAIL_GAIN, self._chroma_limit, clamp
        return differences, lambda output, detail, axes, crop: reconstruct(
            output, self._non_finite, detail, source, axes, crop, *settings
        )

    def _encode(self, differences: Tensor) -> Tensor:
        """All blocks share two maps. Faulting in a large new one costs half a convolution."""
        hidden = differences.new_empty(
            *differences.shape[:3], self.network.config.backbone.features
        )

        def convolve(
            features: Tensor,
            weight: Tensor,
            bias: Tensor | None,
            activation: str,
            residual: Tensor | None,
        ) -> Tensor:
            out = hidden if activation == "relu" else residual
            return winograd.convolve(features, weight, bias, activation, residual, out)

        return self._backbone.encode_differences(differences, replace(self._ops, convolve=convolve))
