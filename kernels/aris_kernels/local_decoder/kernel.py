"""The local plugin in Triton. Keys and values are recomputed per query, so neither is stored."""

import math
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from aris_kernels.axis import Axis
from aris_kernels.fixed_point import clamp_index, locate
from aris_kernels.fragments import (
    create_strip_config,
    get_channel_offsets,
    get_even_pixels,
    get_matrix_pixels,
    get_permuted_channels,
    join_fragments,
    load_weight,
    permute_channels,
    restore_channels,
    split_matrix,
)
from aris_kernels.launch import Config, Launch, Settings, get_sm_count, make_contiguous
from aris_kernels.local_attention import reference as attention
from aris_kernels.local_attention.reference import OffsetWeights
from aris_kernels.local_decoder import reference
from aris_kernels.local_decoder.reference import DecoderWeights
from aris_kernels.selfcheck import create_noise_source, move_inputs, verify_kernel

PI, LOG2_E = tl.constexpr(math.pi), tl.constexpr(math.log2(math.e))
MIN_WEIGHT = tl.constexpr(attention.MIN_WEIGHT)
OFFSET_BANDS = tl.constexpr(attention.OFFSET_BANDS)
CODE_WIDTH = tl.constexpr(attention.AXIS_ENCODING_WIDTH)
TABLE_BLOCK = 32
POSITIONS = ["first_row", "row_step", "first_column", "column_step", "row_count", "column_count"]


CONFIGS = {
    80: (create_strip_config(64, 2), create_strip_config(64, 3)),
    90: (create_strip_config(64, 2), create_strip_config(64, 4)),
}


@triton.jit(do_not_specialize=POSITIONS)
def offset_table_kernel(
    output: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    first_row: tl.int64,
    row_step: tl.int64,
    first_column: tl.int64,
    column_step: tl.int64,
    row_count: int,
    column_count: int,
    row_cell: float,
    column_cell: float,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each axis's term of the offset MLP's first layer, as (rows + columns, 2, HIDDEN)."""
    entry = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None]
    unit, is_row = tl.arange(0, HIDDEN)[None, :], entry // 2 < row_count
    _, row_fraction = locate(entry // 2, first_row, row_step)
    _, column_fraction = locate(entry // 2 - row_count, first_column, column_step)
    offset = tl.where(is_row, row_fraction, column_fraction) - entry % 2
    weight += unit * (2 * CODE_WIDTH) + tl.where(is_row, 0, CODE_WIDTH)
    total = tl.where(is_row, tl.load(bias + unit).to(tl.float32), 0.0)
    for band in tl.static_range(OFFSET_BANDS + 1):
        if band < OFFSET_BANDS:
            angle = offset * (PI / 2 * 2**band)
        else:
            angle = tl.where(is_row, row_cell, column_cell) * (PI / 4)
        total += tl.sin(angle) * tl.load(weight + 2 * band)
        total += tl.cos(angle) * tl.load(weight + 2 * band + 1)
    tl.store(output + entry * HIDDEN + unit, total, entry < 2 * (row_count + column_count))


@triton.jit
def _gather(
    pointer: tl.tensor, even: tl.tensor, odd: tl.tensor, CHANNELS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Load the pixels at these indices as a matrix."""
    pointer += get_channel_offsets(BLOCK, CHANNELS)
    even, odd = tl.load(pointer + even * CHANNELS), tl.load(pointer + odd * CHANNELS)
    return join_fragments(even, odd, CHANNELS)


@triton.jit
def _load_neighbor(
    image: tl.tuple,
    position: tl.tuple,
    index: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return each query's neighbor `index`, of four, and its bilinear weight."""
    features, height, width = image
    top, row_fraction, even, odd, column_fraction = position
    features += clamp_index(top + index // 2, height).to(tl.int64) * width * CHANNELS
    even, odd = clamp_index(even + index % 2, width), clamp_index(odd + index % 2, width)
    prior = tl.abs(1 - index // 2 - row_fraction) * tl.abs(1 - index % 2 - column_fraction)
    return _gather(features, even, odd, CHANNELS, BLOCK), prior[:, None]


@triton.jit
def _spread_heads(values: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    """Copy each head's column to the head's channels."""
    ROWS: tl.constexpr = values.shape[0]
    HEADS: tl.constexpr = values.shape[1]
    by_head = values[:, :, None].broadcast_to(ROWS, HEADS, CHANNELS // HEADS)
    return permute_channels(by_head.reshape(ROWS, CHANNELS))


@triton.jit(do_not_specialize=[*POSITIONS, "height", "width", "batch_size"])
def local_decoder_kernel(
    output: tl.tensor,
    features: tl.tensor,
    table: tl.tensor,
    logit_weight: tl.tensor,
    gain_weight: tl.tensor,
    gain_bias: tl.tensor,
    key_weight: tl.tensor,
    value_weight: tl.tensor,
    expand_weight: tl.tensor,
    contract_weight: tl.tensor,
    first_row: tl.int64,
    row_step: tl.int64,
    first_column: tl.int64,
    column_step: tl.int64,
    row_count: int,
    column_count: int,
    height: int,
    width: int,
    batch_size: int,
    CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
    HIDDEN: tl.constexpr,
    FEED_FORWARD: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    PROGRAMS_PER_SM: tl.constexpr,
) -> None:
    dtype: tl.constexpr = features.dtype.element_ty
    HEAD_SIZE: tl.constexpr = CHANNELS // HEADS
    channels = get_permuted_channels(CHANNELS)
    # Every channel of a head receives the head's logit bias, so the sum over the head is divided
    # by HEAD_SIZE. The keys make up for that.
    to_keys = (load_weight(key_weight, channels * CHANNELS, CHANNELS) * HEAD_SIZE**0.5).to(dtype)
    to_logits = load_weight(logit_weight, channels // HEAD_SIZE * HIDDEN, HIDDEN)
    to_values = load_weight(value_weight, channels * CHANNELS, CHANNELS)
    to_gains = load_weight(gain_weight, channels * HIDDEN, HIDDEN)
    expand = load_weight(expand_weight, get_permuted_channels(FEED_FORWARD) * CHANNELS, CHANNELS)
    contract = load_weight(contract_weight, channels * FEED_FORWARD, FEED_FORWARD)
    gain_offsets = tl.load(gain_bias + channels).to(tl.float32)[None, :]
    gain_offsets = gain_offsets.broadcast_to(BLOCK_WIDTH, CHANNELS)

    strips_per_image = tl.cdiv(column_count, BLOCK_WIDTH)
    step_count = batch_size * strips_per_image * row_count
    steps_per_program = tl.cdiv(step_count, tl.num_programs(0))
    start = tl.program_id(0) * steps_per_program
    for step in range(start, tl.minimum(start + steps_per_program, step_count)):
        strip, row = step // row_count, step % row_count
        batch, left = (
            (strip // strips_per_image).to(tl.int64),
            strip % strips_per_image * BLOCK_WIDTH,
        )
        top, row_fraction = locate(row, first_row, row_step)
        _, column_fraction = locate(
            left + get_matrix_pixels(BLOCK_WIDTH), first_column, column_step
        )
        x = left + get_even_pixels(BLOCK_WIDTH, CHANNELS)
        even, _ = locate(x, first_column, column_step)
        odd, _ = locate(x + 1, first_column, column_step)
        image = features + batch * height * width * CHANNELS, height, width
        position = top, row_fraction, even, odd, column_fraction

        blend = tl.zeros((BLOCK_WIDTH, CHANNELS), dtype)
        for index in tl.static_range(4):
            neighbor, prior = _load_neighbor(image, position, index, CHANNELS, BLOCK_WIDTH)
            blend += neighbor * prior.to(dtype)
        query = blend.to(tl.float32)

        table_x = row_count + left + get_even_pixels(BLOCK_WIDTH, HIDDEN)
        last = row_count + column_count - 1
        table_even, table_odd = 2 * tl.minimum(table_x, last), 2 * tl.minimum(table_x + 1, last)
        row_max = tl.full((BLOCK_WIDTH, HEADS), -1e30, tl.float32)
        row_sum = tl.zeros((BLOCK_WIDTH, HEADS), tl.float32)
        attended = tl.zeros((BLOCK_WIDTH, CHANNELS), tl.float32)
        # An online softmax, since the unrolled loop spills registers.
        for index in range(4):
            neighbor, prior = _load_neighbor(image, position, index, CHANNELS, BLOCK_WIDTH)
            table_row = tl.zeros_like(table_x) + (2 * row + index // 2)
            hidden = _gather(table, table_row, table_row, HIDDEN, BLOCK_WIDTH)
            hidden += _gather(
                table + index % 2 * HIDDEN, table_even, table_odd, HIDDEN, BLOCK_WIDTH
            )
            hidden = tl.maximum(hidden, tl.zeros_like(hidden)).to(dtype)
            products = tl.dot(hidden, to_logits, query * tl.dot(neighbor, to_keys))
            by_head = restore_channels(products).reshape(BLOCK_WIDTH, HEADS, HEAD_SIZE)
            logits = tl.sum(by_head, 2) * (LOG2_E / HEAD_SIZE)
            new_max = tl.maximum(row_max, logits)
            decay = tl.exp2(row_max - new_max)
            weights = tl.exp2(logits - new_max) * tl.maximum(prior, MIN_WEIGHT)
            row_max, row_sum = new_max, row_sum * decay + weights
            gains = tl.dot(hidden, to_gains, gain_offsets) * _spread_heads(weights, CHANNELS)
            attended = (
                attended * _spread_heads(decay, CHANNELS) + tl.dot(neighbor, to_values) * gains
            )
        query += attended * _spread_heads(1 / row_sum, CHANNELS)

        expanded = tl.dot(query.to(dtype), expand).to(dtype)
        expanded = tl.maximum(expanded, tl.zeros_like(expanded), propagate_nan=tl.PropagateNan.ALL)
        results = split_matrix(tl.dot(expanded.to(dtype), contract, query).to(dtype))
        pointers = output + (batch * row_count + row) * column_count * CHANNELS
        pointers += x * CHANNELS + get_channel_offsets(BLOCK_WIDTH, CHANNELS)
        for parity in tl.static_range(2):
            tl.store(pointers + parity * CHANNELS, results[parity], x + parity < column_count)


def describe_launches(
    features: Tensor, axes: tuple[Axis, Axis], offset: OffsetWeights, weights: DecoderWeights
) -> tuple[Launch, Launch]:
    """Return the launch of the offset table, and the decoder's launch, which reads the table."""
    (batch_size, height, width, channels), (rows, columns) = features.shape, axes
    heads, hidden = offset.logit_weight.shape
    positions = *rows.to_fixed_point(), *columns.to_fixed_point(), rows.length, columns.length
    table = features.new_empty(2 * (rows.length + columns.length), hidden)

    def count_programs(settings: Settings) -> int:
        step_count = batch_size * triton.cdiv(columns.length, settings["BLOCK_WIDTH"]) * rows.length
        return min(step_count, get_sm_count(features.device) * settings["PROGRAMS_PER_SM"])

    return Launch(
        offset_table_kernel,
        triton.cdiv(len(table), TABLE_BLOCK),
        table,
        (*make_contiguous(*offset[:2]), *positions, float(rows.step), float(columns.step)),
        {"HIDDEN": hidden, "BLOCK": TABLE_BLOCK, "num_warps": 4},
    ), Launch(
        local_decoder_kernel,
        count_programs,
        features.new_empty(batch_size, rows.length, columns.length, channels),
        (
            *make_contiguous(features, table, *offset[2:], *weights),
            *positions,
            height,
            width,
            batch_size,
        ),
        {
            "CHANNELS": channels,
            "HEADS": heads,
            "HIDDEN": hidden,
            "FEED_FORWARD": len(weights.expand),
        },
        CONFIGS,
    )


@cache
def self_check(
    device: torch.device, dtype: torch.dtype, sizes: tuple[int, int, int, int], config: Config
) -> None:
    features = create_noise_source(dtype)(2, 2, 29, sizes[0], gain=2)
    offset, weights = reference.create_test_weights(dtype, *sizes)
    axes = Axis.from_lengths(2, 3), Axis.from_lengths(29, config.kwargs["BLOCK_WIDTH"] + 3)

    inputs = features, axes, offset, weights

    def run() -> Tensor:
        table, decoder = describe_launches(*move_inputs(inputs, device, dtype))
        table.run()
        return decoder.with_config(config).run()

    verify_kernel("local_decoder", device, dtype, run, lambda: reference.decode_local(*inputs))


def decode_local(
    features: Tensor, axes: tuple[Axis, Axis], offset: OffsetWeights, weights: DecoderWeights
) -> Tensor:
    """`reference.decode_local`, where every width is a power of two from 16 on."""
    table, decoder = describe_launches(features, axes, offset, weights)
    heads, hidden = offset.logit_weight.shape
    sizes = features.shape[-1], heads, hidden, len(weights.expand)
    for config in decoder.get_active_configs():
        self_check(features.device, features.dtype, sizes, config)
    table.run()
    return decoder.run()
