"""Each operation at the sizes that the two models give it, in every implementation."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from aris_deploy.models.seeded import RELEASED
from aris_deploy.runtime.backends.selection import select_backend
from aris_kernels import (
    FUSED_OPS,
    ONEDNN_OPS,
    REFERENCE_OPS,
    Operations,
    Positions,
    set_autotuning,
    triton_operations,
)
from aris_kernels.local_attention.reference import OffsetWeights
from aris_kernels.selfcheck import ERROR_LIMITS, compute_error_ratio, create_noise_source
from aris_kernels.window_attention.reference import Windows
from benchmarks import baselines, fused_kernels
from benchmarks.bench import Bench, Method


def create_cases(bench: Bench) -> dict[tuple[str, str], Callable[[torch.dtype], tuple[Any, ...]]]:
    """By operation and use, its inputs in a original type. Every type gets the same values."""
    tiles, side, queries = bench.select_size((1, 16, 64), (1, 48, 1024), (32, 48, 1024))
    pixels, device = bench.select_size(8, 64, 512), bench.device

    def inputs(*specs: Any) -> Callable[[torch.dtype], tuple[Any, ...]]:
        """A list is a tensor's shape, and a function takes the type."""

        def make(dtype: torch.dtype) -> tuple[Any, ...]:
            noise = create_noise_source(bench.dtype)
            return tuple(
                noise(*spec, gain=0.5).to(device, dtype)
                if isinstance(spec, list)
                else spec(dtype)
                if callable(spec)
                else spec
                for spec in specs
            )

        return make

    def attention(batch: int, count: int, keys: int) -> Any:
        return inputs([batch, 6, count, 96], [batch, 6, keys, 96], [batch, 6, keys, 96])

    def windows(key_side: int, shift: int) -> Any:
        return inputs(
            [tiles, side, side, 576],
            [6, 256, key_side**2],
            Windows(side, side, 16, key_side, shift, device),
        )

    def mlp(dtype: torch.dtype) -> OffsetWeights:
        return OffsetWeights(*inputs([32, 16], [32], [4, 32], [64, 32], [64])(dtype))

    maps, hidden_states = [1, pixels, pixels, 64], [tiles, side, side, 192]
    half, whole = (Positions.from_lengths(pixels, factor * pixels).to(device) for factor in (2, 4))
    planes = inputs([1, 3, 4 * pixels, 4 * pixels], [1, 3, pixels, pixels], whole, whole)
    return {
        ("attention", "cross, x4"): attention(tiles, queries, 256),
        ("attention", "self, x8"): attention(1, 4 * queries, 4 * queries),
        ("window_attention", "shifted"): windows(16, 8),
        ("window_attention", "overlapping"): windows(24, 0),
        ("local_attention", "x4"): inputs(maps, maps, maps, half, half, mlp),
        ("linear", "feed-forward"): inputs(
            [tiles, queries, 576], [2304, 576], [2304], "relu", None
        ),
        ("convolve", "residual"): inputs(maps, [64, 64, 3, 3], None, "none", maps),
        ("add_norm", "gated"): inputs(
            hidden_states, hidden_states, [tiles, 1, 1, 192], [192], [192]
        ),
        ("fourier_codes", "x8"): inputs(bench.select_size(8, 64), 144, lambda dtype: dtype, device),
        ("fold", "x4"): inputs([tiles, 32, 32, 576], [tiles, 48, 48, 64], 0, 0, 96),
        ("add_cubic", "x4"): lambda _: planes(torch.float32),
    }


def get_implementations(bench: Bench) -> dict[str, Operations]:
    choice = select_backend("auto", "auto", bench.hardware, RELEASED)
    ours = (
        triton_operations()
        if choice.backend == "triton"
        else ONEDNN_OPS
        if choice.onednn
        else FUSED_OPS
    )
    by_name = {"reference": REFERENCE_OPS, "library": FUSED_OPS, "ours": ours}
    for name, backend in baselines.get_sdpa_backends(bench).items():
        by_name[f"SDPA {name}"] = replace(
            REFERENCE_OPS, attention=partial(baselines.run_sdpa, backend)
        )
    if bench.on_gpu:
        by_name["xformers"] = replace(REFERENCE_OPS, attention=baselines.xformers_attention)
    return by_name


def create_methods(
    bench: Bench, operation: str, make: Callable[[torch.dtype], tuple[Any, ...]]
) -> dict[str, Method]:
    def last(result: Any) -> Tensor:
        return result[-1] if isinstance(result, tuple) else result

    with FlopCounterMode(display=False) as counter:
        expected = last(getattr(REFERENCE_OPS, operation)(*make(torch.float32)))
    original = make(bench.dtype)
    tensors = [tensor for tensor in original if isinstance(tensor, Tensor)]
    traffic = (
        sum(tensor.nbytes for tensor in tensors)
        + expected.numel() * (tensors[0] if tensors else bench.dtype).itemsize
    )

    def prepare(ops: Operations) -> Callable[[], Any]:
        arguments = list(original)
        if operation == "convolve":
            arguments[1] = arguments[1].contiguous(memory_format=torch.channels_last)
        if operation in ("linear", "convolve"):
            arguments[1] = ops.pack(arguments[1])
        return torch.no_grad()(set_autotuning(True)(partial(getattr(ops, operation), *arguments)))

    def check(result: Any) -> tuple[bool, str]:
        error = compute_error_ratio(last(result), expected)
        return error <= ERROR_LIMITS[bench.dtype], f"{error:.1e} of the maximum"

    distinct: dict[Any, tuple[str, Operations]] = {}
    for name, ops in get_implementations(bench).items():
        distinct.setdefault(getattr(ops, operation), (name, ops))
    return {
        name: Method(partial(prepare, ops), check, counter.get_total_flops(), traffic)
        for name, ops in distinct.values()
    }


def run(bench: Bench) -> None:
    if bench.on_gpu and not bench.hardware.triton_unavailable_reason:
        fused_kernels.run(bench)
    for (operation, use), make in create_cases(bench).items():
        bench.run_case(
            {"case": operation, "use": use},
            partial(create_methods, bench, operation, make),
            seconds=0.3,
        )
