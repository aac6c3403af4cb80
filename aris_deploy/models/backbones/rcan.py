"""RCAN's encoder (Zhang et al. 2018): groups of residual blocks with channel attention."""

from collections.abc import Callable

from torch import Tensor, nn

from aris_deploy.models.backbones.config import RcanConfig
from aris_deploy.models.backbones.shuffle import ShuffleBackbone
from aris_deploy.models.layers import Convolution, FeedForward
from aris_kernels import Operations


class GatedBlock(nn.Module):
    def __init__(self, config: RcanConfig) -> None:
        super().__init__()
        self.first = Convolution(config.features, config.features, activation="relu")
        self.second = Convolution(config.features, config.features)
        self.gate = FeedForward(config.features, config.gate_width, "relu")

    def forward(self, features: Tensor, ops: Operations) -> Tensor:
        branch = self.second(self.first(features, ops), ops)
        gate = self.gate(branch.mean(dim=(1, 2), keepdim=True), ops).sigmoid()
        return features.addcmul(branch, gate)


class GatedGroup(nn.Module):
    def __init__(self, config: RcanConfig) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(GatedBlock(config) for _ in range(config.blocks))
        self.conv = Convolution(config.features, config.features)

    def forward(self, features: Tensor, ops: Operations) -> Tensor:
        deep = features
        for block in self.blocks:
            deep = block(deep, ops)
        return self.conv(deep, ops, residual=features)


class RcanBackbone(ShuffleBackbone):
    def __init__(self, config: RcanConfig) -> None:
        super().__init__(config.tail_scale)
        self.stem = Convolution(3, config.features)
        self.groups = nn.ModuleList(GatedGroup(config) for _ in range(config.groups))
        self.body_conv = Convolution(config.features, config.features)
        self.add_upsampler(config.features, config.features)

    def encode(
        self,
        images: Tensor,
        ops: Operations,
        adapt: Callable[[int, Tensor], Tensor] = lambda index, features: features,
    ) -> Tensor:
        """`adapt` transforms the output of the group with each index."""
        deep = shallow = self.run_stem(images, ops)
        for index, group in enumerate(self.groups):
            deep = adapt(index, group(deep, ops))
        return self.body_conv(deep, ops, residual=shallow)
