"""Window attention in one Triton kernel. Shifts, windows and masks are only index arithmetic.

A program serves one head and one block of queries in many windows, so it can load their position
bias once and keep it in registers.
"""

import math
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from aris_kernels.attention.kernel import update_softmax
from aris_kernels.gradients import register_reference_backward
from aris_kernels.launch import (
    Config,
    Launch,
    Settings,
    check_dtype_and_device,
    get_block_size,
    get_dot_precision,
    get_sm_count,
    make_contiguous,
)
from aris_kernels.selfcheck import create_noise_source, move_inputs, verify_kernel
from aris_kernels.window_attention import reference
from aris_kernels.window_attention.reference import Windows

LOG2_E = tl.constexpr(math.log2(math.e))
MASKED_LOGIT = tl.constexpr(reference.MASKED_LOGIT)


def create_config(
    queries: int, keys: int, num_warps: int, num_stages: int, programs: int, keeps_bias: bool
) -> Config:
    settings = {"QUERY_BLOCK": queries, "KEY_BLOCK": keys}
    settings |= {"PROGRAMS_PER_SM": programs, "KEEPS_BIAS": keeps_bias}
    return triton.Config(settings, num_warps=num_warps, num_stages=num_stages)


@cache
def get_configs(
    dtype: torch.dtype, window_size: int, key_window_size: int
) -> dict[int, tuple[Config, ...]]:
    queries, keys = (
        min(get_block_size(window_size**2), 64),
        min(get_block_size(key_window_size**2), 64),
    )
    if dtype == torch.float32:
        return dict.fromkeys((80, 90), (create_config(queries, keys, 4, 1, 8, False),))
    # A larger window's bias would spill registers.
    resident = (create_config(queries, keys, 4, 2, 2, True),) * (key_window_size <= 16)
    return {
        architecture: (*resident, create_config(queries, keys, 4, stage_count, 12, False))
        for architecture, stage_count in ((80, 2), (90, 3))
    }


@triton.jit
def _shift_pixel(
    y: tl.tensor, x: tl.tensor, height: int, width: int, SHIFT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the pixel index after the cyclic shift, and a mask of the coordinates that wrapped."""
    if SHIFT > 0:
        y_wraps, x_wraps = y + SHIFT >= height, x + SHIFT >= width
        y, x = y + SHIFT - tl.where(y_wraps, height, 0), x + SHIFT - tl.where(x_wraps, width, 0)
        regions = 2 * y_wraps.to(tl.int32) + x_wraps.to(tl.int32)
    else:
        regions = tl.zeros_like(y)
    return (y * width + x).to(tl.int64), regions


@triton.jit
def _load_bias(
    bias: tl.tensor,
    head: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    HEADS: tl.constexpr,
    WINDOW_SIZE: tl.constexpr,
    KEY_WINDOW_SIZE: tl.constexpr,
    IS_TABLE: tl.constexpr,
) -> tl.tensor:
    if IS_TABLE:  # at `Windows.relative_position_index`
        span: tl.constexpr = WINDOW_SIZE + KEY_WINDOW_SIZE - 1
        distance = (
            keys // KEY_WINDOW_SIZE * span
            + keys % KEY_WINDOW_SIZE
            - (queries // WINDOW_SIZE * span + queries % WINDOW_SIZE)
        )
        if KEY_WINDOW_SIZE == WINDOW_SIZE:
            index = (WINDOW_SIZE - 1) * (span + 1) - distance
        else:
            index = distance + (WINDOW_SIZE - KEY_WINDOW_SIZE + 1) * (span + 1)
            index = tl.where(index < 0, index + span * span, index)
        offsets = index * HEADS + head
    else:
        offsets = (head * WINDOW_SIZE * WINDOW_SIZE + queries) * (
            KEY_WINDOW_SIZE * KEY_WINDOW_SIZE
        ) + keys
    return tl.load(
        bias + offsets,
        (queries < WINDOW_SIZE * WINDOW_SIZE) & (keys < KEY_WINDOW_SIZE * KEY_WINDOW_SIZE),
        0.0,
    )


@triton.constexpr_function
def _has_padding(key_count: int, block: int) -> bool:
    return key_count % block != 0


@triton.jit
def _attend_to_keys(
    state: tl.tuple,
    window: tl.tuple,
    keys: tl.tensor,
    bias: tl.tensor,
    CHANNELS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    WINDOW_SIZE: tl.constexpr,
    KEY_WINDOW_SIZE: tl.constexpr,
    SHIFT: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add a block of keys to the online softmax's `state`."""
    row_max, row_sum, accumulator = state
    query, regions, source, lane_mask, top, left, height, width = window
    margin: tl.constexpr = (KEY_WINDOW_SIZE - WINDOW_SIZE) // 2
    y, x = top - margin + keys // KEY_WINDOW_SIZE, left - margin + keys % KEY_WINDOW_SIZE
    pixels, key_regions = _shift_pixel(y, x, height, width, SHIFT)
    key_mask = keys < KEY_WINDOW_SIZE * KEY_WINDOW_SIZE
    if margin > 0:
        key_mask &= (y >= 0) & (y < height) & (x >= 0) & (x < width)
    rows, mask = source + pixels[:, None] * (3 * CHANNELS), key_mask[:, None] & lane_mask
    key, value = tl.load(rows + CHANNELS, mask, 0.0), tl.load(rows + 2 * CHANNELS, mask, 0.0)

    logits = tl.dot(query, tl.trans(key), input_precision=PRECISION) * HEAD_SIZE**-0.5 + bias
    if SHIFT > 0:  # noqa: SIM102 (the first test is resolved at compile time)
        if (top + WINDOW_SIZE == height) | (left + WINDOW_SIZE == width):
            logits += tl.where(regions == key_regions[None, :], 0.0, MASKED_LOGIT)
    logits *= LOG2_E
    if _has_padding(KEY_WINDOW_SIZE * KEY_WINDOW_SIZE, keys.shape[0]):
        logits = tl.where(keys[None, :] < KEY_WINDOW_SIZE * KEY_WINDOW_SIZE, logits, float("-inf"))
    probabilities, decay, row_max, row_sum = update_softmax(logits, row_max, row_sum)
    accumulator = tl.dot(
        probabilities.to(value.dtype),
        value,
        accumulator * decay[:, None],
        input_precision=PRECISION,
    )
    return row_max, row_sum, accumulator


@triton.jit(do_not_specialize=["height", "width", "window_count"])
def window_attention_kernel(
    output: tl.tensor,
    packed: tl.tensor,
    bias: tl.tensor,
    height: int,
    width: int,
    window_count: int,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    WINDOW_SIZE: tl.constexpr,
    KEY_WINDOW_SIZE: tl.constexpr,
    SHIFT: tl.constexpr,
    IS_TABLE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    PROGRAMS_PER_SM: tl.constexpr,
    KEEPS_BIAS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    channels: tl.constexpr = HEADS * HEAD_SIZE
    query_count: tl.constexpr = WINDOW_SIZE * WINDOW_SIZE
    key_count: tl.constexpr = KEY_WINDOW_SIZE * KEY_WINDOW_SIZE
    query_blocks: tl.constexpr = (query_count + QUERY_BLOCK - 1) // QUERY_BLOCK
    key_blocks: tl.constexpr = (key_count + KEY_BLOCK - 1) // KEY_BLOCK
    program = tl.program_id(0)
    head, lanes = program // query_blocks % HEADS, tl.arange(0, HEAD_BLOCK)[None, :]
    queries = (program % query_blocks * QUERY_BLOCK + tl.arange(0, QUERY_BLOCK))[:, None]
    query_mask = (queries < query_count) & (lanes < HEAD_SIZE)

    biases: tl.tuple = ()
    for block in tl.static_range(key_blocks if KEEPS_BIAS else 0):
        key_row = tl.arange(0, KEY_BLOCK)[None, :] + block * KEY_BLOCK
        biases += (
            _load_bias(bias, head, queries, key_row, HEADS, WINDOW_SIZE, KEY_WINDOW_SIZE, IS_TABLE),
        )

    window_stride = tl.num_programs(0) // (query_blocks * HEADS)
    for window in range(program // (query_blocks * HEADS), window_count, window_stride):
        window_row = window // (width // WINDOW_SIZE)
        left, top = (
            window % (width // WINDOW_SIZE) * WINDOW_SIZE,
            window_row % (height // WINDOW_SIZE) * WINDOW_SIZE,
        )
        first_pixel = tl.cast(window_row // (height // WINDOW_SIZE), tl.int64) * height * width
        source = packed + first_pixel * (3 * channels) + head * HEAD_SIZE + lanes
        pixels, regions = _shift_pixel(
            top + queries // WINDOW_SIZE, left + queries % WINDOW_SIZE, height, width, SHIFT
        )
        query = tl.load(source + pixels * (3 * channels), query_mask, 0.0)

        context = query, regions, source, lanes < HEAD_SIZE, top, left, height, width
        state = (
            tl.full((QUERY_BLOCK,), float("-inf"), tl.float32),
            tl.zeros((QUERY_BLOCK,), tl.float32),
            tl.zeros((QUERY_BLOCK, HEAD_BLOCK), tl.float32),
        )
        if KEEPS_BIAS:
            for block in tl.static_range(key_blocks):
                keys = tl.arange(0, KEY_BLOCK) + block * KEY_BLOCK
                state = _attend_to_keys(
                    state,
                    context,
                    keys,
                    biases[block],
                    channels,
                    HEAD_SIZE,
                    WINDOW_SIZE,
                    KEY_WINDOW_SIZE,
                    SHIFT,
                    PRECISION,
                )
        else:
            for first_key in range(0, key_count, KEY_BLOCK):
                keys = tl.arange(0, KEY_BLOCK) + first_key
                block_bias = _load_bias(
                    bias,
                    head,
                    queries,
                    keys[None, :],
                    HEADS,
                    WINDOW_SIZE,
                    KEY_WINDOW_SIZE,
                    IS_TABLE,
                )
                state = _attend_to_keys(
                    state,
                    context,
                    keys,
                    block_bias,
                    channels,
                    HEAD_SIZE,
                    WINDOW_SIZE,
                    KEY_WINDOW_SIZE,
                    SHIFT,
                    PRECISION,
                )

        _, row_sum, accumulator = state
        output_offsets = (first_pixel + pixels) * channels + head * HEAD_SIZE + lanes
        tl.store(output + output_offsets, accumulator * (1 / row_sum)[:, None], query_mask)


def _allocate_output(packed: Tensor, *others: Any) -> Tensor:
    return packed.new_empty(*packed.shape[:-1], packed.shape[-1] // 3)


def describe_launch(
    packed: Tensor, bias: Tensor, window_size: int, key_window_size: int, shift: int
) -> Launch:
    batch, height, width, _ = packed.shape
    heads = reference.count_heads(bias)
    head_size, window_count = (
        packed.shape[-1] // 3 // heads,
        batch * height * width // window_size**2,
    )

    def count_programs(settings: Settings) -> int:
        programs_per_window = heads * triton.cdiv(window_size**2, settings["QUERY_BLOCK"])
        resident_programs = get_sm_count(packed.device) * settings["PROGRAMS_PER_SM"]
        return programs_per_window * min(
            max(resident_programs // programs_per_window, 1), window_count
        )

    return Launch(
        window_attention_kernel,
        count_programs,
        _allocate_output(packed),
        (*make_contiguous(packed, bias), height, width, window_count),
        {
            "HEADS": heads,
            "HEAD_SIZE": head_size,
            "WINDOW_SIZE": window_size,
            "KEY_WINDOW_SIZE": key_window_size,
            "SHIFT": shift,
            "IS_TABLE": bias.ndim == 2,
            "HEAD_BLOCK": get_block_size(head_size),
            "PRECISION": get_dot_precision(packed.dtype),
        },
        get_configs(packed.dtype, window_size, key_window_size),
    )


def _run_reference(
    packed: Tensor, bias: Tensor, window_size: int, key_window_size: int, shift: int
) -> Tensor:
    windows = Windows(
        packed.shape[1], packed.shape[2], window_size, key_window_size, shift, packed.device
    )
    return reference.window_attention(packed, bias, windows)


@cache
def self_check(
    device: torch.device,
    dtype: torch.dtype,
    channels: int,
    bias_shape: torch.Size,
    config: Config,
    *window_parameters: int,
) -> None:
    noise, window_size = create_noise_source(dtype), window_parameters[0]
    packed = noise(2, window_size, 2 * window_size, 3 * channels, gain=1.5)
    inputs: tuple[Any, ...] = packed, noise(*bias_shape), *window_parameters
    verify_kernel(
        "window_attention",
        device,
        dtype,
        lambda: describe_launch(*move_inputs(inputs, device, dtype)).with_config(config).run(),
        lambda: _run_reference(*inputs),
    )


@torch.library.custom_op("aris::window_attention", mutates_args=())
def _window_attention(
    packed: Tensor, bias: Tensor, window_size: int, key_window_size: int, shift: int
) -> Tensor:
    check_dtype_and_device(packed=packed, bias=bias)
    (_, height, width, channels), heads = packed.shape, reference.count_heads(bias)
    if not 0 <= shift < window_size:
        raise ValueError(
            f"shift must be at least 0 and below window_size={window_size}, got {shift}"
        )
    if key_window_size < window_size:
        raise ValueError(
            f"key_window_size must be at least window_size={window_size}, got {key_window_size}"
        )
    expanded_shape = heads, window_size**2, key_window_size**2
    table_shape = (window_size + key_window_size - 1) ** 2, heads
    if bias.shape not in (expanded_shape, table_shape):
        raise ValueError(
            f"bias must have shape {expanded_shape} or {table_shape}, got {tuple(bias.shape)}"
        )
    for name, size, divisor in (
        ("height", height, window_size),
        ("width", width, window_size),
        ("channel count", channels, 3 * heads),
    ):
        if size % divisor:
            raise ValueError(f"packed's {name} must be a multiple of {divisor}, got {size}")
    launch = describe_launch(packed, bias, window_size, key_window_size, shift)
    for config in launch.get_active_configs():
        self_check(
            packed.device,
            packed.dtype,
            channels // 3,
            bias.shape,
            config,
            window_size,
            key_window_size,
            shift,
        )
    return launch.run()


_window_attention.register_fake(_allocate_output)
register_reference_backward(_window_attention, _run_reference)


def window_attention(packed: Tensor, bias: Tensor, windows: Windows) -> Tensor:
    """`reference.window_attention`."""
    return _window_attention(
        packed, bias, windows.window_size, windows.key_window_size, windows.shift
    )
