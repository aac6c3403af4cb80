"""Reading HAT_ARIS.pt, which uses its authors' state dict keys."""

import re

import torch
from torch import Tensor

from aris_deploy.models.backbones.config import HatConfig
from aris_deploy.models.backbones.layouts import rename_transformer
from aris_deploy.models.config import ModelConfig
from aris_deploy.models.families.global_.config import GlobalConfig
from aris_deploy.models.network import build_from_weights
from aris_deploy.models.network_base import Network
from aris_deploy.models.weights import (
    Weights,
    add_prefix,
    count_layers,
    rename_weights,
    select_prefix,
)

TRAINED_SCALES = (2, 3, 4, 6, 8)
MAX_VALUE = 255

# Never used by the released network, or index tables that are computed at run time.
_UNUSED = re.compile(r"^tail\.|linear_encoding2|position_ids")

# Applied in order, each to the result of the last.
_RENAMES = (
    (r"^sub_mean", "backbone.remove_mean"),
    (r"^add_mean", "backbone.restore_mean"),
    (r"^body\.(encoder|decoder)\.layers", r"plugin.\1"),
    (r"^body\.linear_encoding", "plugin.embedding"),
    (r"^body\.position_encoding\.pe\.weight", "plugin.positions"),
    (r"^body\.mlp_head\.0", "plugin.head.expand"),
    (r"^body\.mlp_head\.3", "plugin.head.contract"),
    (r"self_attn", "self_attention"),
    (r"multihead_attn", "cross_attention"),
    (r"in_proj_weight", "qkv.weight"),
    (r"\.out_proj\.", ".output."),
    (r"linear1", "feed_forward.expand"),
    (r"linear2", "feed_forward.contract"),
    (r"norm1", "self_norm"),
    (r"^(plugin\.decoder.*)norm2", r"\1cross_norm"),
    (r"norm[23]", "feed_forward_norm"),
)


def read_hat_aris(state_dict: Weights) -> Network | None:
    """Return the network of a HAT-ARIS checkpoint, or None for another network's.

    The file does not store the head count; the published model has 6.
    """
    if "hat_encoder.conv_first.weight" not in state_dict:
        return None
    used = {name: weight for name, weight in state_dict.items() if not _UNUSED.search(name)}
    weights = add_prefix(rename_transformer(select_prefix(used, "hat_encoder.")), "backbone.")
    others = {name: weight for name, weight in used.items() if not name.startswith("hat_encoder.")}
    weights |= rename_weights(others, _RENAMES)
    encoder_layers, decoder_layers = (
        count_layers(weights, f"plugin.{stack}.") for stack in ("encoder", "decoder")
    )
    plugin = GlobalConfig(encoder_layers=encoder_layers, decoder_layers=decoder_layers)
    _regroup_weights(weights, decoder_layers)
    return build_from_weights(ModelConfig(HatConfig(), plugin, TRAINED_SCALES), weights)


def _regroup_weights(weights: dict[str, Tensor], decoder_layers: int) -> None:
    """Regroup the attention projections by matmul, and rescale the mean shifts to 0..1."""
    tile_keys, tile_values = {}, {}
    for name in [name for name in weights if re.fullmatch(r"plugin\..*\.qkv\.weight", name)]:
        layer, attention, _, _ = name.rsplit(".", 3)
        queries, keys, values = weights.pop(name).chunk(3)
        weights[f"{layer}.{attention}.to_queries.weight"] = queries.clone()
        if attention == "self_attention":
            weights[f"{layer}.to_context.weight"] = torch.cat([keys, values])
        else:
            tile_keys[layer], tile_values[layer] = keys, values
    layers = [f"plugin.decoder.{index}" for index in range(decoder_layers)]
    projections = [by_layer[layer] for by_layer in (tile_keys, tile_values) for layer in layers]
    weights["plugin.to_contexts.weight"] = torch.cat(projections)
    for name, gain in (
        ("remove_mean.weight", MAX_VALUE),
        ("restore_mean.weight", 1 / MAX_VALUE),
        ("restore_mean.bias", 1 / MAX_VALUE),
    ):
        weights[f"backbone.{name}"] = weights[f"backbone.{name}"].float() * gain
