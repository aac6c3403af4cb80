"""Winograd's convolution with gradients, which also take a quarter of the multiplications."""

from typing import Any

import torch
from torch import Tensor

from aris_kernels.cpu.language import Builder, Pointer, Value
from aris_kernels.cpu.launch import CACHE_LINE, LANES, launch, round_up
from aris_kernels.cpu.matmul import BLOCK_ROWS, multiply_rows
from aris_kernels.linear import reference, winograd
from aris_kernels.linear.winograd_patches import (
    INPUT_SHIFTS,
    OUTPUT_SHIFTS,
    POINTS,
    WEIGHT_TRANSFORM,
    PatchGrid,
    count_patches,
    get_constant,
    transform_inputs,
    transform_output_gradients,
)

# The patches that one matmul sums over.
GROUP_PATCHES = 32


def _get_point_stride(channel_count: int) -> int:
    """Padding avoids cache set conflicts, and covers the rows that a matmul reads past the end."""
    return GROUP_PATCHES * round_up(channel_count, LANES) + CACHE_LINE


def _weight_gradient_kernel(
    builder: Builder,
    task: Value,
    scratch: Pointer,
    sums: Pointer,
    features: Pointer,
    gradient: Pointer,
    zeros: Pointer,
    height: Value,
    width: Value,
    patch_count: Value,
    task_patches: Value,
    inputs: int,
    outputs: int,
) -> None:
    """Add to `sums[task]`, as (points, inputs padded to blocks, outputs padded to vectors)."""
    left_stride, right_stride = _get_point_stride(inputs), _get_point_stride(outputs)
    left, right = scratch, scratch + POINTS**2 * left_stride
    left_pitch, right_pitch = round_up(inputs, LANES), round_up(outputs, LANES)
    matrix_size = round_up(inputs, BLOCK_ROWS) * right_pitch
    grid = PatchGrid(builder, height, width, patch_count, zeros)
    stop = ((task + 1) * task_patches).minimum(patch_count)
    for first in builder.iterate(task * task_patches, stop, GROUP_PATCHES):
        for index in builder.iterate(0, GROUP_PATCHES):
            patch = first + index
            target = left + index * left_pitch
            grid.store_transformed(
                transform_inputs, patch, INPUT_SHIFTS, features, inputs, target, left_stride
            )
            target = right + index * right_pitch
            grid.store_transformed(
                transform_output_gradients,
                patch,
                OUTPUT_SHIFTS,
                gradient,
                outputs,
                target,
                right_stride,
            )
        for point in builder.iterate(0, POINTS**2):
            matrix = sums + (task * POINTS**2 + point) * matrix_size
            for row, column, value in multiply_rows(
                builder,
                *(left + point * left_stride, (1, left_pitch), inputs),
                *(right + point * right_stride, (GROUP_PATCHES, outputs)),
                is_packed=False,
            ):
                total = matrix + row * right_pitch + column
                total.store(total.load(value.lanes) + value)


def _compute_weight_gradient(features: Tensor, gradient: Tensor) -> Tensor:
    (batch_size, height, width, inputs), outputs = features.shape, gradient.shape[-1]
    patch_count = count_patches(batch_size, height, width)
    # A fixed share per task makes the sums independent of which thread runs it.
    task_patches = round_up(-(-patch_count // torch.get_num_threads()), GROUP_PATCHES)
    sums = features.new_zeros(
        -(-patch_count // task_patches),
        POINTS**2,
        round_up(inputs, BLOCK_ROWS),
        round_up(outputs, LANES),
    )
    launch(
        _weight_gradient_kernel,
        len(sums),
        POINTS**2 * (_get_point_stride(inputs) + _get_point_stride(outputs)),
        *(
            sums,
            features.contiguous(),
            gradient.contiguous(),
            get_constant(0, max(inputs, outputs)),
        ),
        *(height, width, patch_count, task_patches),
        inputs=inputs,
        outputs=outputs,
    )
    taps = torch.tensordot(WEIGHT_TRANSFORM.T.float(), sums.sum(0)[:, :inputs, :outputs], 1)
    return taps.unflatten(0, (3, 3)).permute(3, 2, 1, 0)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, residual: Tensor | None) -> Tensor:
        ctx.save_for_backward(features, weight)
        return winograd.convolve(
            features, winograd.pack(weight, torch.float32), None, "none", residual
        )

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (features, weight), feature_gradient, weight_gradient = ctx.saved_tensors, None, None
        gradient = gradient.contiguous()
        if ctx.needs_input_grad[0]:
            transposed = winograd.pack(weight.transpose(0, 1).flip(2, 3), torch.float32)
            feature_gradient = winograd.convolve(gradient, transposed, None, "none", None)
        if ctx.needs_input_grad[1]:
            weight_gradient = _compute_weight_gradient(features, gradient)
        return feature_gradient, weight_gradient, gradient if ctx.needs_input_grad[2] else None


def convolve(
    features: Tensor, weight: Tensor, bias: Tensor | None, activation: str, residual: Tensor | None
) -> Tensor:
    """`reference.convolve` in float32, for an unpacked weight."""
    is_linear = activation == "none"
    result = _Convolution.apply(features, weight, residual if is_linear else None)
    result = result if bias is None else result.add_(bias)
    return reference.apply_epilogue(result, activation, None if is_linear else residual)
