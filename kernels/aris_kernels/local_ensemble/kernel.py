"""The local ensemble in one Triton kernel. No hidden activation leaves the chip."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from aris_kernels.affine import Affine
from aris_kernels.chunks import CHUNK, count_chunks, get_columns, load_row, project_chunks
from aris_kernels.launch import (
    MIN_DOT_SIZE,
    Config,
    Launch,
    check_dtype_and_device,
    check_shape,
    make_contiguous,
)
from aris_kernels.linear import fused as library
from aris_kernels.local_ensemble import reference
from aris_kernels.local_ensemble.reference import EnsembleWeights
from aris_kernels.positions import Positions
from aris_kernels.selfcheck import create_noise_source, move_inputs, verify_kernel

# A row's input and output activations must fit in registers.
MAX_WIDTH = 256
PADDED_OUTPUTS = tl.constexpr(MIN_DOT_SIZE)


def create_config(queries: int, num_warps: int, num_stages: int) -> Config:
    return triton.Config({"BLOCK_QUERIES": queries}, num_warps=num_warps, num_stages=num_stages)


CONFIGS = {
    80: (create_config(32, 8, 2), create_config(16, 4, 2)),
    90: (create_config(32, 8, 3), create_config(16, 4, 3)),
}


@triton.jit
def _find_neighbor(
    floor_indices: tl.tensor,
    fractions: tl.tensor,
    queries: tl.tensor,
    side: tl.tensor,
    length: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`reference.find_neighbors`, for each query's `side`."""
    floor_index, fraction = tl.load(floor_indices + queries), tl.load(fractions + queries)
    index = tl.minimum(tl.maximum(floor_index + side, 0), length - 1)
    offset = 2 * ((floor_index - index).to(tl.float32) + fraction)
    return index, offset, tl.where(side == 1, fraction, 1 - fraction)


@triton.jit(do_not_specialize=["query_count", "height", "width", "row_count", "column_count"])
def local_ensemble_kernel(
    output: tl.tensor,
    projected: tl.tensor,
    row_indices: tl.tensor,
    row_fractions: tl.tensor,
    column_indices: tl.tensor,
    column_fractions: tl.tensor,
    position_weight: tl.tensor,
    hidden_weights: tl.tensor,
    hidden_biases: tl.tensor,
    output_weight: tl.tensor,
    output_bias: tl.tensor,
    cell_height: tl.float32,
    cell_width: tl.float32,
    query_count: tl.int64,
    height: tl.int32,
    width: tl.int32,
    row_count: tl.int32,
    column_count: tl.int32,
    WIDTH: tl.constexpr,
    LAYERS: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
) -> None:
    dtype: tl.constexpr = projected.dtype.element_ty
    # Each query has four consecutive rows, one per neighbor.
    first_query = tl.program_id(0).to(tl.int64) * BLOCK_QUERIES
    lanes = tl.arange(0, 4 * BLOCK_QUERIES)
    queries = tl.minimum(first_query + lanes // 4, query_count - 1)
    line = queries // column_count
    y, row_offset, row_weight = _find_neighbor(
        row_indices, row_fractions, line % row_count, lanes // 2 % 2, height
    )
    x, column_offset, column_weight = _find_neighbor(
        column_indices, column_fractions, queries % column_count, lanes % 2, width
    )
    pixels = projected + ((line // row_count * height + y) * width + x) * WIDTH

    hidden: tl.tuple = ()
    for index in tl.static_range(count_chunks(WIDTH)):
        channels = get_columns(index)
        chunk = tl.load(pixels[:, None] + channels[None, :], channels[None, :] < WIDTH, 0.0)
        cell_term = 2 * cell_height * load_row(position_weight + 2 * WIDTH, channels, WIDTH)
        cell_term += 2 * cell_width * load_row(position_weight + 3 * WIDTH, channels, WIDTH)
        total = chunk.to(tl.float32) + cell_term
        total += row_offset[:, None] * load_row(position_weight, channels, WIDTH)
        total += column_offset[:, None] * load_row(position_weight + WIDTH, channels, WIDTH)
        hidden += (tl.maximum(total, 0.0, tl.PropagateNan.ALL).to(dtype),)

    for layer in tl.static_range(LAYERS):
        weight, bias = hidden_weights + layer * WIDTH * WIDTH, hidden_biases + layer * WIDTH
        # A run-time loop, so that the weights' loads are pipelined. It cannot index a tuple, so
        # each step shifts its chunk in at the end.
        results = hidden
        for first_channel in range(0, WIDTH, CHUNK):
            outputs = first_channel + tl.arange(0, CHUNK)
            result = project_chunks(hidden, weight, bias, outputs, WIDTH, WIDTH)
            shifted: tl.tuple = ()
            for index in tl.static_range(1, count_chunks(WIDTH)):
                shifted += (results[index],)
            shifted += (tl.maximum(result, 0.0, tl.PropagateNan.ALL).to(dtype),)
            results = shifted
        hidden = results

    colors = tl.arange(0, PADDED_OUTPUTS)
    predictions = project_chunks(hidden, output_weight, output_bias, colors, WIDTH, 3)
    predictions *= (row_weight * column_weight)[:, None]
    blended = tl.sum(tl.reshape(predictions, (BLOCK_QUERIES, 4, PADDED_OUTPUTS)), 1)
    targets = first_query + tl.arange(0, BLOCK_QUERIES)
    mask = (targets[:, None] < query_count) & (colors[None, :] < 3)
    tl.store(output + targets[:, None] * 3 + colors[None, :], blended, mask)


def describe_launch(
    projected: Tensor, rows: Positions, columns: Positions, weights: EnsembleWeights
) -> Launch:
    batch, height, width, channels = projected.shape
    hidden_weights, hidden_biases = map(torch.stack, zip(*weights.hidden, strict=True))
    layer_count, counts = len(hidden_weights), (len(rows.fraction), len(columns.fraction))
    check_dtype_and_device(
        projected=projected,
        position=weights.position,
        hidden=hidden_weights,
        output=weights.output.weight,
    )
    for name, tensor, shape in (
        ("position", weights.position, (4, channels)),
        ("hidden", hidden_weights, (layer_count, channels, channels)),
        ("output", weights.output.weight, (3, channels)),
    ):
        check_shape(name, tensor, shape, "projected")
    query_count = batch * counts[0] * counts[1]
    tensors = projected, *rows[:2], *columns[:2], weights.position, hidden_weights, hidden_biases
    return Launch(
        local_ensemble_kernel,
        lambda settings: triton.cdiv(query_count, settings["BLOCK_QUERIES"]),
        projected.new_empty(batch, *counts, 3, dtype=torch.float32),
        (
            *make_contiguous(*tensors, *weights.output),
            *(float(rows.cell), float(columns.cell), query_count, height, width, *counts),
        ),
        {"WIDTH": channels, "LAYERS": layer_count},
        CONFIGS,
    )


def create_test_inputs(
    dtype: torch.dtype, shape: tuple[int, ...], counts: tuple[int, int], layer_count: int
) -> tuple[Tensor, Positions, Positions, EnsembleWeights]:
    """Return float32 arguments on the CPU, whose values are exact in `dtype`."""
    noise, width = create_noise_source(dtype), shape[-1]
    hidden = tuple(Affine.create_random(noise, width, width) for _ in range(layer_count))
    weights = EnsembleWeights(noise(4, width), hidden, Affine.create_random(noise, 3, width))
    rows, columns = map(Positions.from_lengths, shape[1:3], counts)
    return noise(*shape), rows, columns, weights


def move_test_inputs(inputs: tuple, device: torch.device, dtype: torch.dtype) -> list:
    *moved, weights = move_inputs(inputs, device, dtype)
    return [*moved, weights._replace(hidden=tuple(move_inputs(weights.hidden, device, dtype)))]


@cache
def self_check(
    device: torch.device, dtype: torch.dtype, width: int, layer_count: int, config: Config
) -> None:
    inputs = create_test_inputs(dtype, (2, 2, 3, width), (3, 7), layer_count)
    verify_kernel(
        "local_ensemble",
        device,
        dtype,
        lambda: describe_launch(*move_test_inputs(inputs, device, dtype)).with_config(config).run(),
        lambda: reference.local_ensemble(*inputs),
    )


def local_ensemble(
    projected: Tensor, rows: Positions, columns: Positions, weights: EnsembleWeights
) -> Tensor:
    """`reference.local_ensemble`. The library runs what the kernel cannot hold or differentiate."""
    device, dtype, width = projected.device, projected.dtype, projected.shape[-1]
    is_too_wide = width > MAX_WIDTH or (projected.is_cuda and dtype == torch.float32)
    if is_too_wide or not weights.hidden or projected.requires_grad:
        return reference.local_ensemble(projected, rows, columns, weights, library.linear)
    launch = describe_launch(projected, rows, columns, weights)
    for config in launch.get_active_configs():
        self_check(device, dtype, width, len(weights.hidden), config)
    return launch.run()
