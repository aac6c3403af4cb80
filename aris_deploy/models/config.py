"""A whole model's configuration, as model files and manifests store it. It imports no torch."""

from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from typing import Any

from aris_deploy.models.backbones.config import BACKBONE_CONFIGS, BackboneConfig, ConvConfig
from aris_deploy.models.families.base import PluginConfig
from aris_deploy.models.families.local.config import LocalConfig
from aris_deploy.models.registry import ALL_FAMILIES
from aris_deploy.models.spec import ModelSpec

MAX_TRAINED_SCALE = 1024


@dataclass(frozen=True)
class ModelConfig:
    backbone: BackboneConfig = field(default_factory=ConvConfig)
    plugin: PluginConfig = field(default_factory=LocalConfig)
    scales: tuple[float, ...] = (1, 8)  # the trained scales

    def __post_init__(self) -> None:
        if not all(1 <= scale <= MAX_TRAINED_SCALE for scale in self.scales):
            raise ValueError(f"scales must lie in 1..{MAX_TRAINED_SCALE}, got {self.scales}")
        if max(self.scales, default=0) < self.plugin.min_top_scale:
            raise ValueError(
                f"scales must include one of {self.plugin.min_top_scale} or more, got {self.scales}"
            )
        self.backbone.validate()
        self.plugin.validate(self.backbone, self.scales)

    @cached_property
    def spec(self) -> ModelSpec:
        return self.plugin.create_spec(self.backbone, self.scales)

    def to_architecture(self) -> dict[str, Any]:
        """Return the backbone and the plugin as JSON values."""
        configs: dict[str, Any] = {"backbone": self.backbone, "plugin": self.plugin}
        return {name: _to_stored_values(config) for name, config in configs.items()}

    @classmethod
    def from_architecture(cls, architecture: dict[str, Any], scales: list[float]) -> "ModelConfig":
        """Build a configuration from the result of `to_architecture` and the trained scales."""

        def build_config(name: str, classes: dict[str, Any]) -> Any:
            settings = dict(architecture[name])
            return classes[settings.pop("kind")](**settings)

        backbone = build_config("backbone", BACKBONE_CONFIGS)
        return cls(backbone, build_config("plugin", ALL_FAMILIES), tuple(scales))


def _to_stored_values(config: Any) -> dict[str, Any]:
    values = {"kind": config.kind, **asdict(config)}
    # Training states compare these values with their own.
    for entry in fields(config):
        if entry.metadata.get("optional") and values[entry.name] == entry.default:
            del values[entry.name]
    return values
