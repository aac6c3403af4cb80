"""A kernel call as data, so that the same description is run and compiled ahead of time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from aris_kernels.tuning import is_autotuning, measure_seconds

SUPPORTED_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
# The minimum size of each dimension of a `tl.dot`.
MIN_DOT_SIZE = 16
# Smaller outputs don't saturate a GPU, so their timings don't predict those of larger ones.
MIN_AUTOTUNED_ELEMENTS = 1 << 22

Config = Any  # `triton.Config`. This module is imported without Triton too.
Settings = dict[str, Any]


@dataclass(frozen=True)
class Launch:
    kernel: Any
    programs: int | Callable[[Settings], int]  # a function receives the kernel's named arguments
    output: Tensor  # the kernel's first argument
    arguments: tuple[Any, ...]
    settings: Settings  # compile-time constants and Triton's options
    # Further settings, by `get_architecture`. The first is the default.
    configs: Mapping[int, tuple[Config, ...]] = field(default_factory=dict)

    def get_active_configs(self) -> tuple[Config, ...]:
        """Return the configurations that `run` may use now."""
        if not self.configs:
            return ()
        configs = self.configs[get_architecture(self.output.device)]
        is_large = self.output.is_cuda and self.output.numel() >= MIN_AUTOTUNED_ELEMENTS
        return configs if is_large and is_autotuning() else configs[:1]

    def with_config(self, config: Config) -> "Launch":
        return replace(self, settings=self.settings | config.all_kwargs(), configs={})

    def run(self) -> Tensor:
        kernel, settings, configs = self.kernel, self.get_settings(), self.get_active_configs()
        if len(configs) > 1:
            kernel = _get_autotuner(kernel, configs, tuple(settings), self.output.device)
        elif configs:
            settings |= configs[0].all_kwargs()
        if self.output.numel():
            with torch.cuda.device_of(self.output):
                kernel[self._get_grid](self.output, *self.arguments, **settings)
        return self.output

    def get_settings(self) -> Settings:
        # Triton 3.10 changes this option's default, and 3.9 warns unless it is passed.
        return self.settings | {"enable_fp_fusion": True}

    def _get_grid(self, named_arguments: Settings) -> tuple[int]:
        return (self.programs(named_arguments) if callable(self.programs) else self.programs,)


@cache
def _get_autotuner(
    kernel: Any, configs: tuple[Config, ...], key: tuple[str, ...], device: torch.device
) -> Any:
    import triton

    def measure(call: Callable[[], Any], quantiles: tuple[float, ...]) -> list[float]:
        return [measure_seconds(call, device)] * len(quantiles)

    return triton.autotune(list(configs), list(key), do_bench=measure, cache_results=True)(kernel)


@cache
def get_architecture(device: torch.device) -> int:
    """Return 90 for Hopper, else 80, whose configurations fit 99 KiB of shared memory."""
    return 90 if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9 else 80


@cache
def get_sm_count(device: torch.device) -> int:
    """Return the number of multiprocessors. The interpreter runs as one."""
    if device.type == "cpu":
        return 1
    return torch.cuda.get_device_properties(device).multi_processor_count


def get_dot_precision(dtype: torch.dtype) -> str:
    """Return `tl.dot`'s `input_precision`. tf32x3 keeps float32 accuracy; half types ignore it."""
    return "tf32x3" if dtype == torch.float32 else "tf32"


def check_dtype_and_device(**tensors: Tensor | None) -> None:
    """Raise TypeError unless the tensors share one device and one supported dtype."""
    (first_name, first), *others = (
        (name, tensor) for name, tensor in tensors.items() if tensor is not None
    )
    if first.dtype not in SUPPORTED_DTYPES:
        raise TypeError(f"{first_name} must be float16, bfloat16 or float32, got {first.dtype}")
    for name, tensor in others:
        if tensor.dtype != first.dtype:
            raise TypeError(
                f"{name} must have the same dtype as {first_name} ({first.dtype}), "
                f"got {tensor.dtype}"
            )
        if tensor.device != first.device:
            raise TypeError(
                f"{name} must be on the same device as {first_name} ({first.device}), "
                f"got {tensor.device}"
            )


def check_shape(name: str, tensor: Tensor | None, expected: tuple[int, ...], source: str) -> None:
    """Raise ValueError unless `tensor` is None or has the shape that `source` implies."""
    if tensor is not None and tensor.shape != expected:
        raise ValueError(
            f"{name} must have shape {tuple(expected)} to match {source}, got {tuple(tensor.shape)}"
        )


def get_block_size(size: int) -> int:
    """Return the smallest valid `tl.dot` dimension that is at least `size`."""
    return max(1 << (size - 1).bit_length(), MIN_DOT_SIZE)


def make_contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]
