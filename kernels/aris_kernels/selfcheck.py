"""Compares a kernel with its reference before its first use on a device."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from aris_kernels.positions import Positions

# Relative to the maximum value: eight roundings in half types, a tenth of a TF32 one in float32.
ERROR_LIMITS = {torch.float32: 1e-4, torch.float16: 2.0**-8, torch.bfloat16: 2.0**-5}


class KernelError(RuntimeError):
    """A kernel fails to run on a device, or its result differs from the reference."""


def compute_error_ratio(result: Tensor, expected: Tensor) -> float:
    """Return max(abs(result - expected)) / max(abs(expected)). NaN in either input gives NaN."""
    result, expected = result.to(expected.device).double(), expected.double()
    return float((result - expected).abs().max() / expected.abs().max())


def create_noise_source(dtype: torch.dtype, seed: int = 0) -> Callable[..., Tensor]:
    """Return a function of (*shape, gain) that draws Gaussian noise from a private generator.

    The noise is float32 on the CPU, and is exactly representable in `dtype`.
    """
    generator = torch.Generator().manual_seed(seed)

    def draw_noise(*shape: int, gain: float = 1.0) -> Tensor:
        samples = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return (samples * gain).to(dtype).float()

    return draw_noise


def verify_kernel(
    name: str,
    device: torch.device,
    dtype: torch.dtype,
    run: Callable[[], Tensor],
    reference: Callable[[], Tensor],
) -> None:
    """Raise KernelError if `run()` fails, or differs from `reference()` beyond `dtype`'s limit."""
    subject = f"the Triton kernel '{name}' on {device} in {dtype}"
    with torch.autocast("cpu", enabled=False):
        expected = reference()
    try:
        error = compute_error_ratio(run(), expected)
    except torch.OutOfMemoryError:
        raise
    except Exception as exception:  # Triton's compiler, its launcher and the driver share no base
        raise KernelError(f"{subject} does not run: {exception!r}") from exception
    if not error <= ERROR_LIMITS[dtype]:
        raise KernelError(f"{subject} differs from its reference by {error:.2g} of the maximum")


def move_inputs(inputs: Iterable[Any], device: torch.device, dtype: torch.dtype) -> list[Any]:
    """Return `inputs` with all tensors on `device` and in `dtype`, also inside named tuples."""

    def move_input(value: Any) -> Any:
        if isinstance(value, Positions):
            return value.to(device)
        if hasattr(value, "_make"):
            return value._make(map(move_input, value))
        return value.to(device, dtype) if isinstance(value, Tensor) else value

    return list(map(move_input, inputs))


def create_test_images(shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return noise images in `dtype`, and their values in 0..1 in float32."""
    max_value = 1 if dtype.is_floating_point else torch.iinfo(dtype).max
    images = (create_noise_source(torch.float32)(*shape).sigmoid() * max_value).to(dtype)
    return images, images.float() / max_value
