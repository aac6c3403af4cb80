"""Converting the state dicts of EDSR, RDN, SwinIR and HAT from their authors' layouts."""

import math
import re
from dataclasses import replace

import torch
from torch import Tensor

from aris_deploy.models.backbones.config import (
    BackboneConfig,
    EdsrConfig,
    HatConfig,
    RdnConfig,
    SwinConfig,
    TransformerConfig,
)
from aris_deploy.models.weights import Checkpoint, Weights, count_layers, rename_weights

Converted = tuple[BackboneConfig, Weights]

DIV2K_MEAN = (0.4488, 0.4371, 0.4040)
MAX_VALUE = 255
# Checkpoints do not store it. The paper scales the residuals of its 256-wide network alone.
WIDE_EDSR_FEATURES, WIDE_EDSR_RESIDUAL_SCALE = 256, 0.1

_MEAN_RENAMES = ((r"^sub_mean", "remove_mean"), (r"^add_mean", "restore_mean"))
# The authors' names, then BasicSR's.
_EDSR_RENAMES = (
    *_MEAN_RENAMES,
    (r"^(head\.0|conv_first)", "stem"),
    (r"^body\.(\d+)\.(body\.0|conv1)", r"blocks.\1.first"),
    (r"^body\.(\d+)\.(body\.2|conv2)", r"blocks.\1.second"),
    (r"^(body\.\d+|conv_after_body)\.(weight|bias)", r"body_conv.\2"),
    (r"^(tail\.0|upsample)\.2", "upsample_again"),
    (r"^(tail\.0|upsample)\.0", "upsample"),
    (r"^(tail\.1|conv_last)", "to_pixels"),
)
_RDN_RENAMES = (
    *_MEAN_RENAMES,
    (r"^SFENet1", "stem"),
    (r"^SFENet2", "stem_conv"),
    (r"^RDBs\.(\d+)\.convs\.(\d+)\.conv\.0", r"blocks.\1.layers.\2"),
    (r"^RDBs\.(\d+)\.LFF", r"blocks.\1.fusion"),
    (r"^GFF\.1", "body_conv"),
    (r"^UPNet\.0", "upsample"),
    (r"^UPNet\.4", "to_pixels"),
)
_TRANSFORMER_RENAMES = (
    (r"^layers", "groups"),
    (r"^norm", "body_norm"),
    (r"conv_first", "stem"),
    (r"patch_embed\.norm", "stem_norm"),
    (r"conv_after_body", "body_conv"),
    (r"conv_before_upsample\.0", "to_features"),
    (r"upsample\.2|conv_up2", "upsample_again"),
    (r"upsample\.0|conv_up1", "upsample"),
    (r"conv_hr", "refine"),
    (r"conv_last", "to_pixels"),
    (r"residual_group\.", ""),
    (r"overlap_attn\.(qkv|proj|relative)", r"overlapping.attention.\1"),
    (r"overlap_attn", "overlapping"),
    (r"\.attn\.", ".attention."),
    (r"relative_position_bias_table", "position_bias"),
    (r"norm1", "attention_norm"),
    (r"norm2", "feed_forward_norm"),
    (r"conv_block\.cab\.0", "conv_branch.first"),
    (r"conv_block\.cab\.2", "conv_branch.second"),
    (r"conv_block\.cab\.3\.attention\.1", "conv_branch.gate.expand"),
    (r"conv_block\.cab\.3\.attention\.3", "conv_branch.gate.contract"),
    (r"\.proj\.", ".output."),
    (r"mlp\.fc1", "feed_forward.expand"),
    (r"mlp\.fc2", "feed_forward.contract"),
)
_EDSR_NAMES = re.compile(
    r"(\w+_mean|stem|blocks\.\d+\.(first|second)|body_conv|upsample(_again)?|to_pixels)"
    r"\.(weight|bias)"
)
# Tables that are computed at run time.
_INDEX_TABLES = re.compile(r"relative_position_index|attn_mask")


def create_mean_shifts(mean: float | tuple[float, ...] | Tensor, gain: float) -> Weights:
    """Return the color transforms of a network that takes and gives `(image - mean) * gain`."""
    means = torch.as_tensor(mean, dtype=torch.float32).flatten().expand(3).clone()
    return {
        "remove_mean.weight": torch.eye(3) * gain,
        "remove_mean.bias": -means * gain,
        "restore_mean.weight": torch.eye(3) / gain,
        "restore_mean.bias": means,
    }


def rescale_mean_shifts(weights: Weights) -> Weights:
    """Return stored mean shifts for images in 0..1. Their bias tells the range they were for."""
    max_value = MAX_VALUE if weights["restore_mean.bias"].abs().max() > 1 else 1
    return {
        "remove_mean.weight": weights["remove_mean.weight"].float() * max_value,
        "restore_mean.weight": weights["restore_mean.weight"].float() / max_value,
        "restore_mean.bias": weights["restore_mean.bias"].float() / max_value,
    }


def convert_convolutional(checkpoint: Checkpoint) -> Converted | None:
    """Convert an EDSR or an RDN, with or without an upsampler. None for another network."""
    original = checkpoint.weights
    # LIIF's code stores the constructor's arguments, and normalizes images to -1..1.
    arguments = checkpoint.metadata.get("args") if "sd" in checkpoint.metadata else None
    config: BackboneConfig
    if "SFENet1.weight" in original:
        config, weights = _convert_rdn(original)
        default_shifts = create_mean_shifts(0, MAX_VALUE)
    elif "body.0.body.2.weight" in original or "body.0.conv2.weight" in original:
        weights = rename_weights(original, _EDSR_RENAMES)
        if not all(_EDSR_NAMES.fullmatch(name) for name in weights):
            return None  # many later networks extend this layout
        features = len(weights["stem.weight"])
        residual_scale = WIDE_EDSR_RESIDUAL_SCALE if features >= WIDE_EDSR_FEATURES else 1.0
        residual_scale = float((arguments or {}).get("res_scale", residual_scale))
        block_count = count_layers(weights, "blocks.")
        config = EdsrConfig(features, block_count, residual_scale, _get_tail_scale(weights))
        default_shifts = create_mean_shifts(DIV2K_MEAN, MAX_VALUE)
    else:
        return None
    if arguments is not None:
        return config, weights | create_mean_shifts(0.5, 2)
    has_shifts = "restore_mean.bias" in weights
    return config, weights | (rescale_mean_shifts(weights) if has_shifts else default_shifts)


def _convert_rdn(original: Weights) -> tuple[RdnConfig, Weights]:
    is_x4 = "UPNet.4.weight" in original
    last_rename = r"^UPNet\.2", "upsample_again" if is_x4 else "to_pixels"
    weights = rename_weights(original, (*_RDN_RENAMES, last_rename))
    features, block_count = len(weights["stem.weight"]), count_layers(weights, "blocks.")
    for index, weight in enumerate(weights.pop("GFF.0.weight").chunk(block_count, 1)):
        weights[f"fusions.{index}.weight"] = weight.contiguous()
    weights["fusions.0.bias"] = weights.pop("GFF.0.bias")
    layer_count = count_layers(weights, "blocks.0.layers.")
    growth = len(weights["blocks.0.layers.0.weight"])
    return RdnConfig(features, block_count, layer_count, growth, _get_tail_scale(weights)), weights


def _get_tail_scale(weights: Weights) -> int:
    if "upsample.weight" not in weights:
        return 1
    if "upsample_again.weight" in weights:
        return 4
    if "refine.weight" in weights:
        return 2
    width = weights["to_pixels.weight"].shape[1] if "to_pixels.weight" in weights else 3
    return math.isqrt(len(weights["upsample.weight"]) // width)


def rename_transformer(original: Weights) -> Weights:
    used = {name: weight for name, weight in original.items() if not _INDEX_TABLES.search(name)}
    return rename_weights(used, _TRANSFORMER_RENAMES)


def convert_transformer(original: Weights) -> Converted:
    """Convert a SwinIR or a HAT. Its mean shifts are not in the state dict, so they are omitted."""
    weights = rename_transformer(original)

    def count_outputs(layer: str) -> int:
        return len(weights[f"groups.0.blocks.0.{layer}.weight"])

    offset_count, heads = weights["groups.0.blocks.0.attention.position_bias"].shape
    overlapping_bias = weights.get("groups.0.overlapping.attention.position_bias")
    has_features = "to_features.weight" in weights
    upsampler = "nearest" if "refine.weight" in weights else "shuffle" if has_features else "direct"
    config: TransformerConfig = (SwinConfig if overlapping_bias is None else HatConfig)(
        features=len(weights["to_features.weight" if has_features else "stem.weight"]),
        width=len(weights["stem.weight"]),
        groups=count_layers(weights, "groups."),
        blocks=count_layers(weights, "groups.0.blocks."),
        heads=heads,
        window=(math.isqrt(offset_count) + 1) // 2,
        feed_forward=count_outputs("feed_forward.expand"),
        upsampler=upsampler,
        tail_scale=_get_tail_scale(weights),
    )
    if isinstance(config, HatConfig) and overlapping_bias is not None:
        config = replace(
            config,
            overlapping_window=math.isqrt(len(overlapping_bias)) + 1 - config.window,
            conv_width=count_outputs("conv_branch.first"),
            gate_width=count_outputs("conv_branch.gate.expand"),
        )
    return config, weights
