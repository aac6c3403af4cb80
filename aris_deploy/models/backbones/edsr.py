"""EDSR (Lim et al. 2017): residual blocks without normalization."""

from torch import Tensor, nn

from aris_deploy.models.backbones.config import EdsrConfig
from aris_deploy.models.backbones.shuffle import ShuffleBackbone
from aris_deploy.models.layers import Convolution
from aris_kernels import Operations


class ScaledResidualBlock(nn.Module):
    def __init__(self, config: EdsrConfig) -> None:
        super().__init__()
        self.residual_scale = config.residual_scale
        self.first = Convolution(config.features, config.features, activation="relu")
        self.second = Convolution(config.features, config.features)

    def forward(self, features: Tensor, ops: Operations) -> Tensor:
        hidden = self.first(features, ops)
        if self.residual_scale == 1:
            return self.second(hidden, ops, residual=features)
        return features.add(self.second(hidden, ops), alpha=self.residual_scale)


class EdsrBackbone(ShuffleBackbone):
    def __init__(self, config: EdsrConfig) -> None:
        super().__init__(config.tail_scale)
        self.stem = Convolution(3, config.features)
        self.blocks = nn.ModuleList(ScaledResidualBlock(config) for _ in range(config.blocks))
        self.body_conv = Convolution(config.features, config.features)
        self.add_upsampler(config.features, config.features)

    def encode(self, images: Tensor, ops: Operations) -> Tensor:
        deep = shallow = self.run_stem(images, ops)
        for block in self.blocks:
            deep = block(deep, ops)
        return self.body_conv(deep, ops, residual=shallow)
