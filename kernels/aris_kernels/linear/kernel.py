"""One Triton kernel for matmuls and 3x3 convolutions, which are sums of nine shifted matmuls."""

import math
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from aris_kernels.gradients import register_reference_backward
from aris_kernels.launch import (
    Config,
    Launch,
    Settings,
    check_dtype_and_device,
    check_shape,
    get_block_size,
    get_dot_precision,
    make_contiguous,
)
from aris_kernels.linear import reference
from aris_kernels.selfcheck import create_noise_source, move_inputs, verify_kernel

LEAKY_SLOPE = tl.constexpr(reference.LEAKY_SLOPE)
LOG2_E = tl.constexpr(math.log2(math.e))


def create_config(rows: int, outputs: int, num_warps: int, num_stages: int) -> Config:
    settings = {"ROW_BLOCK": rows, "OUTPUT_BLOCK": outputs}
    return triton.Config(settings, num_warps=num_warps, num_stages=num_stages)


@cache
def get_configs(dtype: torch.dtype, outputs: int) -> dict[int, tuple[Config, ...]]:
    output_block = min(get_block_size(outputs), 64)
    if dtype == torch.float32:
        configs = (create_config(128, output_block, 8, 2),)
    elif outputs % 128:  # 192 and 576 outputs are whole blocks of 64
        configs = (create_config(128, output_block, 4, 3),)
    else:
        configs = (create_config(128, 128, 8, 3),)
    return {80: configs, 90: configs}


@triton.jit
def apply_activation(values: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    # `tl.maximum` would turn the NaN of an overflow into zero.
    if ACTIVATION == "relu":
        values = tl.where(values < 0, 0.0, values)
    elif ACTIVATION == "leaky_relu":
        values = tl.where(values < 0, values * LEAKY_SLOPE, values)
    elif ACTIVATION == "gelu":
        # erfc within 1.5e-7 (Abramowitz and Stegun 7.1.26), in a third of `tl.erf`'s instructions.
        magnitude = tl.abs(values)
        denominator = 1 + 0.3275911 * 0.5**0.5 * magnitude
        t = tl.rsqrt(denominator * denominator)  # a division would check its range
        series = ((1.061405429 * t - 1.453152027) * t + 1.421413741) * t - 0.284496736
        erfc = (series * t + 0.254829592) * t * tl.exp2(values * values * (-0.5 * LOG2_E))
        values = tl.maximum(values, 0.0) - 0.5 * magnitude * erfc
    return values


@triton.jit(do_not_specialize=["row_count", "height", "width"])
def linear_kernel(
    output: tl.tensor,
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    row_count: tl.int64,
    height: int,
    width: int,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    KERNEL_SIZE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    INPUT_BLOCK: tl.constexpr,
    OUTPUT_BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    # Adjacent programs read the same rows, so those reads hit the L2 cache.
    output_blocks: tl.constexpr = (OUTPUTS + OUTPUT_BLOCK - 1) // OUTPUT_BLOCK
    input_blocks: tl.constexpr = (INPUTS + INPUT_BLOCK - 1) // INPUT_BLOCK
    program = tl.program_id(0)
    rows = ((program // output_blocks).to(tl.int64) * ROW_BLOCK + tl.arange(0, ROW_BLOCK))[:, None]
    outputs = (program % output_blocks * OUTPUT_BLOCK + tl.arange(0, OUTPUT_BLOCK))[None, :]
    y, x = (rows // width % height).to(tl.int32), (rows % width).to(tl.int32)
    source += rows * INPUTS
    weight += outputs * (KERNEL_SIZE * KERNEL_SIZE * INPUTS)

    accumulator = tl.zeros((ROW_BLOCK, OUTPUT_BLOCK), tl.float32)
    for step in range(KERNEL_SIZE * KERNEL_SIZE * input_blocks):
        tap = step // input_blocks
        inputs = step % input_blocks * INPUT_BLOCK + tl.arange(0, INPUT_BLOCK)
        row_offset, column_offset = (
            tap // KERNEL_SIZE - KERNEL_SIZE // 2,
            tap % KERNEL_SIZE - KERNEL_SIZE // 2,
        )
        input_mask = (rows < row_count) & (inputs[None, :] < INPUTS)
        if KERNEL_SIZE > 1:
            input_mask &= (
                (y + row_offset >= 0)
                & (y + row_offset < height)
                & (x + column_offset >= 0)
                & (x + column_offset < width)
            )
        values = tl.load(
            source + (row_offset * width + column_offset) * INPUTS + inputs[None, :],
            input_mask,
            0.0,
        )
        weight_mask = (inputs[:, None] < INPUTS) & (outputs < OUTPUTS)
        weights = tl.load(weight + tap * INPUTS + inputs[:, None], weight_mask, 0.0)
        accumulator = tl.dot(values, weights, accumulator, input_precision=PRECISION)

    if bias is not None:
        accumulator += tl.load(bias + outputs, outputs < OUTPUTS, 0.0).to(tl.float32)
    accumulator = apply_activation(accumulator, ACTIVATION)
    offsets, output_mask = rows * OUTPUTS + outputs, (rows < row_count) & (outputs < OUTPUTS)
    if residual is not None:
        accumulator += tl.load(residual + offsets, output_mask, 0.0).to(tl.float32)
    tl.store(output + offsets, accumulator, output_mask)


def _allocate_output(source: Tensor, weight: Tensor, *others: Any) -> Tensor:
    return source.new_empty(*source.shape[:-1], weight.shape[0])


def describe_launch(
    source: Tensor, weight: Tensor, bias: Tensor | None, activation: str, residual: Tensor | None
) -> Launch:
    outputs, inputs = weight.shape[:2]
    is_convolution, rows = weight.ndim == 4, source.shape[:-1].numel()
    is_fp32 = source.dtype == torch.float32

    def count_programs(settings: Settings) -> int:
        row_blocks = triton.cdiv(rows, settings["ROW_BLOCK"])
        return row_blocks * triton.cdiv(outputs, settings["OUTPUT_BLOCK"])

    return Launch(
        linear_kernel,
        count_programs,
        _allocate_output(source, weight),
        (
            *make_contiguous(source, weight.movedim(1, -1), bias, residual),
            rows,
            *(source.shape[1:3] if is_convolution else (1, 1)),
        ),
        {
            "INPUTS": inputs,
            "OUTPUTS": outputs,
            "KERNEL_SIZE": 3 if is_convolution else 1,
            "ACTIVATION": activation,
            "INPUT_BLOCK": min(get_block_size(inputs), 32 if is_fp32 else 64),
            "PRECISION": get_dot_precision(source.dtype),
        },
        get_configs(source.dtype, outputs),
    )


def _run_reference(source: Tensor, weight: Tensor, *others: Any) -> Tensor:
    return (reference.convolve if weight.ndim == 4 else reference.linear)(source, weight, *others)


@cache
def self_check(
    device: torch.device,
    dtype: torch.dtype,
    shape: torch.Size,
    has_bias: bool,
    activation: str,
    has_residual: bool,
    config: Config,
) -> None:
    noise = create_noise_source(dtype)
    inputs = (
        noise(2, 5, 13, shape[1]),
        noise(*shape, gain=shape[1:].numel() ** -0.5),
        noise(shape[0]) if has_bias else None,
        activation,
        noise(2, 5, 13, shape[0]) if has_residual else None,
    )
    verify_kernel(
        "linear",
        device,
        dtype,
        lambda: describe_launch(*move_inputs(inputs, device, dtype)).with_config(config).run(),
        lambda: _run_reference(*inputs),
    )


@torch.library.custom_op("aris::linear", mutates_args=())
def linear(
    source: Tensor, weight: Tensor, bias: Tensor | None, activation: str, residual: Tensor | None
) -> Tensor:
    """`reference.linear`, or for a weight of (outputs, inputs, 3, 3) `reference.convolve`."""
    check_dtype_and_device(source=source, weight=weight, bias=bias, residual=residual)
    if weight.shape[1:] not in (source.shape[-1:], (*source.shape[3:], 3, 3)):
        raise ValueError(
            "weight must have shape (outputs, inputs) or (outputs, inputs, 3, 3) to match source "
            f"of shape {tuple(source.shape)}, got {tuple(weight.shape)}"
        )
    if activation not in reference.ACTIVATIONS:
        names = ", ".join(reference.ACTIVATIONS)
        raise ValueError(f"activation must be one of {names}, got {activation!r}")
    check_shape("bias", bias, weight.shape[:1], "weight.shape[0]")
    check_shape("residual", residual, (*source.shape[:-1], len(weight)), "the output")
    has_bias, has_residual = bias is not None, residual is not None
    launch = describe_launch(source, weight, bias, activation, residual)
    for config in launch.get_active_configs():
        self_check(
            source.device, source.dtype, weight.shape, has_bias, activation, has_residual, config
        )
    return launch.run()


linear.register_fake(_allocate_output)
register_reference_backward(linear, _run_reference)
