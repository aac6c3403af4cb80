"""The window transformers: SwinIR (Liang et al. 2021), and HAT (Chen et al. 2023).

HAT adds a convolution branch to each block, and a block of overlapping windows to each group.
"""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aris_deploy.models.backbones.config import HatConfig, TransformerConfig
from aris_deploy.models.backbones.shuffle import ShuffleBackbone
from aris_deploy.models.layers import (
    ColorTransform,
    Convolution,
    FeedForward,
    LayerNorm,
    Linear,
    get_affine,
    shuffle_to_pixels,
)
from aris_kernels import Operations
from aris_kernels.block_output.reference import BlockWeights
from aris_kernels.channel_gate.reference import GateWeights
from aris_kernels.window_attention.reference import Windows

CONV_BRANCH_GAIN = 0.01
NEAREST_TAIL_SLOPE = 0.2


class WindowPartitions(NamedTuple):
    """The window partitions shared by all groups in one forward pass."""

    regular: Windows
    shifted: Windows
    overlapping: Windows


class WindowAttention(nn.Module):
    def __init__(self, config: TransformerConfig, key_size: int) -> None:
        super().__init__()
        self.window_size, self.key_size = config.window, key_size
        self.qkv = Linear(config.width, 3 * config.width)
        self.output = Linear(config.width, config.width)
        offset_count = (config.window + key_size - 1) ** 2
        self.position_bias = nn.Parameter(torch.zeros(offset_count, config.heads))
        self.expanded_bias: Tensor | None = None  # set by `prepare_for_inference`

    def forward(
        self, features: Tensor, windows: Windows, ops: Operations, residual: Tensor | None = None
    ) -> Tensor:
        return self.output(self.attend(self.qkv(features, ops), windows, ops), ops, residual)

    def attend(self, packed: Tensor, windows: Windows, ops: Operations) -> Tensor:
        bias = self.position_bias if self.expanded_bias is None else self.expanded_bias
        return ops.window_attention(packed, bias, windows)


class ConvBranch(nn.Module):
    def __init__(self, config: HatConfig) -> None:
        super().__init__()
        self.first = Convolution(config.width, config.conv_width, activation="gelu")
        self.second = Convolution(config.conv_width, config.width)
        self.gate = FeedForward(config.width, config.gate_width, "relu")

    def forward(self, features: Tensor, ops: Operations) -> tuple[Tensor, Tensor]:
        """Return the two convolutions' output, and a channel gate from its spatial mean."""
        hidden = self.first(features, ops)
        features = self.second(hidden, ops)
        if ops.block_kernels:
            layers = self.second, self.gate.expand, self.gate.contract
            weights = GateWeights(*(get_affine(layer) for layer in layers))
            return features, ops.block_kernels.channel_gate(hidden, weights, CONV_BRANCH_GAIN)
        gate = self.gate(features.mean(dim=(1, 2), keepdim=True), ops)
        return features, gate.sigmoid() * CONV_BRANCH_GAIN


class Block(nn.Module):
    def __init__(self, config: TransformerConfig, key_size: int) -> None:
        super().__init__()
        self.attention_norm = LayerNorm(config.width)
        self.attention = WindowAttention(config, key_size)
        self.feed_forward_norm = LayerNorm(config.width)
        self.feed_forward = FeedForward(config.width, config.feed_forward, "gelu")
        self.conv_branch: ConvBranch | None = None

    def forward(self, hidden_states: Tensor, windows: Windows, ops: Operations) -> Tensor:
        if ops.block_kernels:
            return self._run_fused(hidden_states, windows, ops)
        normalized = self.attention_norm(hidden_states, ops)
        if self.conv_branch is None:
            branch, gate = self.attention(normalized, windows, ops), None
        else:
            hidden_states = self.attention(normalized, windows, ops, residual=hidden_states)
            branch, gate = self.conv_branch(normalized, ops)
        hidden_states, normalized = self.feed_forward_norm.add_and_normalize(
            hidden_states, branch, ops, gate
        )
        return self.feed_forward(normalized, ops, residual=hidden_states)

    def _run_fused(self, hidden_states: Tensor, windows: Windows, ops: Operations) -> Tensor:
        kernels, attention, mlp = ops.block_kernels, self.attention, self.feed_forward
        assert kernels
        normalized, packed = kernels.norm_linear(
            hidden_states, get_affine(self.attention_norm), get_affine(attention.qkv)
        )
        attended = attention.attend(packed, windows, ops)
        del packed
        branch, gate = self.conv_branch(normalized, ops) if self.conv_branch else (None, None)
        layers = attention.output, self.feed_forward_norm, mlp.expand, mlp.contract
        weights = BlockWeights(*(get_affine(layer) for layer in layers))
        return kernels.block_output(hidden_states, attended, branch, gate, weights)


class Group(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        blocks = [Block(config, config.window) for _ in range(config.blocks)]
        self.blocks = nn.ModuleList(blocks)
        self.overlapping = None
        if isinstance(config, HatConfig):
            self.overlapping = Block(config, config.overlapping_window)
            for block in blocks:
                block.conv_branch = ConvBranch(config)
        self.conv = Convolution(config.width, config.width)

    def forward(self, features: Tensor, partitions: WindowPartitions, ops: Operations) -> Tensor:
        hidden_states = features
        for index, block in enumerate(self.blocks):
            hidden_states = block(
                hidden_states, partitions.shifted if index % 2 else partitions.regular, ops
            )
        if self.overlapping is not None:
            hidden_states = self.overlapping(hidden_states, partitions.overlapping, ops)
        return self.conv(hidden_states, ops, residual=features)


class TransformerBackbone(ShuffleBackbone):
    """SwinIR or HAT. The input height and width must be multiples of `config.window`."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config.tail_scale)
        self.config, features = config, config.features
        self.stem = Convolution(3, config.width)
        self.stem_norm = LayerNorm(config.width)
        self.groups = nn.ModuleList(Group(config) for _ in range(config.groups))
        self.body_norm = LayerNorm(config.width)
        self.body_conv = Convolution(config.width, config.width)
        # Training states store the parameters in this order.
        if config.tail_scale > 1:
            self.upsample = Convolution(features, self._get_upsampled_width())
        if config.upsampler != "direct":
            self.to_features = Convolution(config.width, features, activation="leaky_relu")
            if config.tail_scale > 1:
                self.to_pixels = Convolution(features, 3)
            if config.tail_scale == 4:
                self.upsample_again = Convolution(features, self._get_upsampled_width())
        if config.upsampler == "nearest":
            self.refine = Convolution(features, features)
        self.restore_mean = ColorTransform()

    def _get_upsampled_width(self) -> int:
        features, scale = self.config.features, self.tail_scale
        shuffled_width = features * (4 if scale == 4 else scale**2)
        widths = {"shuffle": shuffled_width, "direct": 3 * scale**2, "nearest": features}
        return widths[self.config.upsampler]

    def encode(self, images: Tensor, ops: Operations) -> Tensor:
        shallow, window_size = self.run_stem(images, ops), self.config.window
        create_windows = partial(
            Windows, shallow.shape[1], shallow.shape[2], window_size, device=shallow.device
        )
        partitions = WindowPartitions(
            create_windows(window_size, 0),
            create_windows(window_size, window_size // 2),
            create_windows(self.config.key_size, 0),
        )
        deep = self.stem_norm(shallow, ops)
        for group in self.groups:
            deep = group(deep, partitions, ops)
        deep = self.body_conv(self.body_norm(deep, ops), ops, residual=shallow)
        if self.config.upsampler == "direct":
            return deep[..., : self.config.features].to(shallow.dtype)  # without any padding
        return self.to_features(deep, ops)

    def tail(self, features: Tensor, ops: Operations) -> Tensor:
        if self.config.upsampler == "shuffle":
            return super().tail(features, ops)
        if self.config.upsampler == "direct":
            pixels = shuffle_to_pixels(self.upsample(features, ops), self.tail_scale)
            return self.restore_mean(pixels)
        for convolution in self.get_upsampling_layers():
            features = torch.stack([features] * 2, 3).flatten(2, 3)
            features = torch.stack([features] * 2, 2).flatten(1, 2)
            features = F.leaky_relu(convolution(features, ops), NEAREST_TAIL_SLOPE)
        features = F.leaky_relu(self.refine(features, ops), NEAREST_TAIL_SLOPE)
        return self.convert_to_images(self.to_pixels(features, ops))
