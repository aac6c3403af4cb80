"""Reading the checkpoints of ArbSR's repository."""

from aris_deploy.models.backbones.config import RcanConfig
from aris_deploy.models.backbones.layouts import rescale_mean_shifts
from aris_deploy.models.config import ModelConfig
from aris_deploy.models.families.arbsr.config import ArbSrConfig
from aris_deploy.models.network import build_from_weights
from aris_deploy.models.network_base import Network
from aris_deploy.models.weights import (
    Weights,
    add_prefix,
    count_layers,
    rename_weights,
    select_prefix,
)

TRAINED_SCALES = (1, 4)
BATCH_NORM_EPSILON = 1e-5
# The index of each convolution of a mask branch, which a batch normalization follows, and its name.
MASK_LAYERS = {0: "mask.0", 4: "mask.1", 7: "mask.2", 11: "to_mask"}

_RENAMES = (
    (r"^sub_mean", "backbone.remove_mean"),
    (r"^add_mean", "backbone.restore_mean"),
    (r"^head\.0", "backbone.stem"),
    (r"^body\.\d+\.(weight|bias)", r"backbone.body_conv.\1"),
    (r"^body\.(\d+)\.body\.\d+\.(weight|bias)", r"backbone.groups.\1.conv.\2"),
    (r"^body\.(\d+)\.body\.(\d+)\.body", r"backbone.groups.\1.blocks.\2.body"),
    (r"(blocks\.\d+)\.body\.0", r"\1.first"),
    (r"(blocks\.\d+)\.body\.2", r"\1.second"),
    (r"body\.3\.conv_du\.0", "gate.expand"),
    (r"body\.3\.conv_du\.2", "gate.contract"),
    (r"^sa_adapt\.(\d+)\.mask", r"adapters.\1.unfolded"),
    (r"^sa_adapt\.(\d+)\.adapt", r"adapters.\1"),
    (r"^(adapters.*)routing\.0", r"\1embedding"),
    (r"routing\.[02]", "routing"),
    (r"weight_pool", "experts.weight"),
    (r"^(sa_upsample|tail)", "plugin"),
    (r"^plugin\.1", "plugin.to_pixels"),
    (r"^plugin\.body\.0\.weight", "plugin.position"),
    (r"^plugin\.body\.0\.bias", "plugin.position_bias"),
    (r"^plugin\.body\.2", "plugin.embedding"),
    (r"weight_(compress|expand)", r"\1.weight"),
)


def read_arbsr(original: Weights) -> Network | None:
    if "sa_upsample.weight_compress" not in original:
        return None
    weights = rename_weights({name: weight.float() for name, weight in original.items()}, _RENAMES)
    weights |= add_prefix(rescale_mean_shifts(select_prefix(weights, "backbone.")), "backbone.")
    backbone = RcanConfig(
        len(weights["backbone.stem.weight"]),
        count_layers(weights, "backbone.groups."),
        count_layers(weights, "backbone.groups.0.blocks."),
        len(weights["backbone.groups.0.blocks.0.gate.expand.weight"]),
    )
    for prefix in (f"adapters.{index}." for index in range(backbone.groups)):
        weights |= add_prefix(_fold_norms(select_prefix(weights, f"{prefix}unfolded.")), prefix)
        weights[f"{prefix}experts.weight"] = weights[f"{prefix}experts.weight"].flatten(0, 1)
    weights = {name: weight for name, weight in weights.items() if ".unfolded." not in name}
    compress, expand = (weights[f"plugin.{name}.weight"] for name in ("compress", "expand"))
    weights["plugin.compress.weight"] = compress.flatten(2).flatten(0, 1)
    weights["plugin.expand.weight"] = expand.transpose(0, 1).flatten(1)
    weights["plugin.position"] = weights["plugin.position"].T.contiguous()
    width, mask_width = len(weights["plugin.position_bias"]), len(weights["adapters.0.mask.0.bias"])
    plugin = ArbSrConfig(len(compress), width, mask_width)
    return build_from_weights(ModelConfig(backbone, plugin, TRAINED_SCALES), weights)


def _fold_norms(branch: Weights) -> Weights:
    """Return a mask branch's convolutions, each with its batch normalization folded in."""
    folded = {}
    for index, name in MASK_LAYERS.items():
        layer, norm = (select_prefix(branch, f"{index + offset}.") for offset in (0, 1))
        gain = norm["weight"] * (norm["running_var"] + BATCH_NORM_EPSILON).rsqrt()
        folded[f"{name}.weight"] = layer["weight"] * gain[:, None, None, None]
        folded[f"{name}.bias"] = (layer["bias"] - norm["running_mean"]) * gain + norm["bias"]
    return folded
