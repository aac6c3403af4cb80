"""The conv backbone's input and the chroma range, from an image of any dtype in one kernel."""

from functools import cache

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from aris_kernels.chroma.reference import compute_chroma_range
from aris_kernels.differences.reference import compute_differences
from aris_kernels.fixed_point import clamp_index
from aris_kernels.image_layout import get_max_value, get_rgb_strides
from aris_kernels.launch import MIN_DOT_SIZE, Launch
from aris_kernels.pixels import compute_luma, load_rgb
from aris_kernels.selfcheck import create_test_images, verify_kernel

BLOCK_WIDTH = 128
STRIDES = ["batch_stride", "channel_stride", "row_stride", "column_stride"]


@triton.jit
def _join_channels(channels: tl.tuple) -> tl.tensor:
    """Interleave eight vectors, in registers."""
    even = tl.join(tl.join(channels[0], channels[4]), tl.join(channels[2], channels[6]))
    odd = tl.join(tl.join(channels[1], channels[5]), tl.join(channels[3], channels[7]))
    return tl.join(even, odd).reshape(channels[0].shape[0], 8)


@triton.jit(
    do_not_specialize=[*STRIDES, "height", "width"], do_not_specialize_on_alignment=["images"]
)
def differences_kernel(
    output: tl.tensor,
    chroma_range: tl.tensor,
    images: tl.tensor,
    batch_stride: tl.int64,
    channel_stride: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    height: int,
    width: int,
    GAIN: tl.constexpr,
    MAX_VALUE: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    blocks_per_row = tl.cdiv(width, BLOCK_WIDTH)
    row = tl.program_id(0) // blocks_per_row
    x = tl.program_id(0) % blocks_per_row * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)
    images += (row // height).to(tl.int64) * batch_stride

    neighbors: tl.tuple = ()
    for index in tl.static_range(9):
        row_offset = clamp_index(row % height + index // 3 - 1, height).to(tl.int64) * row_stride
        column_offsets = clamp_index(x + index % 3 - 1, width).to(tl.int64) * column_stride
        neighbors += (load_rgb(images + row_offset + column_offsets, channel_stride),)

    zeros = tl.zeros((BLOCK_WIDTH,), tl.float32)
    differences: tl.tuple = ()
    for index in tl.static_range(6):
        difference = neighbors[7 if index < 3 else 5][index % 3] - neighbors[4][index % 3]
        differences += (difference * (GAIN / MAX_VALUE),)
    values = _join_channels(differences + (zeros, zeros)).to(output.dtype.element_ty)  # noqa: RUF005
    padded = tl.join(values, tl.zeros_like(values)).permute(0, 2, 1).reshape(BLOCK_WIDTH, 16)
    pixels = row.to(tl.int64) * width + x
    tl.store(output + pixels[:, None] * 16 + tl.arange(0, 16), padded, (x < width)[:, None])

    if chroma_range is not None:
        max_range = zeros
        for color in tl.static_range(3):
            low = neighbors[0][color] - compute_luma(neighbors[0])
            high = low
            for index in tl.static_range(1, 9):
                chroma = neighbors[index][color] - compute_luma(neighbors[index])
                low, high = tl.minimum(low, chroma), tl.maximum(high, chroma)
            max_range = tl.maximum(max_range, high - low)
        tl.store(chroma_range + pixels, max_range * (1 / MAX_VALUE), x < width)


def describe_launch(images: Tensor, gain: float, dtype: torch.dtype, with_range: bool) -> Launch:
    """The first of the launch's arguments receives the chroma range."""
    batch_size, _, height, width = images.shape
    shape = batch_size, height, width
    chroma_range = images.new_empty(shape, dtype=torch.float32) if with_range else None
    return Launch(
        differences_kernel,
        batch_size * height * triton.cdiv(width, BLOCK_WIDTH),
        images.new_empty(*shape, MIN_DOT_SIZE, dtype=dtype),
        (chroma_range, images, *get_rgb_strides(images), height, width),
        {
            "GAIN": gain,
            "MAX_VALUE": get_max_value(images.dtype),
            "BLOCK_WIDTH": BLOCK_WIDTH,
            "num_warps": 2,
        },
    )


@cache
def self_check(
    device: torch.device,
    image_dtype: torch.dtype,
    gain: float,
    dtype: torch.dtype,
    with_range: bool,
) -> None:
    images, planes = create_test_images((2, 3, 3, BLOCK_WIDTH + 3), image_dtype)
    launch = describe_launch(images.to(device), gain, dtype, with_range)
    expected = F.pad(compute_differences(planes).movedim(1, -1) * gain, (0, MIN_DOT_SIZE - 6))
    verify_kernel("differences", device, dtype, launch.run, lambda: expected)
    if with_range:
        expected = compute_chroma_range(planes)[:, 0]
        verify_kernel(
            "differences", device, torch.float32, lambda: launch.arguments[0], lambda: expected
        )


def extract_differences(
    images: Tensor, gain: float, dtype: torch.dtype, with_range: bool
) -> tuple[Tensor, Tensor | None]:
    """Compute `compute_differences` and `compute_chroma_range` of the images scaled to 0..1.

    Args:
        images: (batch, 1 or 3, height, width) in uint8, uint16 or a float type, with any strides.
        gain: Multiplies the differences.
        dtype: Of the differences.
        with_range: Whether to compute the chroma range.

    Returns:
        The differences as (batch, height, width, 16), zero from channel 6 on, and the chroma
        range as (batch, height, width) in float32.
    """
    self_check(images.device, images.dtype, gain, dtype, with_range)
    launch = describe_launch(images, gain, dtype, with_range)
    return launch.run(), launch.arguments[0]
