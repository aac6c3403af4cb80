"""The interface of a model family's configuration. It imports no torch."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar

from aris_deploy.models.backbones.config import BackboneConfig
from aris_deploy.models.spec import ModelSpec

if TYPE_CHECKING:
    from aris_deploy.models.network_base import Network
    from aris_deploy.models.weights import Checkpoint


class PluginConfig(ABC):
    """A family's sizes. Subclasses are frozen dataclasses, with fields stored in model files."""

    kind: ClassVar[str]
    is_trainable: ClassVar[bool] = False  # whether `aris train` takes it
    min_top_scale: ClassVar[int] = 2  # repeated passes must reach every scale
    checkpoint_description: ClassVar[str | None] = None  # of what `read_checkpoint` recognizes

    @classmethod
    def read_checkpoint(cls, checkpoint: "Checkpoint") -> "Network | None":
        """Return the network of a file in its authors' layout, or None if it is of no such."""
        return None

    @abstractmethod
    def validate(self, backbone: BackboneConfig, scales: tuple[float, ...]) -> None:
        """Raise ValueError if the family cannot run on `backbone` at `scales`."""

    @abstractmethod
    def create_spec(self, backbone: BackboneConfig, scales: tuple[float, ...]) -> ModelSpec: ...

    @abstractmethod
    def get_network_class(self) -> "type[Network]":
        """Import torch, and return the family's network."""


def get_backbone_properties(backbone: BackboneConfig) -> dict[str, Any]:
    """Return the fields of a `ModelSpec` that depend on the backbone alone."""
    names = (
        "tail_scale",
        "tail_halo",
        "halo",
        "fits_fp16",
        "has_residual_stream",
        "has_external_layers",
        "predicts_residual",
        "has_fusable_blocks",
    )
    properties = {name: getattr(backbone, name) for name in names}
    return properties | {"input_step": backbone.size_step}
