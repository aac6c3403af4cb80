"""The fused path in Triton kernels."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from aris_deploy.models.backbones.conv import DETAIL_GAIN
from aris_deploy.models.families.local.fused import FusedLocalNetwork, Reconstruct
from aris_deploy.models.families.local.network import LocalNetwork
from aris_kernels import REFERENCE_OPS, Autotuner, Axis
from aris_kernels.conv3x3.kernel import convolve
from aris_kernels.differences.kernel import extract_differences
from aris_kernels.launch import MIN_DOT_SIZE
from aris_kernels.linear import fused as library
from aris_kernels.local_decoder.kernel import decode_local
from aris_kernels.reconstruction.kernel import reconstruct


class TritonLocalNetwork(FusedLocalNetwork):
    implementation = "fused_triton"

    def __init__(
        self,
        network: LocalNetwork,
        device: torch.device,
        dtype: torch.dtype,
        autotuner: Autotuner | None,
    ) -> None:
        """With `autotuner`, cuDNN runs the convolutions for which it is faster."""
        super().__init__(network, device, dtype)
        for layer, axis in ((self._backbone.stem, 1), (self._backbone.to_pixels, 0)):
            padding = (0, 0) * (3 - axis) + (0, MIN_DOT_SIZE - layer.weight.shape[axis])
            layer.weight.data = F.pad(layer.weight, padding).contiguous(
                memory_format=torch.channels_last
            )
        self._dtype = dtype
        self._ops = replace(REFERENCE_OPS, convolve=convolve)
        if autotuner:
            dispatcher = autotuner.create_dispatcher(
                "conv3x3", kernel=convolve, library=library.convolve
            )
            self._ops = replace(self._ops, convolve=dispatcher)

    def _decode(self, features: Tensor, axes: tuple[Axis, Axis]) -> Tensor:
        plugin = self.network.plugin
        return decode_local(
            features, axes, plugin.get_offset_weights(), plugin.get_decoder_weights()
        )

    def _read_images(self, images: Tensor, clamp: bool) -> tuple[Tensor, Reconstruct]:
        differences, chroma_range = extract_differences(
            images, DETAIL_GAIN, self._dtype, self._chroma_limit
        )
        return differences, lambda output, detail, axes, crop: reconstruct(
            output,
            self._non_finite,
            detail,
            chroma_range,
            images,
            axes,
            crop,
            1 / DETAIL_GAIN,
            clamp,
        )
