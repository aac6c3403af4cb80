"""Layers shared by backbones and plugins. `ops` selects each layer's implementation."""

import torch
from torch import Tensor, nn

from aris_kernels import Operations
from aris_kernels.affine import Affine


class WeightedLayer(nn.Module):
    """A weight, with the bias and the activation that follow it."""

    def __init__(self, shape: tuple[int, ...], bias: bool, activation: str) -> None:
        super().__init__()
        self.activation = activation
        bound = torch.Size(shape[1:]).numel() ** -0.5
        self.weight: Tensor = nn.Parameter(torch.empty(shape).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(shape[0])) if bias else None


class Linear(WeightedLayer):
    def __init__(
        self, input_width: int, output_width: int, bias: bool = True, activation: str = "none"
    ) -> None:
        super().__init__((output_width, input_width), bias, activation)

    def forward(self, tokens: Tensor, ops: Operations, residual: Tensor | None = None) -> Tensor:
        return ops.linear(tokens, self.weight, self.bias, self.activation, residual)


class Convolution(WeightedLayer):
    """A 3x3 convolution of (batch, height, width, channels) features."""

    def __init__(
        self, input_width: int, output_width: int, bias: bool = True, activation: str = "none"
    ) -> None:
        super().__init__((output_width, input_width, 3, 3), bias, activation)

    def forward(self, features: Tensor, ops: Operations, residual: Tensor | None = None) -> Tensor:
        return ops.convolve(features, self.weight, self.bias, self.activation, residual)


class LayerNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, hidden_states: Tensor, ops: Operations) -> Tensor:
        return ops.norm(hidden_states, self.weight, self.bias)

    def add_and_normalize(
        self, hidden_states: Tensor, branch: Tensor, ops: Operations, gate: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return `hidden_states + branch * gate`, and its layer normalization."""
        return ops.add_norm(hidden_states, branch, gate, self.weight, self.bias)


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden_width: int, activation: str, bias: bool = True) -> None:
        super().__init__()
        self.expand = Linear(width, hidden_width, bias, activation)
        self.contract = Linear(hidden_width, width, bias)

    def forward(self, tokens: Tensor, ops: Operations, residual: Tensor | None = None) -> Tensor:
        return self.contract(self.expand(tokens, ops), ops, residual)


class ColorTransform(nn.Module):
    """An affine map of RGB, which removes or restores the mean color. It stays in float32."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.eye(3), requires_grad=False)
        self.bias = nn.Parameter(torch.zeros(3), requires_grad=False)

    def forward(self, images: Tensor) -> Tensor:
        # Not a matmul, which libraries may compute in TF32.
        result = self.bias[:, None, None]
        for channel in range(3):
            factors = self.weight[:, channel, None, None]
            result = torch.addcmul(result, images[:, channel, None], factors)
        return result


def get_affine(layer: WeightedLayer | LayerNorm) -> Affine:
    assert layer.bias is not None
    return Affine(layer.weight, layer.bias)


def to_channels_first(features: Tensor) -> Tensor:
    return features.permute(0, 3, 1, 2)


def to_channels_last(maps: Tensor) -> Tensor:
    return maps.permute(0, 2, 3, 1)


def view_pixel_shuffle(features: Tensor, scale: int = 2) -> Tensor:
    """A pixel shuffle, as a view of shape (batch, height, scale, width, scale, channels)."""
    batch, height, width, channels = features.shape
    shape = batch, height, width, channels // scale**2, scale, scale
    return features.reshape(shape).permute(0, 1, 4, 2, 5, 3)


def shuffle_to_pixels(features: Tensor, scale: int = 2) -> Tensor:
    """Pixel-shuffle (batch, height, width, 3 * scale**2) to float32 images."""
    return view_pixel_shuffle(features, scale).movedim(-1, 1).flatten(4, 5).flatten(2, 3).float()
