"""The model families, by the `kind` that model files and recipes name."""

from aris_deploy.models.families.arbsr.config import ArbSrConfig
from aris_deploy.models.families.base import PluginConfig
from aris_deploy.models.families.fixed_scale.config import FixedScaleConfig
from aris_deploy.models.families.global_.config import GlobalConfig
from aris_deploy.models.families.implicit.config import ImplicitConfig
from aris_deploy.models.families.local.config import LocalConfig

# A checkpoint belongs to the first family that recognizes it.
ALL_FAMILIES: dict[str, type[PluginConfig]] = {
    family.kind: family
    for family in (LocalConfig, GlobalConfig, ImplicitConfig, ArbSrConfig, FixedScaleConfig)
}
# The families that a recipe can name.
FAMILIES = {kind: family for kind, family in ALL_FAMILIES.items() if family.is_trainable}
