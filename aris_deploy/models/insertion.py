"""Inserting a newly initialized plugin into a fixed-scale network."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from aris_deploy.core.errors import CheckpointError, InputError, get_first_line
from aris_deploy.models.backbones import foreign
from aris_deploy.models.backbones.base import Backbone
from aris_deploy.models.backbones.config import (
    BackboneConfig,
    ConvConfig,
    EdsrConfig,
    HatConfig,
    RdnConfig,
    SwinConfig,
)
from aris_deploy.models.backbones.layouts import (
    convert_convolutional,
    convert_transformer,
    create_mean_shifts,
)
from aris_deploy.models.backbones.spandrel_adapters import (
    SPLITTERS,
    load_descriptor,
    select_ipt_scale,
)
from aris_deploy.models.config import ModelConfig
from aris_deploy.models.families.base import PluginConfig
from aris_deploy.models.network import attach_plugin, build_backbone
from aris_deploy.models.network_base import Network
from aris_deploy.models.weights import assign_weights, read_checkpoint, report_invalid_weights
from aris_kernels import FUSED_OPS

BUILTIN_BACKBONES: dict[str, Any] = {
    config.kind: config for config in (ConvConfig, HatConfig, SwinConfig, EdsrConfig, RdnConfig)
}
SUPPORTED_ARCHITECTURES = ("HAT", "SwinIR", "EDSR", "RDN", *SPLITTERS)
SUPPORTED_SCALES = (2, 3, 4)
# The maximum error of the split network against the original, relative to its maximum output.
SPLIT_TOLERANCE = 1e-3


def insert_plugin(
    backbone: str | Path,
    plugin: PluginConfig,
    scales: tuple[float, ...],
    settings: dict[str, Any] | None = None,
) -> Network:
    """Build a network from a fixed-scale backbone and a newly initialized plugin.

    Args:
        backbone: A x2, x3 or x4 checkpoint's path, a registered name, or a key of
            `BUILTIN_BACKBONES` for an untrained backbone.
        plugin: The plugin's configuration.
        scales: The scales to train at.
        settings: Keyword arguments for a named backbone's configuration or factory.

    Returns:
        The network, on the CPU in float32.
    """
    name, settings = str(backbone), settings or {}
    config: BackboneConfig
    if name in BUILTIN_BACKBONES:
        config = BUILTIN_BACKBONES[name](**settings)
        return attach_plugin(ModelConfig(config, plugin, scales), build_backbone(config))
    if factory := foreign.find_factory(name):
        halves = factory(**settings)
        config = foreign.create_config(name, settings, halves)
        return attach_plugin(ModelConfig(config, plugin, scales), foreign.ExternalBackbone(halves))
    if not Path(name).is_file():
        raise InputError(f"the backbone {name!r} is neither a file nor a registered name")
    try:
        config, module = _read_backbone(Path(name))
    except CheckpointError as error:
        raise CheckpointError(f"{name}: {error}") from error
    return attach_plugin(ModelConfig(config, plugin, scales), module)


def _read_backbone(path: Path) -> tuple[BackboneConfig, Backbone]:
    checkpoint, supported = read_checkpoint(path), ", ".join(SUPPORTED_ARCHITECTURES)
    with report_invalid_weights():
        if converted := convert_convolutional(checkpoint):
            config, weights = converted
            _check_scale(config.kind.upper(), config.tail_scale)
            return config, assign_weights(build_backbone(config), weights)
    if (descriptor := load_descriptor(checkpoint.weights)) is None:
        raise CheckpointError(f"is no known network: use {supported}")
    name, original = descriptor.architecture.id, descriptor.model
    if name not in SUPPORTED_ARCHITECTURES:
        raise CheckpointError(
            f"is {descriptor.architecture.name}, which is not supported: use {supported}"
        )
    _check_scale(name, select_ipt_scale(original) if name == "IPT" else descriptor.scale)
    if (descriptor.input_channels, descriptor.output_channels) != (3, 3):
        raise CheckpointError(
            f"is a {name} with {descriptor.input_channels} input and "
            f"{descriptor.output_channels} output channels, not RGB"
        )
    try:
        config, backbone = _split_network(name, copy.deepcopy(original))
        _check_split(backbone.eval(), original, config.size_step, name)
    except (RuntimeError, KeyError, AttributeError, ValueError) as error:
        cause = get_first_line(error)
        raise CheckpointError(f"is a variant of {name} that is not supported ({cause})") from error
    return config, backbone


def _check_scale(name: str, scale: int) -> None:
    if scale not in SUPPORTED_SCALES:
        raise CheckpointError(f"is a x{scale} {name}, but a plugin requires a x2, x3 or x4 network")


def _split_network(name: str, original: Any) -> tuple[BackboneConfig, Backbone]:
    if name in SPLITTERS:
        halves, hyperparameters = SPLITTERS[name](original), original.hyperparameters.items()
        settings = {key: value for key, value in hyperparameters if not callable(value)}
        return foreign.create_config(name, settings, halves), foreign.ExternalBackbone(halves)
    config, weights = convert_transformer(original.state_dict())
    weights |= create_mean_shifts(original.mean, original.hyperparameters["img_range"])
    return config, assign_weights(build_backbone(config), weights)


@torch.no_grad()
def _check_split(backbone: Backbone, original: Any, step: int, name: str) -> None:
    """Compare the split network with `original`, to detect options that the split omits."""
    size, max_value = step if name == "IPT" else 2 * max(step, 4), 1.0
    if name == "IPT":
        original.set_scale(list(original.scale).index(select_ipt_scale(original)))
        max_value = original.rgb_range
    probe = torch.rand(1, 3, size, size, generator=torch.Generator().manual_seed(0))
    expected: Tensor = original(probe * max_value) / max_value
    actual = backbone.tail(backbone.encode(probe, FUSED_OPS), FUSED_OPS)
    if not (actual - expected).abs().max() <= SPLIT_TOLERANCE * expected.abs().max():
        raise ValueError("the split network's output differs from the original's")
