"""Creating an `Upscaler` from a model file and options. Torch is imported only if it is used."""

from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from aris_deploy.core.errors import BackendError, CheckpointError
from aris_deploy.models import find_model_file
from aris_deploy.runtime.backends.base import BACKENDS, Backend
from aris_deploy.runtime.backends.onnx import open_onnx
from aris_deploy.runtime.backends.onnx_session import Provider
from aris_deploy.runtime.backends.tensorrt import TensorRTBackend
from aris_deploy.runtime.options import LoadOptions
from aris_deploy.runtime.upscaler import Upscaler
from aris_deploy.system.imports import import_optional
from aris_deploy.system.memory import parse_bytes

BACKEND_BY_SUFFIX = {".onnx": "onnx", ".engine": "tensorrt", ".plan": "tensorrt"}


def load(model: str | PathLike[str] | None = None, **keywords: Any) -> Upscaler:
    """Load a model and select its backend.

    Args:
        model: A bundled model (`default`, `classical` or `fast`), a checkpoint of a supported
            network, an exported `.onnx` or `.engine`, or a fixed-scale `.onnx` graph.
        backend: `auto`, `reference`, `torch`, `triton`, `onnx` or `tensorrt`. Only `auto` falls
            back to another backend. The last two export a checkpoint on demand, and cache it.
        device: `cpu`, `cuda`, `cuda:N` or `mps`. Default: CUDA if available.
        provider: ONNX Runtime's execution provider: `cpu`, `cuda`, `openvino`, `directml` or
            `coreml`. It implies the `onnx` backend.
        precision: `auto`, `fp32`, `bf16` or `fp16`.
        max_memory: Working memory, excluding the weights and the images, in bytes or as `"1GiB"`.
            Default: half of the free memory.
        tiling: `auto`, or `paper` for the released stride-12 protocol.
        tile_size: The side of a tile, for models whose result depends on their tiles.
        direct: Decode the requested grid even if the model was not trained on it.
        consistent: Back-project, so that the result downsamples to the input.
        max_pixels: The maximum pixel count of an input or an output.

    Returns:
        A callable `Upscaler`.

    Raises:
        CheckpointError: The model file is missing or invalid.
        BackendError: The backend, device or precision is unavailable.
        InputError: Another option is invalid.
    """
    options = LoadOptions(model=model, **keywords)
    backend, device, precision = options.backend, options.device, options.precision
    if backend not in BACKENDS:
        raise BackendError(f"backend {backend!r} is not available: choose {', '.join(BACKENDS)}")
    budget = None if options.max_memory is None else parse_bytes(options.max_memory)
    path = find_model_file(model)
    device = None if device in (None, "auto") else str(device)
    suffix_backend = BACKEND_BY_SUFFIX.get(path.suffix.lower())
    if suffix_backend and backend not in ("auto", suffix_backend):
        raise BackendError(
            f"{path} runs on backend {suffix_backend!r}: {backend!r} needs the checkpoint"
        )
    backend = suffix_backend or ("onnx" if options.provider and backend == "auto" else backend)
    if options.provider and backend != "onnx":
        raise BackendError(f"provider {options.provider!r} is for backend 'onnx', got {backend!r}")
    if backend not in BACKEND_BY_SUFFIX.values():
        return Upscaler(_open_checkpoint(path, backend, device, precision), options)

    provider = Provider.select(options.provider, device) if backend == "onnx" else None
    open_file = partial(_open_exported, provider=provider, device=device, budget=budget)
    if not suffix_backend:
        import_optional("torch", "export", "opening a checkpoint")
        from aris_deploy.export.on_demand import open_cached_export

        return Upscaler(open_cached_export(path, provider, device, precision, open_file), options)
    loaded_backend = open_file(path)
    if precision not in ("auto", loaded_backend.precision):
        raise BackendError(
            f"{path} was exported in {loaded_backend.precision}, got precision {precision!r}"
        )
    return Upscaler(loaded_backend, options)


def _open_exported(
    path: Path, provider: Provider | None, device: str | None, budget: int | None
) -> Backend:
    """Load a graph on `provider`, or, if that is None, an engine on `device`."""
    try:
        return open_onnx(path, provider, budget) if provider else TensorRTBackend(path, device)
    except CheckpointError as error:
        raise CheckpointError(f"{path}: {error}") from error


def _open_checkpoint(path: Path, backend: str, device: str | None, precision: str) -> Backend:
    import_optional("torch", "export", "opening a checkpoint")
    from aris_deploy.models.checkpoint import load_network
    from aris_deploy.runtime.backends.pytorch import TorchBackend
    from aris_deploy.runtime.backends.selection import inspect_hardware, select_backend

    hardware, network = inspect_hardware(device), load_network(path)
    return TorchBackend(network, select_backend(backend, precision, hardware, network.config))
