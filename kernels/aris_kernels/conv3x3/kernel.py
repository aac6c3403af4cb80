"""A 3x3 convolution of at most 64 channels that keeps its weights in shared memory.

A program moves down a strip of columns. It loads each input row once, and that row feeds the
accumulators of three output rows.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from aris_kernels.fragments import (
    create_strip_config,
    get_channel_offsets,
    get_even_pixels,
    get_permuted_channels,
    join_fragments,
    load_weight,
    split_matrix,
)
from aris_kernels.launch import Config, Launch, Settings, get_sm_count, make_contiguous
from aris_kernels.linear import reference
from aris_kernels.selfcheck import create_noise_source, move_inputs, verify_kernel

WIDE_CONFIGS = {
    80: (create_strip_config(64, 2), create_strip_config(128, 1)),
    90: (create_strip_config(64, 2), create_strip_config(128, 1)),
}
NARROW_CONFIGS = dict.fromkeys((80, 90), (create_strip_config(64, 4), create_strip_config(128, 2)))


@triton.jit
def _address_fragment(
    pointer: tl.tensor,
    strip: tl.tuple,
    y: tl.tensor,
    enabled: tl.tensor,
    SHIFT: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the pointers and the mask of the pixels `SHIFT` right of row `y`'s even ones."""
    first_row, left, width = strip
    x = get_even_pixels(BLOCK_WIDTH, CHANNELS) + SHIFT
    offsets = x * CHANNELS + get_channel_offsets(BLOCK_WIDTH, CHANNELS)
    pointer += ((first_row + y).to(tl.int64) * width + left) * CHANNELS
    return pointer + offsets, (x >= -left) & (x < tl.where(enabled, width, 0) - left)


@triton.jit
def _load_fragments(
    pointer: tl.tensor,
    strip: tl.tuple,
    y: tl.tensor,
    enabled: tl.tensor,
    HALO: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    fragments: tl.tuple = ()
    for shift in tl.static_range(-HALO, 2 + HALO):
        pointers, mask = _address_fragment(pointer, strip, y, enabled, shift, CHANNELS, BLOCK_WIDTH)
        fragments += (tl.load(pointers, mask, 0.0),)
    return fragments


@triton.jit(do_not_specialize=["height", "width", "batch_size"])
def conv3x3_kernel(
    output: tl.tensor,
    source: tl.tensor,
    weight: tl.tensor,
    residual: tl.tensor,
    height: int,
    width: int,
    batch_size: int,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    RELU: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    PROGRAMS_PER_SM: tl.constexpr,
) -> None:
    taps: tl.tuple = ()
    for tap in tl.static_range(9):
        taps += (load_weight(weight, (get_permuted_channels(OUTPUTS) * 9 + tap) * INPUTS, INPUTS),)

    # The rows of all strips of all images form one sequence, which the programs divide equally.
    strips_per_image = tl.cdiv(width, BLOCK_WIDTH)
    row_count = batch_size * strips_per_image * height
    rows_per_program = tl.cdiv(row_count, tl.num_programs(0))
    start = tl.program_id(0) * rows_per_program
    stop = tl.minimum(start + rows_per_program, row_count)
    while start < stop:
        index, top = start // height, start % height
        bottom = tl.minimum(top + stop - start, height)
        strip = index // strips_per_image * height, index % strips_per_image * BLOCK_WIDTH, width
        start += bottom - top

        above = tl.zeros((BLOCK_WIDTH, OUTPUTS), tl.float32)
        level = tl.zeros((BLOCK_WIDTH, OUTPUTS), tl.float32)
        prefetched = _load_fragments(source, strip, top - 1, top > 0, 1, INPUTS, BLOCK_WIDTH)
        for y in range(top - 1, bottom + 1):
            fragments = prefetched
            if residual is not None:
                skip = _load_fragments(residual, strip, y - 1, y > top, 0, OUTPUTS, BLOCK_WIDTH)
            has_next = y < tl.minimum(bottom, height - 1)
            prefetched = _load_fragments(source, strip, y + 1, has_next, 1, INPUTS, BLOCK_WIDTH)
            tl.debug_barrier()  # or ptxas moves the loads below the dots
            below = tl.zeros((BLOCK_WIDTH, OUTPUTS), tl.float32)
            for column in tl.static_range(3):
                pixels = join_fragments(fragments[column], fragments[column + 1], INPUTS)
                below = tl.dot(pixels, taps[column], below)
                level = tl.dot(pixels, taps[3 + column], level)
                above = tl.dot(pixels, taps[6 + column], above)

            results = split_matrix(above.to(output.dtype.element_ty))
            for parity in tl.static_range(2):
                result = results[parity]
                if RELU:
                    zeros = tl.zeros_like(result)
                    result = tl.maximum(result, zeros, propagate_nan=tl.PropagateNan.ALL)
                if residual is not None:
                    result += skip[parity]
                pointers, mask = _address_fragment(
                    output, strip, y - 1, y > top, parity, OUTPUTS, BLOCK_WIDTH
                )
                tl.store(pointers, result, mask)
            # The additions replace register moves. If an accumulator moves while its dot is in
            # flight, ptxas serializes every wgmma of the kernel.
            above, level = level + 0.0, below + 0.0


def describe_launch(
    source: Tensor, weight: Tensor, activation: str, residual: Tensor | None
) -> Launch:
    (batch_size, height, width, _), (outputs, inputs) = source.shape, weight.shape[:2]

    def count_programs(settings: Settings) -> int:
        row_count = batch_size * triton.cdiv(width, settings["BLOCK_WIDTH"]) * height
        return min(row_count, get_sm_count(source.device) * settings["PROGRAMS_PER_SM"])

    return Launch(
        conv3x3_kernel,
        count_programs,
        source.new_empty(batch_size, height, width, outputs),
        (*make_contiguous(source, weight.movedim(1, -1), residual), height, width, batch_size),
        {"INPUTS": inputs, "OUTPUTS": outputs, "RELU": activation == "relu"},
        WIDE_CONFIGS if inputs * max(outputs, 32) > 1024 else NARROW_CONFIGS,
    )


@cache
def self_check(
    device: torch.device,
    dtype: torch.dtype,
    shape: torch.Size,
    activation: str,
    has_residual: bool,
    config: Config,
) -> None:
    noise, size = create_noise_source(dtype), (2, 2, config.kwargs["BLOCK_WIDTH"] + 3)
    source, weight = noise(*size, shape[1]), noise(*shape, gain=shape[1:].numel() ** -0.5)
    residual = noise(*size, shape[0]) if has_residual else None
    inputs = source, weight, activation, residual
    verify_kernel(
        "conv3x3",
        device,
        dtype,
        lambda: describe_launch(*move_inputs(inputs, device, dtype)).with_config(config).run(),
        lambda: reference.convolve(source, weight, None, activation, residual),
    )


def convolve(
    source: Tensor, weight: Tensor, bias: Tensor | None, activation: str, residual: Tensor | None
) -> Tensor:
    """`linear.reference.convolve` without a bias, for 16, 32 or 64 channels and ReLU or none."""
    if bias is not None:
        raise ValueError(f"bias must be None, got a tensor of shape {tuple(bias.shape)}")
    launch = describe_launch(source, weight, activation, residual)
    for config in launch.get_active_configs():
        has_residual = residual is not None
        self_check(source.device, source.dtype, weight.shape, activation, has_residual, config)
    return launch.run()
