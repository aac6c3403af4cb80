"""Zero-padding a window transformer's weights to aligned sizes.

HAT's and SwinIR's width of 180 and head size of 30 are misaligned for tensor core matmuls. The
padding does not change the output.
"""

import math

import torch.nn.functional as F
from torch import Tensor

from aris_deploy.models.backbones.transformer import TransformerBackbone, WindowAttention
from aris_deploy.models.layers import WeightedLayer

ALIGNMENT = 16


def align_backbone(backbone: TransformerBackbone, pad_widths: bool) -> None:
    """Pad the heads and, with `pad_widths`, all hidden widths. No weight is modified in place."""
    for attention in backbone.modules():
        if isinstance(attention, WindowAttention):
            _align_heads(attention, backbone.config.heads)
    if not pad_widths:
        return
    for module in (backbone.groups, backbone.body_conv):
        for layer in module.modules():
            if isinstance(layer, WeightedLayer):
                _align_outputs(layer)
                layer.weight.data = _pad_axis(layer.weight, 1)
    _align_outputs(backbone.stem)
    if backbone.config.upsampler != "direct":
        backbone.to_features.weight.data = _pad_axis(backbone.to_features.weight, 1)


def _align_heads(attention: WindowAttention, heads: int) -> None:
    for weight in attention.qkv.parameters():
        by_head = weight.unflatten(0, (3, heads, -1))
        padded = _pad_axis(by_head, 2)
        # Attention divides by the square root of the padded head size.
        padded[0] *= math.sqrt(padded.shape[2] / by_head.shape[2])
        weight.data = padded.flatten(0, 2)
    output = attention.output.weight
    output.data = _pad_axis(output.unflatten(1, (heads, -1)), 2).flatten(1)


def _align_outputs(layer: WeightedLayer) -> None:
    for weight in layer.parameters():
        weight.data = _pad_axis(weight, 0)


def _pad_axis(weight: Tensor, axis: int) -> Tensor:
    later_axes = (0, 0) * (weight.ndim - 1 - axis)
    return F.pad(weight.detach(), (*later_axes, 0, -weight.shape[axis] % ALIGNMENT))
