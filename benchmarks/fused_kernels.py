"""Each fused kernel beside its reference in eager PyTorch, at 1080p or on 32 tiles. GPU only."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from aris_kernels import FUSED_OPS, Axis, set_autotuning
from aris_kernels.affine import Affine
from aris_kernels.local_decoder.reference import create_test_weights
from aris_kernels.selfcheck import (
    ERROR_LIMITS,
    compute_error_ratio,
    create_noise_source,
    move_inputs,
)
from benchmarks.bench import Bench, Method


def create_methods(
    kernel: Callable[..., Any], reference: Callable[..., Any], inputs: list[Any]
) -> dict[str, Method]:
    """`inputs` are on the device, in half precision. The last result is checked."""
    device, dtype = inputs[0].device, inputs[0].dtype
    with FlopCounterMode(display=False) as counter, torch.backends.cudnn.flags(enabled=False):
        results = tree_leaves(reference(*move_inputs(inputs, device, torch.float32)))
    tensors = [value for value in tree_leaves(inputs) if isinstance(value, Tensor)]
    traffic = sum(tensor.numel() for tensor in tensors + results) * dtype.itemsize

    def prepare(function: Callable[..., Any]) -> Callable[[], Any]:
        return torch.no_grad()(set_autotuning(True)(partial(function, *inputs)))

    def check(result: Any) -> tuple[bool, str]:
        error = compute_error_ratio(tree_leaves(result)[-1], results[-1])
        return error <= ERROR_LIMITS[dtype], f"{error:.1e} of the maximum"

    return {
        name: Method(partial(prepare, function), check, counter.get_total_flops(), traffic)
        for name, function in {"library": reference, "ours": kernel}.items()
    }


def run(bench: Bench) -> None:
    from aris_kernels.block_output import kernel as block
    from aris_kernels.channel_gate import kernel as gate
    from aris_kernels.conv3x3.kernel import convolve
    from aris_kernels.local_decoder import kernel as decoder
    from aris_kernels.norm_linear import kernel as projection

    half, noise, tiles = torch.float16, create_noise_source(torch.float16), (32, 48, 48)
    frame = torch.randn(1, 1080, 1920, 64, device=bench.device)
    weight = noise(64, 64, 3, 3, gain=1 / 24).contiguous(memory_format=torch.channels_last)
    axes = Axis.from_lengths(1080, 1080), Axis.from_lengths(1920, 1920)
    block_inputs = block.create_test_inputs(half, tiles, (180, 192, 192, 368), has_branch=True)
    qkv = block_inputs[0], block_inputs[-1].norm, Affine.create_random(noise, 576, 192)
    cases: dict[tuple[str, str], tuple[Any, Any, Any]] = {
        ("conv3x3", "ReLU"): (convolve, FUSED_OPS.convolve, (frame, weight, None, "relu", None)),
        ("conv3x3", "residual"): (
            convolve,
            FUSED_OPS.convolve,
            (frame, weight, None, "none", -frame),
        ),
        ("local_decoder", "x2"): (
            decoder.decode_local,
            decoder.reference.decode_local,
            (frame, axes, *create_test_weights(half, 64, 4, 32, 128)),
        ),
        ("norm_linear", "HAT"): (projection.norm_linear, projection.reference.norm_linear, qkv),
        ("channel_gate", "HAT"): (
            gate.compute_channel_gate,
            gate.reference.compute_channel_gate,
            (*gate.create_test_inputs(half, tiles, (64, 192, 16)), 0.01),
        ),
        ("block_output", "HAT"): (
            block.compute_block_output,
            block.reference.compute_block_output,
            block_inputs,
        ),
    }
    for (name, use), (kernel, reference, inputs) in cases.items():
        methods = partial(
            create_methods, kernel, reference, move_inputs(inputs, bench.device, half)
        )
        bench.run_case({"case": name, "use": use}, methods, seconds=0.3)
