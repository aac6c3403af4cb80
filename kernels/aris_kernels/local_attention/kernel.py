"""Local attention in one Triton kernel. Neighbors, encodings and gains stay in registers."""

import math
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from aris_kernels.gradients import register_reference_backward
from aris_kernels.launch import (
    MIN_DOT_SIZE,
    Launch,
    check_dtype_and_device,
    check_shape,
    get_block_size,
    get_dot_precision,
)
from aris_kernels.local_attention import reference
from aris_kernels.local_attention.reference import OffsetWeights
from aris_kernels.positions import Positions
from aris_kernels.selfcheck import create_noise_source, move_inputs, verify_kernel

AXIS_ENCODING_WIDTH = tl.constexpr(reference.AXIS_ENCODING_WIDTH)
OFFSET_BANDS = tl.constexpr(reference.OFFSET_BANDS)
MIN_WEIGHT = tl.constexpr(reference.MIN_WEIGHT)
HALF_PI = tl.constexpr(math.pi / 2)
# 64 queries spill registers on sm_80.
QUERY_BLOCK = 32


@triton.jit
def _encode_offsets(offsets: tl.tensor, cells: tl.tensor) -> tl.tensor:
    """`reference.encode_offset` of both axes. Each input has the row's value, then the column's."""
    slots = tl.arange(0, 2 * AXIS_ENCODING_WIDTH)[None, :] % AXIS_ENCODING_WIDTH
    band = slots // 2
    angles = tl.where(band < OFFSET_BANDS, offsets * (1 << band).to(tl.float32), cells * 0.5)
    # cos(x) = sin(x + pi / 2).
    return tl.sin((angles + (slots % 2).to(tl.float32)) * HALF_PI)


@triton.jit
def _locate_corner(
    corner: int,
    top: tl.tensor,
    left: tl.tensor,
    y_fraction: tl.tensor,
    x_fraction: tl.tensor,
    height: int,
    width: int,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the pixel index and the bilinear weight of one of the four neighbors."""
    row = tl.minimum(tl.maximum(top + corner // 2, 0), height - 1)
    column = tl.minimum(tl.maximum(left + corner % 2, 0), width - 1)
    row_weight = tl.where(corner // 2 == 1, y_fraction, 1 - y_fraction)
    column_weight = tl.where(corner % 2 == 1, x_fraction, 1 - x_fraction)
    return row.to(tl.int64) * width + column, row_weight * column_weight


@triton.jit(do_not_specialize=["height", "width", "row_count", "column_count"])
def local_attention_kernel(
    output: tl.tensor,
    features: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    row_floor: tl.tensor,
    row_fraction: tl.tensor,
    row_cell: float,
    column_floor: tl.tensor,
    column_fraction: tl.tensor,
    column_cell: float,
    hidden_weight: tl.tensor,
    hidden_bias: tl.tensor,
    logit_weight: tl.tensor,
    gain_weight: tl.tensor,
    gain_bias: tl.tensor,
    height: int,
    width: int,
    row_count: int,
    column_count: int,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HIDDEN: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    HIDDEN_BLOCK: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    dtype: tl.constexpr = features.dtype.element_ty
    channel_count: tl.constexpr = HEADS * HEAD_SIZE
    lane_count: tl.constexpr = HEADS_BLOCK * HEAD_BLOCK

    # A block holds consecutive queries of one row, so adjacent queries share their loads.
    program = tl.program_id(0)
    column_blocks = tl.cdiv(column_count, QUERY_BLOCK)
    batch = (program // column_blocks // row_count).to(tl.int64)
    row = program // column_blocks % row_count
    columns = (program % column_blocks * QUERY_BLOCK + tl.arange(0, QUERY_BLOCK))[:, None]
    column_mask = columns < column_count
    top, y_fraction = tl.load(row_floor + row), tl.load(row_fraction + row)
    left = tl.load(column_floor + columns, column_mask, other=0)
    x_fraction = tl.load(column_fraction + columns, column_mask, other=0.0)

    # Lanes are channels, with each head padded to a power of two.
    lanes = tl.arange(0, lane_count)[None, :]
    head, head_offset = lanes // HEAD_BLOCK, lanes % HEAD_BLOCK
    channels = lanes if HEAD_SIZE == HEAD_BLOCK else head * HEAD_SIZE + head_offset
    channel_mask = (head < HEADS) & (head_offset < HEAD_SIZE)

    units = tl.arange(0, HIDDEN_BLOCK)
    unit_row, unit_column = units[None, :], units[:, None]
    slots = tl.arange(0, 2 * AXIS_ENCODING_WIDTH)
    to_hidden = hidden_weight + unit_row * (2 * AXIS_ENCODING_WIDTH) + slots[:, None]
    to_hidden = tl.load(to_hidden, unit_row < HIDDEN, other=0.0)
    hidden_shift = tl.load(hidden_bias + unit_row, unit_row < HIDDEN, other=0.0)
    weight_mask = (unit_column < HIDDEN) & channel_mask
    to_gains = tl.load(gain_weight + channels * HIDDEN + unit_column, weight_mask, other=0.0)
    gain_shift = tl.load(gain_bias + channels, channel_mask, other=0.0)
    # A head's bias is placed in its first lane, so the sum over lanes adds it to the logit.
    to_logits = tl.load(
        logit_weight + head * HIDDEN + unit_column, weight_mask & (head_offset == 0), other=0.0
    )

    is_row = (slots < AXIS_ENCODING_WIDTH)[None, :]
    offsets, cells = (
        tl.where(is_row, y_fraction, x_fraction),
        tl.where(is_row, row_cell, column_cell),
    )
    lower_encoding = _encode_offsets(offsets, cells).to(dtype)
    upper_encoding = _encode_offsets(offsets - 1, cells).to(dtype)

    image_offsets = batch * height * width * channel_count + channels
    query = tl.zeros((QUERY_BLOCK, lane_count), tl.float32)
    for corner in range(4):
        index, bilinear = _locate_corner(corner, top, left, y_fraction, x_fraction, height, width)
        query += bilinear * tl.load(
            features + image_offsets + index * channel_count, channel_mask, other=0.0
        )

    head_shape: tl.constexpr = (QUERY_BLOCK, HEADS_BLOCK, HEAD_BLOCK)
    row_max = tl.full((QUERY_BLOCK, HEADS_BLOCK), float("-inf"), tl.float32)
    row_sum = tl.zeros((QUERY_BLOCK, HEADS_BLOCK), tl.float32)
    accumulator = tl.zeros(head_shape, tl.float32)
    for corner in range(4):  # unrolled, it spills registers
        index, bilinear = _locate_corner(corner, top, left, y_fraction, x_fraction, height, width)
        is_upper = tl.where(is_row, corner // 2, corner % 2) == 1
        encoding = tl.where(is_upper, upper_encoding, lower_encoding)
        hidden = tl.dot(encoding, to_hidden, input_precision=PRECISION) + hidden_shift
        hidden = tl.maximum(hidden, 0.0).to(dtype)

        key = tl.load(keys + image_offsets + index * channel_count, channel_mask, other=0.0)
        terms = tl.dot(hidden, to_logits, query * key * HEAD_SIZE**-0.5, input_precision=PRECISION)
        logits = tl.sum(tl.reshape(terms, head_shape), 2) + tl.log(tl.maximum(bilinear, MIN_WEIGHT))
        new_max = tl.maximum(row_max, logits)
        decay, probability = tl.exp(row_max - new_max), tl.exp(logits - new_max)
        row_sum = row_sum * decay + probability
        row_max = new_max

        gains = tl.dot(hidden, to_gains, input_precision=PRECISION) + gain_shift
        value = gains * tl.load(
            values + image_offsets + index * channel_count, channel_mask, other=0.0
        )
        accumulator = accumulator * decay[:, :, None] + probability[:, :, None] * tl.reshape(
            value, head_shape
        )

    result = query + tl.reshape(accumulator / row_sum[:, :, None], (QUERY_BLOCK, lane_count))
    first_channel = ((batch * row_count + row) * column_count + columns) * channel_count
    tl.store(output + first_channel + channels, result, column_mask & channel_mask)


def describe_launch(
    features: Tensor,
    keys: Tensor,
    values: Tensor,
    rows: Positions,
    columns: Positions,
    weights: OffsetWeights,
) -> Launch:
    batch, height, width, channels = features.shape
    heads, hidden = weights.logit_weight.shape
    row_count, column_count = len(rows.floor_index), len(columns.floor_index)
    heads_block = triton.next_power_of_2(heads)
    inputs = (features, keys, values, *rows, *columns, *weights)
    return Launch(
        local_attention_kernel,
        batch * row_count * triton.cdiv(column_count, QUERY_BLOCK),
        features.new_empty(batch, row_count, column_count, channels),
        (
            *(value.contiguous() if isinstance(value, Tensor) else value for value in inputs),
            *(height, width, row_count, column_count),
        ),
        {
            "HEADS": heads,
            "HEAD_SIZE": channels // heads,
            "HIDDEN": hidden,
            "HEADS_BLOCK": heads_block,
            "HEAD_BLOCK": max(
                triton.next_power_of_2(channels // heads), MIN_DOT_SIZE // heads_block
            ),
            "HIDDEN_BLOCK": get_block_size(hidden),
            "QUERY_BLOCK": QUERY_BLOCK,
            "PRECISION": get_dot_precision(features.dtype),
            "num_warps": 4,
            "num_stages": 1,
        },
    )


@cache
def self_check(
    device: torch.device, dtype: torch.dtype, channels: int, heads: int, hidden: int
) -> None:
    inputs = create_test_inputs(dtype, (2, 3, 11, channels), (4, QUERY_BLOCK + 3), heads, hidden)
    verify_kernel(
        "local_attention",
        device,
        dtype,
        lambda: describe_launch(*move_inputs(inputs, device, dtype)).run(),
        lambda: reference.local_attention(*inputs),
    )


Inputs = tuple[Tensor, Tensor, Tensor, Positions, Positions, OffsetWeights]


def create_test_inputs(
    dtype: torch.dtype, shape: tuple[int, ...], grid: tuple[int, int], heads: int, hidden: int
) -> Inputs:
    """Return random float32 inputs on the CPU, with a `grid` of queries that spans the features."""
    noise = create_noise_source(dtype)
    weights = OffsetWeights(
        *(
            noise(*size, gain=size[-1] ** -0.5)
            for size in reference.get_weight_shapes(shape[-1], heads, hidden)
        )
    )
    rows, columns = (
        Positions.from_lengths(shape[1], grid[0]),
        Positions.from_lengths(shape[2], grid[1]),
    )
    return noise(*shape), noise(*shape, gain=3), noise(*shape, gain=3), rows, columns, weights


@torch.library.custom_op("aris::local_attention", mutates_args=())
def _local_attention(
    features: Tensor,
    keys: Tensor,
    values: Tensor,
    row_floor: Tensor,
    row_fraction: Tensor,
    row_cell: float,
    column_floor: Tensor,
    column_fraction: Tensor,
    column_cell: float,
    hidden_weight: Tensor,
    hidden_bias: Tensor,
    logit_weight: Tensor,
    gain_weight: Tensor,
    gain_bias: Tensor,
) -> Tensor:
    mlp = OffsetWeights(hidden_weight, hidden_bias, logit_weight, gain_weight, gain_bias)
    check_dtype_and_device(features=features, keys=keys, values=values, **mlp._asdict())
    rows = Positions(row_floor, row_fraction, row_cell)
    columns = Positions(column_floor, column_fraction, column_cell)
    channels, (heads, hidden) = features.shape[-1], mlp.logit_weight.shape
    check_shape("keys", keys, features.shape, "features")
    check_shape("values", values, features.shape, "features")
    if channels % heads:
        raise ValueError(
            f"features.shape[-1] must be a multiple of logit_weight's {heads} heads, got {channels}"
        )
    shapes = reference.get_weight_shapes(channels, heads, hidden)
    for name, weight, shape in zip(mlp._fields, mlp, shapes, strict=True):
        check_shape(name, weight, shape, "features and logit_weight")
    check_shape("row_fraction", row_fraction, row_floor.shape, "row_floor")
    check_shape("column_fraction", column_fraction, column_floor.shape, "column_floor")
    self_check(features.device, features.dtype, channels, heads, hidden)
    return describe_launch(features, keys, values, rows, columns, mlp).run()


@_local_attention.register_fake
def _allocate_output(features: Tensor, *others: Any) -> Tensor:
    _, _, row_floor, _, _, column_floor, *_ = others
    batch, _, _, channels = features.shape
    return features.new_empty(batch, row_floor.shape[0], column_floor.shape[0], channels)


def _run_reference(*arguments: Any) -> Tensor:
    positions, weights = (
        (Positions(*arguments[3:6]), Positions(*arguments[6:9])),
        OffsetWeights(*arguments[9:]),
    )
    return reference.local_attention(arguments[0], arguments[1], arguments[2], *positions, weights)


register_reference_backward(_local_attention, _run_reference)


def local_attention(
    features: Tensor,
    keys: Tensor,
    values: Tensor,
    rows: Positions,
    columns: Positions,
    weights: OffsetWeights,
) -> Tensor:
    """`reference.local_attention`."""
    return _local_attention(features, keys, values, *rows, *columns, *weights)
