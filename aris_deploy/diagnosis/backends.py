"""Each backend's availability and configuration on a device."""

import platform
from functools import partial

import torch

from aris_deploy.core.errors import BackendError
from aris_deploy.diagnosis.exported import BackendStatus, describe_providers, probe_backend
from aris_deploy.export.engine import Builder
from aris_deploy.models.config import ModelConfig
from aris_deploy.models.seeded import RELEASED
from aris_deploy.runtime.backends.base import BACKENDS
from aris_deploy.runtime.backends.selection import (
    BackendConfig,
    Hardware,
    find_missing_kernels,
    select_backend,
)
from aris_deploy.system.imports import import_optional

MODELS = {"bundled": ModelConfig(), "HAT-ARIS": RELEASED}


def get_device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())


def find_unusable_gpu() -> str | None:
    """Return why the default GPU cannot run the installed torch, if there is such a GPU."""
    return find_missing_kernels(torch.device("cuda", 0)) if torch.cuda.is_available() else None


def describe_device(hardware: Hardware) -> str:
    device = hardware.device
    bf16_support = "with" if hardware.fast_bf16 else "without"
    text = f"{device}: {get_device_name(device)}, {bf16_support} fast bf16"
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        memory_gib = properties.total_memory / 2**30
        return f"{text}, sm_{properties.major}{properties.minor}, {memory_gib:.0f} GiB"
    if device.type == "mps":
        return f"{device}: Apple GPU"
    text += f", {torch.get_num_threads()} threads"
    if problem := find_unusable_gpu():
        return f"{text}. CUDA is not usable: {problem}"
    if torch.cuda.is_available():
        return text
    cause = (
        "no NVIDIA GPU or driver was found"
        if torch.version.cuda
        else "this torch was built without it"
    )
    return f"{text}. CUDA is not available: {cause}"


def probe_backends(hardware: Hardware) -> list[BackendStatus]:
    """Return each backend's status on `hardware`: its configuration, or why it is unavailable."""
    return [probe_backend(name, partial(_describe_backend, name, hardware)) for name in BACKENDS]


def _describe_backend(backend: str, hardware: Hardware) -> str:
    on_gpu = hardware.device.type == "cuda"
    if backend == "tensorrt":
        if not on_gpu:
            raise BackendError(
                "engines need a CUDA device; aris-deploy[tensorrt-rtx] builds them without"
            )
        library = Builder(gpu=hardware.device.index).import_library()
        return f"builds an engine with {library.__name__} {library.__version__} at first use"
    if backend == "onnx":
        providers = describe_providers(str(hardware.device) if on_gpu else "cpu")
        import_optional("onnxscript", "export", "exporting a checkpoint")
        return f"exports at first use, then runs {providers}"
    backend_configs = {
        name: select_backend(backend, "auto", hardware, config) for name, config in MODELS.items()
    }
    return "; ".join(
        f"{name}: {_describe_config(backend_config, hardware)}"
        for name, backend_config in backend_configs.items()
    )


def _describe_config(backend_config: BackendConfig, hardware: Hardware) -> str:
    text = f"{backend_config.backend} in {backend_config.precision}"
    if backend_config.fp32_residual:
        text += " with sums and norms in fp32, since the GPU has no bf16"
    if backend_config.backend == "torch":
        text += ", through " + ("oneDNN" if backend_config.onednn else "SDPA")
    if backend_config.allow_backend_fallback and hardware.triton_unavailable_reason:
        text += f" (not Triton: {hardware.triton_unavailable_reason})"
    return text
