"""Adding blocks to a trained network without changing its output."""

from dataclasses import replace

from torch import nn

from aris_deploy.models.backbones.config import ConvConfig
from aris_deploy.models.backbones.conv import ConvBackbone, ResidualBlock
from aris_deploy.models.backbones.equivariance import tie_initial_weights
from aris_deploy.models.network_base import Network


def append_blocks(network: Network, block_count: int, poses: int) -> None:
    """Append identity blocks to a conv backbone, up to `block_count`. Ignore other backbones."""
    backbone, config = network.backbone, network.config.backbone
    if not (isinstance(backbone, ConvBackbone) and isinstance(config, ConvConfig)):
        return
    for _ in range(config.blocks, block_count):
        backbone.blocks.append(block := ResidualBlock(config.features))
        nn.init.zeros_(block.second.weight)
        tie_initial_weights(block, poses)
    network.config = replace(network.config, backbone=replace(config, blocks=len(backbone.blocks)))
