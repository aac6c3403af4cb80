"""The residual dense network (Zhang et al. 2018)."""

import torch
from torch import Tensor, nn

from aris_deploy.models.backbones.config import RdnConfig
from aris_deploy.models.backbones.shuffle import ShuffleBackbone
from aris_deploy.models.layers import Convolution, Linear
from aris_kernels import Operations


class DenseBlock(nn.Module):
    def __init__(self, config: RdnConfig) -> None:
        super().__init__()
        widths = range(config.features, config.dense_width, config.growth)
        self.layers = nn.ModuleList(
            Convolution(width, config.growth, activation="relu") for width in widths
        )
        self.fusion = Linear(config.dense_width, config.features)

    def forward(self, features: Tensor, ops: Operations) -> Tensor:
        dense = features
        for layer in self.layers:
            dense = torch.cat([dense, layer(dense, ops)], -1)
        return self.fusion(dense, ops, residual=features)


class RdnBackbone(ShuffleBackbone):
    def __init__(self, config: RdnConfig) -> None:
        super().__init__(config.tail_scale)
        features = config.features
        self.stem, self.stem_conv = Convolution(3, features), Convolution(features, features)
        self.blocks = nn.ModuleList(DenseBlock(config) for _ in range(config.blocks))
        # The global fusion, split by block, so that no block's output is kept.
        self.fusions = nn.ModuleList(
            Linear(features, features, bias=index == 0) for index in range(config.blocks)
        )
        self.body_conv = Convolution(features, features)
        self.add_upsampler(features, config.growth)

    def encode(self, images: Tensor, ops: Operations) -> Tensor:
        shallow = self.run_stem(images, ops)
        deep, fused = self.stem_conv(shallow, ops), None
        for block, fusion in zip(self.blocks, self.fusions, strict=True):
            deep = block(deep, ops)
            fused = fusion(deep, ops, residual=fused)
        return self.body_conv(fused, ops, residual=shallow)
