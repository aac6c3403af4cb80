"""The bundled models' backbone.

Its input is the differences between neighboring pixels, and it has no biases. A constant color
therefore gives zero features and stays constant, and half precision rounds only the residual.
"""

from torch import Tensor, nn

from aris_deploy.models.backbones.base import Backbone
from aris_deploy.models.backbones.config import TAIL_SCALE, ConvConfig
from aris_deploy.models.layers import Convolution, shuffle_to_pixels, to_channels_last
from aris_kernels import Operations
from aris_kernels.differences.reference import compute_differences

# Scales the differences in photographs, and so the features, to a magnitude near 1.
DETAIL_GAIN = 8.0


class ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = Convolution(channels, channels, bias=False, activation="relu")
        self.second = Convolution(channels, channels, bias=False)

    def forward(self, features: Tensor, ops: Operations) -> Tensor:
        return self.second(self.first(features, ops), ops, residual=features)


class ConvBackbone(Backbone):
    def __init__(self, config: ConvConfig) -> None:
        super().__init__()
        self.stem = Convolution(6, config.features, bias=False)
        self.blocks = nn.ModuleList(ResidualBlock(config.features) for _ in range(config.blocks))
        self.to_pixels = Convolution(config.features, 3 * TAIL_SCALE**2, bias=False)
        nn.init.zeros_(self.to_pixels.weight)

    def encode(self, images: Tensor, ops: Operations) -> Tensor:
        differences = (compute_differences(images) * DETAIL_GAIN).to(self.stem.weight.dtype)
        return self.encode_differences(to_channels_last(differences).contiguous(), ops)

    def encode_differences(self, differences: Tensor, ops: Operations) -> Tensor:
        features = self.stem(differences, ops)
        for block in self.blocks:
            features = block(features, ops)
        return features

    def tail(self, features: Tensor, ops: Operations) -> Tensor:
        return shuffle_to_pixels(self.to_pixels(features, ops)) * (1 / DETAIL_GAIN)
