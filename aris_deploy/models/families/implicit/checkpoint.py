"""Reading the checkpoints of the LIIF, LTE and Meta-SR repositories."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from aris_deploy.core.errors import CheckpointError
from aris_deploy.models.backbones.layouts import (
    Converted,
    convert_convolutional,
    convert_transformer,
    create_mean_shifts,
)
from aris_deploy.models.config import ModelConfig
from aris_deploy.models.families.implicit.config import ImplicitConfig
from aris_deploy.models.network import build_from_weights
from aris_deploy.models.network_base import Network
from aris_deploy.models.weights import Checkpoint, Weights, add_prefix, count_layers, select_prefix
from aris_kernels.affine import Affine

# All three are trained up to x4. LIIF's and LTE's papers decode up to x30 in one pass.
SCALES = {"liif": (1, 30), "lte": (1, 30), "metasr": (1, 4)}
# A SwinIR encoder keeps this layer of the denoising network, and never calls it.
UNUSED_SWINIR_PREFIX = "conv_last."


def read_implicit(checkpoint: Checkpoint) -> Network | None:
    original = {name: weight.float() for name, weight in checkpoint.weights.items()}
    if "P2W.meta_block.0.weight" in original:
        encoder = {name: weight for name, weight in original.items() if "P2W." not in name}
        backbone, encoder = _convert_encoder(Checkpoint(encoder, {}))
        first, last = _get_layers(original, "P2W.meta_block.")
        # This repository puts the cell before the offsets.
        plugin, decoder = _convert_meta_sr(Affine(first.weight.roll(-1, 1), first.bias), last)
    elif "imnet.layers.0.weight" in original:
        arguments = checkpoint.metadata.get("args") or {}
        if not arguments.get("local_ensemble", True):
            raise CheckpointError("is LIIF's ablation without the local ensemble")
        encoder_arguments = arguments.get("encoder_spec", {}).get("args") or {}
        metadata: dict[str, Any] = {"sd": None, "args": encoder_arguments}
        backbone, encoder = _convert_encoder(
            Checkpoint(select_prefix(original, "encoder."), metadata)
        )
        layers = _get_layers(original, "imnet.layers.")
        if "phase.weight" in original:
            plugin, decoder = _convert_lte(original, layers)
        elif len(layers[-1].weight) == 3:
            plugin, decoder = _convert_liif(layers, backbone.features)
        else:
            plugin, decoder = _convert_meta_sr(*layers)
    else:
        return None
    weights = add_prefix(encoder, "backbone.") | add_prefix(decoder, "plugin.")
    return build_from_weights(ModelConfig(backbone, plugin, SCALES[plugin.method]), weights)


def _convert_encoder(checkpoint: Checkpoint) -> Converted:
    if "patch_embed.norm.weight" in checkpoint.weights:
        used = {
            name: weight
            for name, weight in checkpoint.weights.items()
            if not name.startswith(UNUSED_SWINIR_PREFIX)
        }
        config, weights = convert_transformer(used)
        return config, weights | create_mean_shifts(0.5, 2)
    if converted := convert_convolutional(checkpoint):
        return converted
    raise CheckpointError("has an encoder that is not supported: use EDSR, RDN or SwinIR")


def _get_layers(weights: Weights, prefix: str) -> list[Affine]:
    """Return the linear layers of a sequence in which they alternate with activations."""
    indices = range(0, 2 * count_layers(weights, prefix), 2)
    return [
        Affine(weights[f"{prefix}{index}.weight"], weights[f"{prefix}{index}.bias"])
        for index in indices
    ]


def _name_layers(projection: Affine, layers: list[Affine]) -> Weights:
    """Return the state dict of a projection and an MLP, which may be empty."""
    names = [f"hidden.{index}" for index in range(len(layers) - 1)] + ["output"]
    named = {"projection": projection} | dict(zip(names, layers, strict=False))
    return {
        f"{name}.{field}": tensor.contiguous()
        for name, layer in named.items()
        for field, tensor in layer._asdict().items()
    }


def _convert_liif(layers: list[Affine], features: int) -> tuple[ImplicitConfig, Weights]:
    """The first layer's inputs are the features, the offsets and the cell."""
    (weight, bias), *others = layers
    # The paper's ablations omit the unfolding or the cell, which zero weights express.
    size = 3 if weight.shape[1] > 9 * features else 1
    filters, position = weight.tensor_split([size**2 * features], 1)
    filters = F.pad(filters.unflatten(1, (features, size, size)), [(3 - size) // 2] * 4)
    weights = _name_layers(Affine(filters, bias), others)
    weights["position"] = F.pad(position, (0, 2 * (position.shape[1] == 2))).T.contiguous()
    return ImplicitConfig("liif", len(weight), len(others)), weights


def _convert_lte(original: Weights, layers: list[Affine]) -> tuple[ImplicitConfig, Weights]:
    def merge_estimators(field: str) -> Tensor:
        frequencies = original[f"freq.{field}"]
        return torch.cat([original[f"coef.{field}"], frequencies[::2], frequencies[1::2]])

    weights = _name_layers(Affine(merge_estimators("weight"), merge_estimators("bias")), layers)
    weights["phase"] = original["phase.weight"].T.contiguous()
    return ImplicitConfig("lte", len(original["coef.weight"]), len(layers) - 1), weights


def _convert_meta_sr(first: Affine, last: Affine) -> tuple[ImplicitConfig, Weights]:
    """`last` maps the hidden units to filters, in the order (channel, row, column, color)."""
    unit_filters = last.weight.unflatten(0, (-1, 3, 3, 3)).permute(3, 4, 0, 1, 2).flatten(0, 1)
    bias_filters = last.bias.unflatten(0, (-1, 3, 3, 3)).permute(3, 0, 1, 2)
    filters = torch.cat([unit_filters, bias_filters])
    weights = _name_layers(Affine(filters, torch.zeros(len(filters))), [])
    weights["position"] = torch.cat([first.weight.T, first.bias[None]])
    return ImplicitConfig("metasr", len(first.weight), 1), weights
