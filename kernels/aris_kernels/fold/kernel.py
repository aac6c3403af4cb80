"""Folding, the nearest resize and their sum in one Triton kernel."""

import math
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from aris_kernels.fold import reference
from aris_kernels.gradients import register_reference_backward
from aris_kernels.launch import Launch, check_dtype_and_device, check_shape, make_contiguous
from aris_kernels.selfcheck import create_noise_source, move_inputs, verify_kernel

PATCH_BLOCK = 16


@triton.jit(
    do_not_specialize=["patch_count", "rows", "columns", "tile_size", "top", "left", "output_size"]
)
def fold_kernel(
    output: tl.tensor,
    tokens: tl.tensor,
    features: tl.tensor,
    patch_count: int,
    rows: int,
    columns: int,
    tile_size: int,
    top: int,
    left: int,
    output_size: int,
    CHANNELS: tl.constexpr,
    PATCH_SIZE: tl.constexpr,
    PATCH_BLOCK: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
) -> None:
    # A program handles whole patches, so its strided reads use every byte of each cache line.
    patches = (tl.program_id(0) * PATCH_BLOCK + tl.arange(0, PATCH_BLOCK))[:, None]
    channels = tl.arange(0, CHANNEL_BLOCK)[None, :]
    mask = (patches < patch_count) & (channels < CHANNELS)
    batch = (patches // columns // rows).to(tl.int64)
    tokens += (patches.to(tl.int64) * CHANNELS + channels) * (PATCH_SIZE * PATCH_SIZE)
    for index in range(PATCH_SIZE * PATCH_SIZE):
        y = patches // columns % rows * PATCH_SIZE + index // PATCH_SIZE
        x = patches % columns * PATCH_SIZE + index % PATCH_SIZE
        nearest = (batch * tile_size + (top + y) * tile_size // output_size) * tile_size + (
            left + x
        ) * tile_size // output_size
        total = tl.load(tokens + index, mask).to(tl.float32)
        total += tl.load(features + nearest * CHANNELS + channels, mask).to(tl.float32)
        pixels = (batch * rows * PATCH_SIZE + y) * columns * PATCH_SIZE + x
        tl.store(output + pixels * CHANNELS + channels, total, mask)


def _get_patch_size(tokens: Tensor, features: Tensor) -> int:
    return math.isqrt(int(tokens.shape[-1] // features.shape[-1]))


def _allocate_output(tokens: Tensor, features: Tensor, *others: Any) -> Tensor:
    (batch, rows, columns, _), patch_size = tokens.shape, _get_patch_size(tokens, features)
    return tokens.new_empty(batch, rows * patch_size, columns * patch_size, features.shape[-1])


def describe_launch(
    tokens: Tensor, features: Tensor, top: int, left: int, output_size: int
) -> Launch:
    patch_count, channels = tokens.shape[:3].numel(), features.shape[-1]
    return Launch(
        fold_kernel,
        triton.cdiv(patch_count, PATCH_BLOCK),
        _allocate_output(tokens, features),
        (
            *make_contiguous(tokens, features),
            patch_count,
            *tokens.shape[1:3],
            features.shape[1],
            top,
            left,
            output_size,
        ),
        {
            "CHANNELS": channels,
            "PATCH_SIZE": _get_patch_size(tokens, features),
            "PATCH_BLOCK": PATCH_BLOCK,
            "CHANNEL_BLOCK": triton.next_power_of_2(channels),
            "num_warps": 4,
        },
    )


@cache
def self_check(device: torch.device, dtype: torch.dtype, channels: int, patch_size: int) -> None:
    noise = create_noise_source(dtype)
    inputs = (
        noise(2, 3, 5, channels * patch_size**2),
        noise(2, 7, 7, channels),
        1,
        patch_size,
        6 * patch_size,
    )
    verify_kernel(
        "fold",
        device,
        dtype,
        lambda: describe_launch(*move_inputs(inputs, device, dtype)).run(),
        lambda: reference.fold(*inputs),
    )


@torch.library.custom_op("aris::fold", mutates_args=())
def fold(tokens: Tensor, features: Tensor, top: int, left: int, output_size: int) -> Tensor:
    """`reference.fold`."""
    check_dtype_and_device(tokens=tokens, features=features)
    (batch, rows, columns, token_width), (_, tile_size, _, channels) = tokens.shape, features.shape
    patch_size = _get_patch_size(tokens, features)
    if token_width != channels * patch_size**2 or not patch_size:
        raise ValueError(
            f"tokens.shape[-1] must be a square multiple of features.shape[-1]={channels}, "
            f"got {token_width}"
        )
    check_shape("features", features, (batch, tile_size, tile_size, channels), "tokens")
    for name, offset, patch_count in (("top", top, rows), ("left", left, columns)):
        max_offset = output_size - patch_count * patch_size
        if not 0 <= offset <= max_offset:
            raise ValueError(
                f"{name} must be 0 to {max_offset} for output_size={output_size}, got {offset}"
            )
    self_check(tokens.device, tokens.dtype, channels, patch_size)
    return describe_launch(tokens, features, top, left, output_size).run()


fold.register_fake(_allocate_output)
register_reference_backward(fold, reference.fold)
