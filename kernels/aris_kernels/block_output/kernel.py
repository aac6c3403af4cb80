"""The output projection, gated branch, LayerNorm, MLP and both residual sums in one kernel."""

from functools import cache
from itertools import chain

import torch
import triton
import triton.language as tl
from torch import Tensor

from aris_kernels.affine import Affine
from aris_kernels.block_output import reference
from aris_kernels.block_output.reference import BlockWeights
from aris_kernels.chunks import (
    count_chunks,
    get_columns,
    load_block,
    load_row,
    normalize_chunks,
    project_chunks,
    store_block,
)
from aris_kernels.launch import Config, Launch, make_contiguous
from aris_kernels.linear.kernel import apply_activation
from aris_kernels.norm_linear.kernel import create_config
from aris_kernels.selfcheck import create_noise_source, move_inputs, verify_kernel

CONFIGS = {80: (create_config(64, 32, 4, 2),), 90: (create_config(128, 64, 8, 3),)}


@triton.jit
def _accumulate(
    totals: tl.tuple,
    values: tl.tensor,
    weight: tl.tensor,
    inputs: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Add to each chunk of a linear layer's output the terms of the columns `inputs`."""
    results: tl.tuple = ()
    for index in tl.static_range(len(totals)):
        factors = load_block(weight, get_columns(index), inputs, OUTPUTS, INPUTS)
        results += (tl.dot(values, factors.T, totals[index]),)
    return results


@triton.jit(do_not_specialize=["rows_per_image"])
def block_output_kernel(
    output: tl.tensor,
    hidden_states: tl.tensor,
    attended: tl.tensor,
    branch: tl.tensor,
    gate: tl.tensor,
    projection_weight: tl.tensor,
    projection_bias: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    expand_weight: tl.tensor,
    expand_bias: tl.tensor,
    contract_weight: tl.tensor,
    contract_bias: tl.tensor,
    rows_per_image: int,
    NORM_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    ATTENDED: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    blocks_per_image = tl.cdiv(rows_per_image, BLOCK_ROWS)
    image = (tl.program_id(0) // blocks_per_image).to(tl.int64)
    start = tl.program_id(0) % blocks_per_image * BLOCK_ROWS
    first_row, count = image * rows_per_image + start, rows_per_image - start
    rows = tl.arange(0, BLOCK_ROWS)

    totals: tl.tuple = ()
    for index in tl.static_range(count_chunks(WIDTH)):
        columns = get_columns(index)
        total = load_block(hidden_states + first_row * WIDTH, rows, columns, count, WIDTH)
        total = total.to(tl.float32) + load_row(projection_bias, columns, WIDTH)
        if branch is not None:
            added = load_block(branch + first_row * WIDTH, rows, columns, count, WIDTH)
            total += added.to(tl.float32) * load_row(gate + image * WIDTH, columns, WIDTH)
        totals += (total,)
    for first_input in range(0, ATTENDED, BLOCK_COLUMNS):
        inputs = first_input + tl.arange(0, BLOCK_COLUMNS)
        values = load_block(attended + first_row * ATTENDED, rows, inputs, count, ATTENDED)
        totals = _accumulate(totals, values, projection_weight, inputs, ATTENDED, WIDTH)

    normalized = normalize_chunks(totals, norm_weight, norm_bias, NORM_WIDTH)
    for first_unit in range(0, HIDDEN, BLOCK_COLUMNS):
        units = first_unit + tl.arange(0, BLOCK_COLUMNS)
        hidden = project_chunks(normalized, expand_weight, expand_bias, units, WIDTH, HIDDEN)
        hidden = apply_activation(hidden, "gelu").to(output.dtype.element_ty)
        totals = _accumulate(totals, hidden, contract_weight, units, HIDDEN, WIDTH)

    for index in tl.static_range(len(totals)):
        columns = get_columns(index)
        result = totals[index] + load_row(contract_bias, columns, WIDTH)
        store_block(output + first_row * WIDTH, result, rows, columns, count, WIDTH)


def _get_widths(weights: BlockWeights) -> tuple[int, int, int, int]:
    """Return the widths of the norm, the hidden states, the attention and the MLP."""
    width, attended = weights.projection.weight.shape
    return len(weights.norm.weight), width, attended, len(weights.expand.weight)


def describe_launch(
    hidden_states: Tensor,
    attended: Tensor,
    branch: Tensor | None,
    gate: Tensor | None,
    weights: BlockWeights,
) -> Launch:
    batch_size, rows_per_image = len(hidden_states), hidden_states.shape[1:-1].numel()
    names = "NORM_WIDTH", "WIDTH", "ATTENDED", "HIDDEN"
    return Launch(
        block_output_kernel,
        lambda settings: batch_size * triton.cdiv(rows_per_image, settings["BLOCK_ROWS"]),
        hidden_states.new_empty(hidden_states.shape),
        (*make_contiguous(hidden_states, attended, branch, gate, *chain(*weights)), rows_per_image),
        dict(zip(names, _get_widths(weights), strict=True)),
        CONFIGS,
    )


def create_test_inputs(
    dtype: torch.dtype, shape: tuple[int, int, int], widths: tuple[int, ...], has_branch: bool
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, BlockWeights]:
    """Return random float32 inputs on the CPU that `dtype` holds exactly."""
    noise, (norm_width, width, attended, hidden) = create_noise_source(dtype), widths
    shapes = (width, attended), (norm_width,), (hidden, width), (width, hidden)
    weights = BlockWeights(*(Affine.create_random(noise, *weight_shape) for weight_shape in shapes))
    branch, gate = (
        (noise(*shape, width), noise(shape[0], 1, 1, width)) if has_branch else (None, None)
    )
    return noise(*shape, width), noise(*shape, attended), branch, gate, weights


@cache
def self_check(
    device: torch.device,
    dtype: torch.dtype,
    widths: tuple[int, ...],
    has_branch: bool,
    config: Config,
) -> None:
    inputs = create_test_inputs(dtype, (2, 1, config.kwargs["BLOCK_ROWS"] + 3), widths, has_branch)
    verify_kernel(
        "block_output",
        device,
        dtype,
        lambda: describe_launch(*move_inputs(inputs, device, dtype)).with_config(config).run(),
        lambda: reference.compute_block_output(*inputs),
    )


def compute_block_output(
    hidden_states: Tensor,
    attended: Tensor,
    branch: Tensor | None,
    gate: Tensor | None,
    weights: BlockWeights,
) -> Tensor:
    """`reference.compute_block_output`."""
    launch = describe_launch(hidden_states, attended, branch, gate, weights)
    for config in launch.get_active_configs():
        self_check(
            attended.device, attended.dtype, _get_widths(weights), branch is not None, config
        )
    return launch.run()
