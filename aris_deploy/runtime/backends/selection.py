"""Selecting the backend and the precision for a device."""

import importlib.util
import logging
import os
import re
from dataclasses import dataclass

import torch

from aris_deploy.core.errors import BackendError
from aris_deploy.models.config import ModelConfig
from aris_deploy.runtime.backends.base import PRECISIONS, TORCH_BACKENDS

logger = logging.getLogger(__name__)

AMPERE = (8, 0)
TURING = (7, 5)
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Hardware:
    """The device properties that backend selection depends on."""

    device: torch.device
    fast_bf16: bool
    triton_unavailable_reason: str | None  # None where the kernels run at full speed
    interprets_triton: bool = False
    has_onednn: bool = False  # an x86 processor, for which oneDNN generates code


@dataclass(frozen=True)
class BackendConfig:
    backend: str
    device: torch.device
    precision: str
    allow_backend_fallback: bool  # the requested backend is "auto"
    allow_fp32_fallback: bool = False  # the requested precision is "auto"
    onednn: bool = False
    fp32_residual: bool = False


def inspect_hardware(name: str | torch.device | None) -> Hardware:
    """Return the properties of the device `name`. None or `auto` selects CUDA if available."""
    device = _find_device(name)
    unavailable_reason = None if importlib.util.find_spec("triton") else "Triton is not installed"
    if device.type == "cpu":
        features = torch.cpu.get_capabilities()
        return Hardware(
            device,
            # Other processors emulate bf16, many times slower than float32.
            fast_bf16=bool(features.get("avx512_bf16")),
            triton_unavailable_reason=unavailable_reason or "it needs a CUDA device",
            interprets_triton=not unavailable_reason and os.environ.get("TRITON_INTERPRET") == "1",
            has_onednn=bool(features.get("avx2")) and torch.backends.mkldnn.is_available(),
        )
    if device.type == "mps":
        return Hardware(device, fast_bf16=False, triton_unavailable_reason="it needs a CUDA device")
    is_ampere_or_later = torch.cuda.get_device_capability(device) >= AMPERE
    if not is_ampere_or_later:
        unavailable_reason = "the kernels need compute capability 8.0 or later"
    return Hardware(
        device, fast_bf16=is_ampere_or_later, triton_unavailable_reason=unavailable_reason
    )


def _find_device(name: str | torch.device | None) -> torch.device:
    is_auto = name is None or name == "auto"
    if name is None or is_auto:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda", "mps"):
        raise BackendError(f"device must be cpu, cuda, cuda:N or mps, got {name!r}")
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise BackendError("device mps is not available: it needs PyTorch on an Apple GPU")
    if device.type != "cuda":
        return torch.device(device.type)
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (device.index or 0) >= count:
        raise BackendError(f"device {name} is not available: PyTorch finds {count} CUDA devices")
    if device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    if problem := find_missing_kernels(device):
        if not is_auto:
            raise BackendError(problem)
        logger.warning("using the CPU: %s", problem)
        return torch.device("cpu")
    return device


def find_missing_kernels(device: torch.device) -> str | None:
    """Return why the installed torch cannot run on a CUDA `device`, or None if it can."""
    capability, architectures = torch.cuda.get_device_capability(device), torch.cuda.get_arch_list()
    if torch.version.hip or supports_capability(architectures, capability):
        return None
    remedy = (
        "install torch 2.11 to 2.14 for CUDA 12.6: pip install 'torch<2.15' "
        "--index-url https://download.pytorch.org/whl/cu126"
        if capability < TURING
        else "install the latest torch, for the latest CUDA"
    )
    major, minor = capability
    return (
        f"torch {torch.__version__} has no kernels for {device} (sm_{major}{minor}), "
        f"only for {', '.join(architectures)}: {remedy}"
    )


def supports_capability(architectures: list[str], capability: tuple[int, int]) -> bool:
    """A binary runs on later GPUs of its major version, and PTX on all later ones."""
    for architecture in architectures:
        if match := re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", architecture):
            built = int(match[2]), int(match[3])
            is_portable = match[1] == "compute" and not match[4]
            if built == capability or (
                built < capability
                and match[4] != "a"
                and (is_portable or built[0] == capability[0])
            ):
                return True
    return False


def select_backend(
    backend: str, precision: str, hardware: Hardware, config: ModelConfig
) -> BackendConfig:
    """Resolve `auto` to the fastest backend and precision for `hardware` and the model.

    Raises:
        BackendError: An explicit `backend` or `precision` is invalid or unsupported.
    """
    if backend not in ("auto", *TORCH_BACKENDS):
        raise BackendError(
            f"backend {backend!r} is not available: choose {', '.join(TORCH_BACKENDS)}"
        )
    if precision not in PRECISIONS:
        raise BackendError(f"precision must be one of {', '.join(PRECISIONS)}, got {precision!r}")
    on_gpu, is_auto_backend = hardware.device.type == "cuda", backend == "auto"
    if is_auto_backend:
        backend = "torch" if hardware.triton_unavailable_reason else "triton"
        if on_gpu and hardware.triton_unavailable_reason:
            logger.warning("not using the Triton kernels: %s", hardware.triton_unavailable_reason)
    elif (
        backend == "triton"
        and hardware.triton_unavailable_reason
        and not hardware.interprets_triton
    ):
        raise BackendError(
            f"backend 'triton' is not available: {hardware.triton_unavailable_reason}"
        )

    is_interpreted = backend == "triton" and not on_gpu
    allow_fp32_fallback = precision == "auto"
    if allow_fp32_fallback:
        needs_fp32 = backend == "reference" or is_interpreted
        precision = "fp32" if needs_fp32 else _select_fastest_precision(hardware, config)
    elif precision in config.spec.unsupported_precisions:
        raise BackendError(f"this model's architecture does not support {precision}: use fp32")
    elif precision == "bf16" and is_interpreted:
        raise BackendError(
            "Triton's interpreter computes bf16 matmuls incorrectly: use fp16 or fp32"
        )
    elif precision == "bf16" and on_gpu and not hardware.fast_bf16:
        raise BackendError(f"{hardware.device} has no bf16: use fp16 or fp32")
    onednn = hardware.has_onednn and backend == "torch"
    onednn &= precision == "fp32" or (precision == "bf16" and hardware.fast_bf16)
    # On a GPU without bf16, the residual sums of a deep network can exceed the range of fp16.
    fp32_residual = on_gpu and not hardware.fast_bf16 and precision == "fp16"
    fp32_residual &= config.spec.has_residual_stream
    return BackendConfig(
        backend,
        hardware.device,
        precision,
        is_auto_backend,
        allow_fp32_fallback,
        onednn,
        fp32_residual,
    )


def _select_fastest_precision(hardware: Hardware, config: ModelConfig) -> str:
    spec = config.spec
    has_bf16 = hardware.fast_bf16 and spec.fits_bf16
    if hardware.device.type == "cpu":
        # The fused kernels in fp32 outrun oneDNN in bf16.
        return "bf16" if has_bf16 and not spec.is_fusable else "fp32"
    if hardware.device.type == "mps":
        return "fp16" if spec.fits_fp16 else "fp32"
    # fp16 is as fast and more precise, but trained transformers can overflow it.
    if has_bf16 and not spec.fits_fp16:
        return "bf16"
    return "fp32" if "fp16" in spec.unsupported_precisions else "fp16"
