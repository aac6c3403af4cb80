"""Construction of the network at step 0."""

from dataclasses import replace

from aris_deploy.core.errors import InputError
from aris_deploy.models.backbones.equivariance import tie_initial_weights
from aris_deploy.models.checkpoint import load_network
from aris_deploy.models.growth import append_blocks
from aris_deploy.models.insertion import insert_plugin
from aris_deploy.models.network_base import Network
from aris_deploy.models.registry import FAMILIES
from aris_deploy.training.recipe import TrainingConfig


def create_initial_network(recipe: TrainingConfig) -> Network:
    """Return `recipe.model`, or `recipe.backbone` with a new plugin, in training mode."""
    try:
        network = _load_pretrained_network(recipe) if recipe.model else _create_new_network(recipe)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"invalid backbone_settings or plugin_settings: {error}") from error
    network.train()
    if recipe.freeze_backbone:
        network.backbone.requires_grad_(False).eval()
    return network


def _create_new_network(recipe: TrainingConfig) -> Network:
    plugin = FAMILIES[recipe.plugin](**recipe.plugin_settings)
    network = insert_plugin(recipe.backbone, plugin, recipe.scales, recipe.backbone_settings)
    tie_initial_weights(network.backbone, recipe.poses)
    return network


def _load_pretrained_network(recipe: TrainingConfig) -> Network:
    network = load_network(recipe.model)
    if not network.config.plugin.is_trainable:
        raise InputError(
            f"{recipe.model} has no trainable plugin: pass a fixed-scale checkpoint as backbone"
        )
    network.config = replace(network.config, scales=recipe.scales)
    append_blocks(network, recipe.backbone_settings.get("blocks", 0), recipe.poses)
    requested_settings = {"backbone": recipe.backbone_settings, "plugin": recipe.plugin_settings}
    for component, sizes in network.config.to_architecture().items():
        for name, requested in requested_settings[component].items():
            if (actual := sizes.get("settings", sizes).get(name)) != requested:
                raise InputError(
                    f"{component}_settings.{name} must match the value {actual} "
                    f"in {recipe.model}, got {requested}"
                )
    return network
