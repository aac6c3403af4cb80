"""Networks with seeded random weights, for parity checks and benchmarks."""

import torch

from aris_deploy.models.backbones.config import HatConfig
from aris_deploy.models.backbones.transformer import TransformerBackbone
from aris_deploy.models.config import ModelConfig
from aris_deploy.models.families.global_.config import GlobalConfig
from aris_deploy.models.network import build_network, uses_compute_dtype
from aris_deploy.models.network_base import Network

MEAN_COLOR = 0.45
RELEASED = ModelConfig(HatConfig(), GlobalConfig(), (2, 3, 4, 6, 8))
# As wide as the released model, so it needs the same kernels and the same memory.
SHALLOW_RELEASED = ModelConfig(
    HatConfig(groups=1, blocks=2), GlobalConfig(encoder_layers=1, decoder_layers=2), RELEASED.scales
)


@torch.no_grad()
def create_seeded_network(config: ModelConfig, seed: int = 0) -> Network:
    """Return a network whose weights all affect the output, which stays mostly within 0..1."""
    network = build_network(config).requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for name, weight in network.named_parameters():
        if uses_compute_dtype(name):
            noise = torch.randn(weight.shape, generator=generator)
            if weight.ndim > 1:
                weight.copy_(noise * weight[0].numel() ** -0.5)
            else:
                weight.copy_(0.1 * noise + name.endswith("weight"))
    if isinstance(backbone := network.backbone, TransformerBackbone):
        backbone.remove_mean.weight.mul_(4)
        backbone.remove_mean.bias.fill_(-4 * MEAN_COLOR)
        backbone.restore_mean.weight.mul_(6 / 255)
        backbone.restore_mean.bias.fill_(MEAN_COLOR)
    return network.eval()
