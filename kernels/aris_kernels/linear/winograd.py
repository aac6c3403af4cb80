"""3x3 convolutions on x86 in float32, with a quarter of the multiplications.

This is Winograd's F(4x4, 3x3): a patch of 6x6 inputs is transformed, multiplied point by point
with the transformed weights, and transformed back to 4x4 outputs. A task does all three steps for
a few patches, so the transformed values stay in its core's cache.
"""

import torch
from torch import Tensor

from aris_kernels.cpu.language import Builder, Pointer, Value
from aris_kernels.cpu.launch import CACHE_LINE, LANES, launch, round_up
from aris_kernels.cpu.matmul import BLOCK_ROWS, multiply_rows, pack_panels
from aris_kernels.launch import check_dtype_and_device, check_shape
from aris_kernels.linear.reference import LEAKY_SLOPE
from aris_kernels.linear.winograd_patches import (
    INPUT_SHIFTS,
    OUTPUT_SHIFTS,
    OUTPUT_TILE_SIZE,
    POINTS,
    WEIGHT_TRANSFORM,
    PatchGrid,
    count_patches,
    get_constant,
    prefetch_rows,
    transform_inputs,
    transform_outputs,
    transform_patch,
)

TASK_PATCHES = 2 * BLOCK_ROWS
# The activations that the kernel applies, by their slope below zero.
SLOPES = {"none": 1.0, "relu": 0.0, "leaky_relu": LEAKY_SLOPE}


def pack(weight: Tensor, compute_dtype: torch.dtype = torch.float64) -> Tensor:
    """Transform an (outputs, inputs, 3, 3) weight to (36, inputs, outputs), in panels."""
    taps = weight.detach().permute(3, 2, 1, 0).flatten(0, 1).to(compute_dtype)
    return pack_panels(torch.tensordot(WEIGHT_TRANSFORM.to(compute_dtype), taps, 1).float())


def _get_layout(inputs: int, outputs: int) -> tuple[int, int]:
    """Return the scratch elements per patch, and per point. Padding avoids cache set conflicts."""
    patch_stride = round_up(max(inputs, outputs), LANES)
    return patch_stride, TASK_PATCHES * patch_stride + CACHE_LINE


def _winograd_kernel(
    builder: Builder,
    task: Value,
    scratch: Pointer,
    output: Pointer,
    source: Pointer,
    weight: Pointer,
    bias: Pointer,
    residual: Pointer,
    zeros: Pointer,
    slope: Pointer,
    residual_stride: Value,
    height: Value,
    width: Value,
    patch_count: Value,
    inputs: int,
    outputs: int,
) -> None:
    patch_stride, point_stride = _get_layout(inputs, outputs)
    # A point's products overwrite the inputs of the point before it.
    products, transformed = scratch, scratch + point_stride
    grid = PatchGrid(builder, height, width, patch_count, zeros)
    first = task * TASK_PATCHES
    count = (patch_count - first).minimum(TASK_PATCHES)

    for index in builder.iterate(0, (count + BLOCK_ROWS - 1) // BLOCK_ROWS * BLOCK_ROWS):
        patch, target = first + index, transformed + index * patch_stride
        grid.store_transformed(
            transform_inputs, patch, INPUT_SHIFTS, source, inputs, target, point_stride
        )

    matrix_size = inputs * round_up(outputs, LANES)
    for point in builder.iterate(0, POINTS**2):
        rows, matrix = transformed + point * point_stride, weight + point * matrix_size
        for row, column, value in multiply_rows(
            builder, rows, (patch_stride, 1), count, matrix, (inputs, outputs), matrix_size
        ):
            (products + point * point_stride + row * patch_stride + column).store(value)

    discarded = scratch + POINTS**2 * point_stride
    for index in builder.iterate(0, count):
        targets = grid.locate_pixels(first + index, OUTPUT_SHIFTS, output, outputs, discarded)
        skips = grid.locate_pixels(first + index, OUTPUT_SHIFTS, residual, residual_stride, zeros)
        for channel, lanes in builder.iterate_vectors(outputs, LANES):
            prefetch_rows((targets + skips)[::OUTPUT_TILE_SIZE], channel, lanes, outputs)
            start = products + index * patch_stride + channel
            points = [start + point * point_stride for point in range(POINTS**2)]
            results = transform_patch(transform_outputs, points, lanes)
            offsets, factor = (bias + channel).load(lanes), slope[0]
            for target, skip, result in zip(targets, skips, results, strict=True):
                result += offsets
                activated = result.maximum(result * factor)
                (target + channel).store(activated + (skip + channel).load(lanes))


def convolve(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
    residual: Tensor | None,
    out: Tensor | None = None,
) -> Tensor:
    """`reference.convolve` without gradients, for a weight from `pack` and a key of `SLOPES`.

    `out` must be contiguous. It may be `residual`, but not `features`.
    """
    (batch_size, height, width, _), (_, inputs, outputs) = features.shape, weight.shape
    result = features.new_empty(batch_size, height, width, outputs) if out is None else out
    check_shape("features", features, (batch_size, height, width, inputs), "the weight")
    check_shape("bias", bias, (outputs,), "the weight")
    for name, tensor in ("residual", residual), ("out", out):
        check_shape(name, tensor, (batch_size, height, width, outputs), "the features and weight")
    check_dtype_and_device(weight=weight, features=features, bias=bias, residual=residual, out=out)
    patch_count = count_patches(batch_size, height, width)
    zeros = get_constant(0, max(inputs, outputs))
    launch(
        _winograd_kernel,
        -(-patch_count // TASK_PATCHES),
        (POINTS**2 + 1) * _get_layout(inputs, outputs)[1],
        *(result, features.contiguous(), weight),
        *(zeros if tensor is None else tensor.contiguous() for tensor in (bias, residual)),
        *(zeros, get_constant(SLOPES[activation], 1), 0 if residual is None else outputs),
        *(height, width, patch_count),
        inputs=inputs,
        outputs=outputs,
    )
    return result
