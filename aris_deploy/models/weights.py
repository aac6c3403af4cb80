"""Reading the tensors of other projects' checkpoints, without running code from them."""

import pickle
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor

from aris_deploy.core.errors import ArisError, CheckpointError, get_first_line
from aris_deploy.system.imports import import_optional

Weights = dict[str, Tensor]

# Training frameworks store the state dict under one of these keys. The first one present is used.
CONTAINER_KEYS = (
    *("model_state_dict", "state_dict", "params_ema", "params-ema", "params", "model", "net"),
    "sd",
)
WRAPPER_PREFIXES = ("module.", "netG.", "_orig_mod.")
# The pickled magic number that begins a file of PyTorch before 1.6, after the protocol's 2 bytes.
LEGACY_SIGNATURE = b"\x8a\x0a" + torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")


class Checkpoint(NamedTuple):
    weights: Weights
    metadata: dict[str, Any]  # the entries stored beside the state dict


def read_checkpoint(path: Path) -> Checkpoint:
    """Return the state dict of a PyTorch or safetensors file, without its containers."""
    content, metadata = _load_file(path), {}
    for _ in range(len(CONTAINER_KEYS)):  # bounded, since a pickle can contain itself
        nested = [key for key, value in content.items() if isinstance(value, dict)]
        known = [key for key in CONTAINER_KEYS if key in nested]
        if not (keys := known or nested * (len(content) == 1)):
            break
        metadata, content = content, content[keys[0]]
    weights = {str(name): value for name, value in content.items() if isinstance(value, Tensor)}
    for prefix in WRAPPER_PREFIXES:
        if all(name.startswith(prefix) for name in weights):
            weights = select_prefix(weights, prefix)
    return Checkpoint(weights, metadata)


def _load_file(path: Path) -> dict[Any, Any]:
    with path.open("rb") as file:
        is_legacy = file.read(2 + len(LEGACY_SIGNATURE))[2:] == LEGACY_SIGNATURE
    # `weights_only` no longer reads that format. spandrel's unpickler, too, admits only tensors.
    unpickler = is_legacy and import_optional(
        "spandrel.__helpers.unpickler", "spandrel", "reading the format of PyTorch before 1.6"
    )
    try:
        with warnings.catch_warnings(action="ignore"):  # about the pickle protocol of other files
            if path.suffix.lower() == ".safetensors":
                # Copy, because the tensors memory-map the file.
                content = {name: weight.clone() for name, weight in load_file(path).items()}
            elif unpickler:
                content = torch.load(path, "cpu", unpickler.RestrictedUnpickle, weights_only=False)
            else:
                content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            "is broken, or holds objects other than tensors, which are never unpickled"
        ) from error
    except (OSError, MemoryError):
        raise
    except Exception as error:  # a damaged pickle raises almost anything
        if "TorchScript" in str(error):
            raise CheckpointError(
                "is a TorchScript program, which is never run: save its state_dict() instead"
            ) from error
        raise CheckpointError("is broken, or is not a PyTorch checkpoint") from error
    return content if isinstance(content, dict) else {}


def select_prefix(weights: Weights, prefix: str) -> Weights:
    """Return the weights whose names begin with `prefix`, without it."""
    return {
        name.removeprefix(prefix): weight
        for name, weight in weights.items()
        if name.startswith(prefix)
    }


def add_prefix(weights: Weights, prefix: str) -> Weights:
    return {prefix + name: weight for name, weight in weights.items()}


def rename_weights(weights: Weights, renames: Iterable[tuple[str, str]]) -> Weights:
    """Apply each (pattern, replacement) in order. 1x1 convolutions become matrices."""
    renamed = {}
    for name, weight in weights.items():
        for pattern, replacement in renames:
            name = re.sub(pattern, replacement, name)
        renamed[name] = weight.flatten(1) if weight.shape[2:] == (1, 1) else weight
    return renamed


def count_layers(weights: Weights, prefix: str) -> int:
    """Return the length of the module list whose weights' names begin with `prefix`."""
    return len({name.partition(".")[0] for name in select_prefix(weights, prefix)})


def assign_weights[Module: torch.nn.Module](module: Module, weights: Weights) -> Module:
    """Make `weights` the parameters of `module`, which may be on the meta device."""
    initial_state = module.state_dict()
    expected = {name: weight.shape for name, weight in initial_state.items()}
    actual = {name: weight.shape for name, weight in weights.items()}
    if mismatched_keys := sorted({name for name, _ in expected.items() ^ actual.items()}):
        raise CheckpointError(
            f"{len(mismatched_keys)} weights are missing, unknown or of the wrong shape, "
            f"such as {mismatched_keys[0]}"
        )
    converted = {name: weight.to(initial_state[name].dtype) for name, weight in weights.items()}
    module.load_state_dict(converted, assign=True)
    return module.eval()


@contextmanager
def report_invalid_weights() -> Iterator[None]:
    """Convert the errors of converting a recognized, but incomplete, state dict."""
    try:
        yield
    except ArisError:
        raise
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        cause = get_first_line(error)
        raise CheckpointError(f"a weight is missing or of the wrong shape ({cause})") from error
