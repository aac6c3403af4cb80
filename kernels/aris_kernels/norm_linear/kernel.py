"""LayerNorm and a projection in one Triton kernel. A program keeps its rows on the chip."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from aris_kernels.affine import Affine
from aris_kernels.chunks import (
    count_chunks,
    get_columns,
    load_block,
    normalize_chunks,
    project_chunks,
    store_block,
)
from aris_kernels.launch import Config, Launch, make_contiguous
from aris_kernels.norm_linear import reference
from aris_kernels.selfcheck import create_noise_source, move_inputs, verify_kernel


def create_config(rows: int, columns: int, num_warps: int, num_stages: int) -> Config:
    settings = {"BLOCK_ROWS": rows, "BLOCK_COLUMNS": columns}
    return triton.Config(settings, num_warps=num_warps, num_stages=num_stages)


CONFIGS = {80: (create_config(64, 32, 4, 3),), 90: (create_config(128, 64, 8, 3),)}


@triton.jit(do_not_specialize=["row_count"])
def norm_linear_kernel(
    output: tl.tensor,
    normalized: tl.tensor,
    hidden_states: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    row_count: tl.int64,
    NORM_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    first_row, rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS, tl.arange(0, BLOCK_ROWS)
    count = tl.minimum(row_count - first_row, BLOCK_ROWS).to(tl.int32)
    chunks: tl.tuple = ()
    for index in tl.static_range(count_chunks(WIDTH)):
        chunk = load_block(
            hidden_states + first_row * WIDTH, rows, get_columns(index), count, WIDTH
        )
        chunks += (chunk.to(tl.float32),)
    inputs = normalize_chunks(chunks, norm_weight, norm_bias, NORM_WIDTH)
    for index in tl.static_range(len(inputs)):
        store_block(
            normalized + first_row * WIDTH, inputs[index], rows, get_columns(index), count, WIDTH
        )
    for first_column in range(0, OUTPUTS, BLOCK_COLUMNS):
        columns = first_column + tl.arange(0, BLOCK_COLUMNS)
        result = project_chunks(inputs, weight, bias, columns, WIDTH, OUTPUTS)
        store_block(output + first_row * OUTPUTS, result, rows, columns, count, OUTPUTS)


def describe_launch(hidden_states: Tensor, layer_norm: Affine, layer: Affine) -> Launch:
    """The first of the launch's arguments receives the norm."""
    shape, row_count = hidden_states.shape, hidden_states.shape[:-1].numel()
    return Launch(
        norm_linear_kernel,
        lambda settings: triton.cdiv(row_count, settings["BLOCK_ROWS"]),
        hidden_states.new_empty(*shape[:-1], len(layer.weight)),
        (
            hidden_states.new_empty(shape),
            *make_contiguous(hidden_states, *layer_norm, *layer),
            row_count,
        ),
        {"NORM_WIDTH": len(layer_norm.weight), "WIDTH": shape[-1], "OUTPUTS": len(layer.weight)},
        CONFIGS,
    )


@cache
def self_check(
    device: torch.device, dtype: torch.dtype, norm_width: int, shape: torch.Size, config: Config
) -> None:
    noise = create_noise_source(dtype)
    inputs = (
        noise(config.kwargs["BLOCK_ROWS"] + 3, shape[1]),
        Affine.create_random(noise, norm_width),
        Affine.create_random(noise, *shape),
    )

    def run() -> Tensor:
        launch = describe_launch(*move_inputs(inputs, device, dtype)).with_config(config)
        return torch.cat([launch.arguments[0], launch.run()], -1)

    verify_kernel(
        "norm_linear", device, dtype, run, lambda: torch.cat(reference.norm_linear(*inputs), -1)
    )


def norm_linear(hidden_states: Tensor, layer_norm: Affine, layer: Affine) -> tuple[Tensor, Tensor]:
    """`reference.norm_linear`."""
    launch = describe_launch(hidden_states, layer_norm, layer)
    device, dtype = hidden_states.device, hidden_states.dtype
    for config in launch.get_active_configs():
        self_check(device, dtype, len(layer_norm.weight), layer.weight.shape, config)
    return launch.arguments[0], launch.run()
