"""External backbones: spandrel's networks, and user-registered ones."""

from importlib.metadata import entry_points
from typing import Any

from torch import Tensor, nn

from aris_deploy.core.errors import CheckpointError
from aris_deploy.models.backbones.base import Backbone
from aris_deploy.models.backbones.config import ExternalConfig
from aris_deploy.models.backbones.halves import Factory as Factory
from aris_deploy.models.backbones.halves import Halves as Halves
from aris_deploy.models.backbones.spandrel_adapters import FACTORIES
from aris_deploy.models.layers import to_channels_first, to_channels_last
from aris_kernels import Operations

ENTRY_POINTS = "aris_deploy.backbones"


_REGISTERED: dict[str, Factory] = {}


def register_backbone(name: str, factory: Factory) -> None:
    """Register an external backbone, so that recipes and model files can name it.

    Args:
        name: The backbone's name.
        factory: Takes the backbone's settings as keyword arguments, and returns its `Halves`.
    """
    _REGISTERED[name] = factory


def find_factory(name: str) -> Factory | None:
    """Return the built-in, registered or entry-point factory for `name`, or None.

    A model file stores only this name, so it cannot import or run other code.
    """
    if name in (factories := FACTORIES | _REGISTERED):
        return factories[name]
    return next((entry.load() for entry in entry_points(group=ENTRY_POINTS, name=name)), None)


class ExternalBackbone(Backbone):
    def __init__(self, halves: Halves) -> None:
        super().__init__()
        self.remove_mean = halves.remove_mean or nn.Identity()
        self.encoder, self.upsampler = halves.encoder, halves.upsampler
        self.restore_mean = halves.restore_mean or nn.Identity()

    @classmethod
    def build(cls, config: ExternalConfig) -> "ExternalBackbone":
        if (factory := find_factory(config.name)) is None:
            raise CheckpointError(f"its backbone, {config.name!r}, is not registered")
        try:
            return cls(factory(**config.settings))
        except TypeError as error:
            raise CheckpointError(
                f"its settings are invalid for {config.name!r} ({error})"
            ) from error

    def encode(self, images: Tensor, ops: Operations) -> Tensor:
        dtype = next(self.encoder.parameters()).dtype
        return to_channels_last(self.encoder(self.remove_mean(images).to(dtype)))

    def tail(self, features: Tensor, ops: Operations) -> Tensor:
        return self.restore_mean(self.upsampler(to_channels_first(features)).float())


def create_config(name: str, settings: dict[str, Any], halves: Halves) -> ExternalConfig:
    geometry = halves.features, halves.tail_halo, halves.size_step, halves.fixed_size
    return ExternalConfig(name, settings, *geometry, halves.scale, halves.halo)
