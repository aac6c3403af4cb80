"""Reading and writing model files: aris-deploy safetensors and other projects' checkpoints."""

import json
from os import PathLike
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from aris_deploy.core.errors import CheckpointError, InputError, get_first_line
from aris_deploy.models import find_model_file
from aris_deploy.models.backbones.config import OpaqueConfig
from aris_deploy.models.config import ModelConfig
from aris_deploy.models.network import build_from_weights
from aris_deploy.models.network_base import Network
from aris_deploy.models.registry import ALL_FAMILIES
from aris_deploy.models.weights import read_checkpoint, report_invalid_weights
from aris_deploy.system.atomic import write_atomically

SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt")
FORMAT = "aris-deploy"
FORMAT_VERSION = 1


def save_network(network: Network, path: str | PathLike[str]) -> None:
    """Atomically write a network's weights and configuration.

    Args:
        network: The network to save, on any device.
        path: The `.safetensors` file to create or replace.
    """
    if isinstance(backbone := network.config.backbone, OpaqueConfig):
        raise InputError(f"a {backbone.name} network loads only from its original checkpoint")
    metadata = {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "config": json.dumps(network.config.to_architecture()),
        "trained_scales": json.dumps(network.config.scales),
    }
    # Copy, because safetensors rejects the shared storage of an external network's tied weights.
    weights = {
        name: weight.to("cpu", copy=True).contiguous()
        for name, weight in network.state_dict().items()
    }
    with write_atomically(Path(path)) as temporary_path:
        temporary_path.write_bytes(save(weights, metadata))


def load_network(path: str | PathLike[str] | None = None) -> Network:
    """Load a network.

    Args:
        path: A bundled model's name, a `.safetensors` file from `save_network`, or a
            checkpoint of a supported network. Default: the default bundled model.

    Returns:
        The network on the CPU, in float32 and evaluation mode.

    Raises:
        CheckpointError: The file is missing, corrupt, or holds another network.
    """
    path = find_model_file(path)
    if path.suffix.lower() not in SUFFIXES:
        raise CheckpointError(f"{path}: the model file suffix must be one of {', '.join(SUFFIXES)}")
    try:
        return _read_own_format(path) or _read_external_format(path)
    except (CheckpointError, OSError) as error:
        raise CheckpointError(f"{path}: {get_first_line(error)}") from error


def _read_own_format(path: Path) -> Network | None:
    if path.suffix.lower() != ".safetensors":
        return None
    try:
        with safe_open(path, framework="pt") as file:
            if (metadata := file.metadata() or {}).get("format") != FORMAT:
                return None
            config = _read_config(metadata)
            # Copy, because the tensors memory-map a file that a training run may replace.
            weights = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
    except SafetensorError as error:
        raise CheckpointError(f"not a readable safetensors file ({error})") from error
    return build_from_weights(config, weights)


def _read_external_format(path: Path) -> Network:
    checkpoint = read_checkpoint(path)
    families = [family for family in ALL_FAMILIES.values() if family.checkpoint_description]
    for family in families:
        with report_invalid_weights():
            if network := family.read_checkpoint(checkpoint):
                return network
    supported = "; ".join(str(family.checkpoint_description) for family in families)
    raise CheckpointError(
        "holds the weights of another network. Supported are: aris-deploy's models and exports; "
        f"{supported}; and fixed-scale ONNX graphs"
    )


def _read_config(metadata: dict[str, str]) -> ModelConfig:
    if (version := metadata.get("format_version")) != str(FORMAT_VERSION):
        raise CheckpointError(
            f"has format version {version}, and this release reads {FORMAT_VERSION}: "
            "upgrade aris-deploy"
        )
    try:
        return ModelConfig.from_architecture(
            json.loads(metadata["config"]), json.loads(metadata["trained_scales"])
        )
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"its configuration is not valid ({error})") from error
