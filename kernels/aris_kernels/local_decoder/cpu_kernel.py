"""The local plugin on x86, in float32.

The offset MLP depends only on a query's fractional position. A task takes a strip of columns and
visits rows in the order of their fractions, so at a scale such as 2, 3 or 1.5 it evaluates the MLP
once for many rows.
"""

from collections.abc import Iterator
from itertools import accumulate, product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from aris_kernels.axis import Axis
from aris_kernels.cpu.language import Builder, Pointer, Value, Variable, sum_products
from aris_kernels.cpu.launch import CACHE_LINE, LANES, launch, round_up
from aris_kernels.cpu.matmul import BLOCK_ROWS, multiply_rows, pack_panels
from aris_kernels.local_attention.reference import MIN_WEIGHT, OffsetWeights, compute_axis_terms
from aris_kernels.local_decoder.reference import DecoderWeights

STRIP_WIDTH, TASK_ROWS = 4 * BLOCK_ROWS, 32
NEIGHBORS = tuple(product((0, 1), (0, 1)))


class Sizes(NamedTuple):
    channels: int
    heads: int
    hidden: int
    feed_forward: int

    @property
    def table_width(self) -> int:
        """A neighbor's value gains, then its logit biases."""
        return round_up(self.channels + self.heads, LANES)

    @property
    def head_size(self) -> int:
        return self.channels // self.heads

    @property
    def score_count(self) -> int:
        return round_up(STRIP_WIDTH * self.heads, LANES)

    def get_scratch_offsets(self) -> list[int]:
        """Return the start of each field of `Scratch`, and the total size."""
        row_sizes = 4 * self.hidden, 4 * self.table_width, self.channels, self.feed_forward
        sizes = *(STRIP_WIDTH * size for size in row_sizes), *[4 * self.score_count] * 2
        return [0, *accumulate(round_up(size, CACHE_LINE) for size in sizes)]


class PackedDecoder(NamedTuple):
    sizes: Sizes
    offset: OffsetWeights
    projection: Tensor  # to scaled keys, and values
    table_weight: Tensor
    table_bias: Tensor
    expand: Tensor
    contract: Tensor


class Scratch(NamedTuple):
    hidden: Pointer  # (columns, neighbors, hidden)
    table: Pointer  # (columns, neighbors, table_width)
    queries: Pointer  # (columns, channels)
    expanded: Pointer  # (columns, feed_forward)
    scores: Pointer  # (neighbors, columns * heads): logits, and then probabilities
    priors: Pointer  # like `scores`


class AxisTerms(NamedTuple):
    """From `compute_axis_terms`, as (positions, 2, ...)."""

    source_index: Pointer
    weight: Pointer
    hidden: Pointer


class Strip(NamedTuple):
    """One row of a task's queries."""

    builder: Builder
    sizes: Sizes
    scratch: Scratch
    rows: AxisTerms
    columns: AxisTerms
    row: Value
    left: Value
    column_count: Value
    first_source_row: Value
    width: Value

    def get_column(self, query: Value) -> Value:
        """The last column is repeated to fill the strip."""
        return (self.left + query).minimum(self.column_count - 1)

    def locate_neighbors(self, query: Value) -> tuple[list[Value], list[Value]]:
        """Return the neighbors' pixel indices and bilinear weights."""
        entries = [(self.row * 2 + y, self.get_column(query) * 2 + x) for y, x in NEIGHBORS]
        rows, columns = self.rows, self.columns
        return (
            [
                (self.first_source_row + rows.source_index[y]) * self.width
                + columns.source_index[x]
                for y, x in entries
            ],
            [rows.weight[y] * columns.weight[x] for y, x in entries],
        )

    def get_table_row(self, query: Value, neighbor: int) -> Pointer:
        return self.scratch.table + (query * 4 + neighbor) * self.sizes.table_width

    def get_score_index(self, query: Value, head: Value, neighbor: int) -> Value:
        return query * self.sizes.heads + head + neighbor * self.sizes.score_count

    def iterate_heads(self) -> Iterator[tuple[Value, Value, list[Value], list[Value]]]:
        """Yield each query and head, with the result of `locate_neighbors`."""
        for query in self.builder.iterate(0, STRIP_WIDTH):
            pixels, priors = self.locate_neighbors(query)
            for head in self.builder.iterate(0, self.sizes.heads):
                yield query, head, pixels, priors


def _evaluate_offset_mlp(strip: Strip, weight: Pointer, bias: Pointer) -> None:
    builder, scratch, width = strip.builder, strip.scratch, strip.sizes.hidden
    for entry in builder.iterate(0, 4 * STRIP_WIDTH):
        row_term = strip.rows.hidden + (strip.row * 2 + entry // 2 % 2) * width
        column_term = strip.columns.hidden + (strip.get_column(entry // 4) * 2 + entry % 2) * width
        total = row_term.load(width) + column_term.load(width)
        (scratch.hidden + entry * width).store(total.maximum(0))
    shape = width, strip.sizes.table_width
    for entry, column, value in multiply_rows(
        builder, scratch.hidden, (width, 1), 4 * STRIP_WIDTH, weight, shape
    ):
        (scratch.table + entry * shape[1] + column).store(value + (bias + column).load(value.lanes))


def _compute_logits(strip: Strip, features: Pointer, keys: Pointer) -> None:
    scratch, channels, head_size = strip.scratch, strip.sizes.channels, strip.sizes.head_size
    for query, head, pixels, priors in strip.iterate_heads():
        first = head * head_size
        neighbors = [(features + pixel * channels + first).load(head_size) for pixel in pixels]
        blend = sum_products(priors, neighbors)
        (scratch.queries + query * channels + first).store(blend)
        for neighbor, pixel in enumerate(pixels):
            key = (keys + pixel * (2 * channels) + first).load(head_size)
            bias = strip.get_table_row(query, neighbor)[channels + head]
            score = strip.get_score_index(query, head, neighbor)
            (scratch.scores + score).store((blend * key).sum_lanes() + bias)
            (scratch.priors + score).store(priors[neighbor])


def _compute_probabilities(strip: Strip) -> None:
    scratch, sizes = strip.scratch, strip.sizes
    for first, lanes in strip.builder.iterate_vectors(STRIP_WIDTH * sizes.heads, LANES):
        offsets = [first + neighbor * sizes.score_count for neighbor in range(4)]
        logits = [(scratch.scores + offset).load(lanes) for offset in offsets]
        row_max = logits[0].maximum(logits[1]).maximum(logits[2].maximum(logits[3]))
        weights = [
            (logit - row_max).exp() * (scratch.priors + offset).load(lanes).maximum(MIN_WEIGHT)
            for logit, offset in zip(logits, offsets, strict=True)
        ]
        row_sum = sum_products([1] * 4, weights)
        for weight, offset in zip(weights, offsets, strict=True):
            (scratch.scores + offset).store(weight / row_sum)


def _add_values(strip: Strip, values: Pointer) -> None:
    scratch, channels, head_size = strip.scratch, strip.sizes.channels, strip.sizes.head_size
    for query, head, pixels, _ in strip.iterate_heads():
        first = head * head_size
        result = scratch.queries + query * channels + first
        total = result.load(head_size)
        for neighbor, pixel in enumerate(pixels):
            value = (values + pixel * (2 * channels) + first).load(head_size)
            gain = (strip.get_table_row(query, neighbor) + first).load(head_size)
            total += value * gain * scratch.scores[strip.get_score_index(query, head, neighbor)]
        result.store(total)


def _apply_feed_forward(strip: Strip, expand: Pointer, contract: Pointer, output: Pointer) -> None:
    builder, scratch = strip.builder, strip.scratch
    channels, width = strip.sizes.channels, strip.sizes.feed_forward
    for query, column, value in multiply_rows(
        builder, scratch.queries, (channels, 1), STRIP_WIDTH, expand, (channels, width)
    ):
        (scratch.expanded + query * width + column).store(value.maximum(0))
    for query, column, value in multiply_rows(
        builder, scratch.expanded, (width, 1), STRIP_WIDTH, contract, (width, channels)
    ):
        residual = (scratch.queries + query * channels + column).load(value.lanes)
        (output + strip.get_column(query) * channels + column).store(value + residual)


def _decoder_kernel(
    builder: Builder,
    task: Value,
    memory: Pointer,
    output: Pointer,
    features: Pointer,
    keys_and_values: Pointer,
    table_weight: Pointer,
    table_bias: Pointer,
    expand: Pointer,
    contract: Pointer,
    row_order: Pointer,
    row_count: Value,
    column_count: Value,
    height: Value,
    width: Value,
    *terms: Pointer,
    sizes: Sizes,
) -> None:
    scratch = Scratch(*(memory + offset for offset in sizes.get_scratch_offsets()[:-1]))
    rows, columns = AxisTerms(*terms[:3]), AxisTerms(*terms[3:])
    strip_count = (column_count + STRIP_WIDTH - 1) // STRIP_WIDTH
    band_count = (row_count + TASK_ROWS - 1) // TASK_ROWS
    band, left = task // strip_count, task % strip_count * STRIP_WIDTH
    image, start = band // band_count, band % band_count * TASK_ROWS
    table_fraction = Variable(builder.to_value(-1.0))
    for index in builder.iterate(start, (start + TASK_ROWS).minimum(row_count)):
        row = row_order[index]
        strip = Strip(
            builder, sizes, scratch, rows, columns, row, left, column_count, image * height, width
        )
        with builder.run_if(rows.weight[row * 2 + 1] > table_fraction.get()):
            _evaluate_offset_mlp(strip, table_weight, table_bias)
            table_fraction.set(rows.weight[row * 2 + 1])
        _compute_logits(strip, features, keys_and_values)
        _compute_probabilities(strip)
        _add_values(strip, keys_and_values + sizes.channels)
        output_row = output + (image * row_count + row) * column_count * sizes.channels
        _apply_feed_forward(strip, expand, contract, output_row)


def pack_decoder(offset: OffsetWeights, weights: DecoderWeights) -> PackedDecoder:
    """Every width must be a multiple of 16."""
    heads, hidden = offset.logit_weight.shape
    sizes = Sizes(len(weights.key), heads, hidden, len(weights.expand))
    return PackedDecoder(
        sizes,
        offset,
        torch.cat([weights.key * sizes.head_size**-0.5, weights.value]),
        pack_panels(torch.cat([offset.gain_weight, offset.logit_weight]).T),
        F.pad(offset.gain_bias, (0, sizes.table_width - sizes.channels)),
        pack_panels(weights.expand.T),
        pack_panels(weights.contract.T),
    )


def decode_local(features: Tensor, axes: tuple[Axis, Axis], decoder: PackedDecoder) -> Tensor:
    """`reference.decode_local`, for weights from `pack_decoder`."""
    sizes, offset, projection, *matrices = decoder
    rows, columns = (axis.to_positions(features.device) for axis in axes)
    terms = compute_axis_terms(features, rows, columns, offset)
    # Keys and values are computed only for the pixels that these queries reach.
    for dimension, (index, *_) in enumerate(terms, 1):
        first, last = map(int, index.aminmax())
        features = features.narrow(dimension, first, last + 1 - first)
        index -= first
    features, (batch_size, height, width, channels) = features.contiguous(), features.shape
    result = features.new_empty(batch_size, axes[0].length, axes[1].length, channels)
    launch(
        _decoder_kernel,
        batch_size * -(-axes[0].length // TASK_ROWS) * -(-axes[1].length // STRIP_WIDTH),
        sizes.get_scratch_offsets()[-1],
        *(result, features, F.linear(features, projection), *matrices),
        rows.fraction.argsort(stable=True),
        *(axes[0].length, axes[1].length, height, width),
        *(term.transpose(0, 1).contiguous() for axis_terms in terms for term in axis_terms),
        sizes=sizes,
    )
    return result
