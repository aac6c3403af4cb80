"""Building a network from its configuration, and preparing it for inference."""

import copy

import torch
from torch import nn

from aris_deploy.core.errors import CheckpointError
from aris_deploy.models.backbones.alignment import align_backbone
from aris_deploy.models.backbones.base import Backbone
from aris_deploy.models.backbones.config import (
    BackboneConfig,
    ConvConfig,
    EdsrConfig,
    ExternalConfig,
    RcanConfig,
    RdnConfig,
    TransformerConfig,
)
from aris_deploy.models.backbones.conv import ConvBackbone
from aris_deploy.models.backbones.edsr import EdsrBackbone
from aris_deploy.models.backbones.foreign import ExternalBackbone
from aris_deploy.models.backbones.rcan import RcanBackbone
from aris_deploy.models.backbones.rdn import RdnBackbone
from aris_deploy.models.backbones.transformer import TransformerBackbone, WindowAttention
from aris_deploy.models.config import ModelConfig
from aris_deploy.models.layers import WeightedLayer
from aris_deploy.models.network_base import Network
from aris_deploy.models.weights import Weights, assign_weights
from aris_kernels import Operations
from aris_kernels.window_attention.reference import Windows, expand_bias


def build_backbone(config: BackboneConfig) -> Backbone:
    if isinstance(config, ConvConfig):
        return ConvBackbone(config)
    if isinstance(config, ExternalConfig):
        return ExternalBackbone.build(config)
    if isinstance(config, EdsrConfig):
        return EdsrBackbone(config)
    if isinstance(config, RcanConfig):
        return RcanBackbone(config)
    if isinstance(config, RdnConfig):
        return RdnBackbone(config)
    if isinstance(config, TransformerConfig):
        return TransformerBackbone(config)
    raise CheckpointError(f"a backbone of kind {config.kind!r} needs its original checkpoint")


def attach_plugin(config: ModelConfig, backbone: Backbone) -> Network:
    """Return the network of `backbone` and a newly initialized plugin."""
    return config.plugin.get_network_class()(config, backbone)


def build_network(config: ModelConfig) -> Network:
    """Return a network with newly initialized weights."""
    return attach_plugin(config, build_backbone(config.backbone))


def build_from_weights(config: ModelConfig, weights: Weights) -> Network:
    """Return the network of `config` with `weights`, in evaluation mode."""
    # External layers may hold tensors outside the state dict, so they cannot use the meta device.
    with torch.device("cpu" if config.backbone.has_external_layers else "meta"):
        network = build_network(config)
    return assign_weights(network, weights)


def uses_compute_dtype(weight_name: str) -> bool:
    """Return False for the mean shifts, which bf16 would change by up to 0.25 of 255."""
    return not weight_name.startswith(("backbone.remove_mean.", "backbone.restore_mean."))


def convert_network(
    network: Network, device: torch.device, dtype: torch.dtype, aligned: str | None = None
) -> Network:
    """Copy a network for inference.

    Args:
        network: The source, which is not modified.
        device: The copy's device.
        dtype: The dtype of each floating-point weight for which `uses_compute_dtype` is true.
        aligned: Zero-pad a window transformer's "heads", or "all" of its widths.

    Returns:
        A network without gradients, which shares the weights that need no conversion.
    """
    shared = {
        id(parameter): nn.Parameter(parameter.detach(), False) for parameter in network.parameters()
    }
    network = copy.deepcopy(network, shared).eval()
    if aligned and isinstance(network.backbone, TransformerBackbone):
        align_backbone(network.backbone, pad_widths=aligned == "all")
    for name, weight in (*network.named_parameters(), *network.named_buffers()):
        weight_dtype = dtype if weight.is_floating_point() and uses_compute_dtype(name) else None
        is_channels_last = weight.ndim == 4 and network.backbone.accepts_channels_last
        layout = torch.channels_last if is_channels_last else torch.preserve_format
        weight.data = weight.data.to(device, weight_dtype, memory_format=layout)
    return network


def prepare_for_inference(
    network: Network, device: torch.device, dtype: torch.dtype, ops: Operations
) -> Network:
    """Apply `convert_network`, then pack the weights and expand the position biases.

    The result runs only with `ops`.
    """
    network = convert_network(network, device, dtype, "heads" if device.type == "cpu" else "all")
    for module in network.modules():
        if isinstance(module, WindowAttention):
            # The Triton kernel loads a non-overlapping window's bias once, from the table.
            if ops.block_kernels and module.key_size == module.window_size:
                continue
            window_size = module.window_size
            windows = Windows(window_size, window_size, window_size, module.key_size, 0, device)
            module.expanded_bias = expand_bias(module.position_bias, windows)
    pack_weights(network, ops)
    return network


def pack_weights(root: nn.Module, ops: Operations) -> None:
    """Replace the weights of `root`'s layers with the layout that `ops` reads."""
    for module in root.modules():
        if isinstance(module, WeightedLayer):
            packed = ops.pack(module.weight)
            del module.weight
            module.weight = packed
