"""Bicubic upsampling and the addition in one Triton kernel, which writes each pixel once."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from aris_kernels.cubic import reference
from aris_kernels.gradients import register_reference_backward
from aris_kernels.launch import Launch, check_dtype_and_device, check_shape, make_contiguous
from aris_kernels.positions import Positions
from aris_kernels.selfcheck import create_noise_source, verify_kernel

ROW_BLOCK = 8
COLUMN_BLOCK = 128


@triton.jit
def _compute_tap(
    floor_index: tl.tensor, fraction: tl.tensor, length: int, TAP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the source index and the weight of tap `TAP`, of four."""
    near = fraction if TAP < 2 else 1 - fraction
    far = 1 - near
    inner = far * (1 + near - 1.5 * near * near)
    weight = inner if TAP == 1 or TAP == 2 else -0.5 * near * far * far
    wrapped = tl.maximum(floor_index + TAP - 1, -floor_index - TAP) % (2 * length)
    return tl.minimum(wrapped, 2 * length - 1 - wrapped), weight


@triton.jit(do_not_specialize=["height", "width", "row_count", "column_count"])
def cubic_kernel(
    output: tl.tensor,
    detail: tl.tensor,
    images: tl.tensor,
    row_floor: tl.tensor,
    row_fraction: tl.tensor,
    column_floor: tl.tensor,
    column_fraction: tl.tensor,
    height: int,
    width: int,
    row_count: int,
    column_count: int,
    ROW_BLOCK: tl.constexpr,
    COLUMN_BLOCK: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    row_blocks, column_blocks = tl.cdiv(row_count, ROW_BLOCK), tl.cdiv(column_count, COLUMN_BLOCK)
    plane = (program // column_blocks // row_blocks).to(tl.int64)
    rows = (program // column_blocks % row_blocks * ROW_BLOCK + tl.arange(0, ROW_BLOCK))[:, None]
    columns = (program % column_blocks * COLUMN_BLOCK + tl.arange(0, COLUMN_BLOCK))[None, :]
    row_mask, column_mask = rows < row_count, columns < column_count
    top, y_fraction = (
        tl.load(row_floor + rows, row_mask, 0),
        tl.load(row_fraction + rows, row_mask, 0),
    )
    left = tl.load(column_floor + columns, column_mask, 0)
    x_fraction = tl.load(column_fraction + columns, column_mask, 0)

    offsets = (plane * row_count + rows) * column_count + columns
    accumulator = tl.load(detail + offsets, row_mask & column_mask, 0.0)
    for row_tap in tl.static_range(4):
        y, row_weight = _compute_tap(top, y_fraction, height, row_tap)
        for column_tap in tl.static_range(4):
            x, column_weight = _compute_tap(left, x_fraction, width, column_tap)
            source = tl.load(images + (plane * height + y) * width + x)
            accumulator += row_weight * column_weight * source
    tl.store(output + offsets, accumulator, row_mask & column_mask)


def _allocate_output(detail: Tensor, *others: Any) -> Tensor:
    return detail.new_empty(detail.shape)


def describe_launch(detail: Tensor, images: Tensor, *axes: Tensor) -> Launch:
    """`axes` holds the rows' floor indices and fractions, then the columns'."""
    batch, channels, rows, columns = detail.shape
    return Launch(
        cubic_kernel,
        batch * channels * triton.cdiv(rows, ROW_BLOCK) * triton.cdiv(columns, COLUMN_BLOCK),
        _allocate_output(detail),
        (*make_contiguous(detail, images, *axes), *images.shape[2:], rows, columns),
        {"ROW_BLOCK": ROW_BLOCK, "COLUMN_BLOCK": COLUMN_BLOCK, "num_warps": 4},
    )


def _run_reference(detail: Tensor, images: Tensor, *axes: Tensor) -> Tensor:
    rows, columns = Positions(axes[0], axes[1], 0), Positions(axes[2], axes[3], 0)
    return reference.add_cubic(detail, images, rows, columns)


@cache
def self_check(device: torch.device) -> None:
    noise = create_noise_source(torch.float32)
    rows, columns = (
        Positions.from_lengths(4, ROW_BLOCK + 1),
        Positions.from_lengths(9, COLUMN_BLOCK + 3),
    )
    detail = noise(1, 2, ROW_BLOCK + 1, COLUMN_BLOCK + 3)
    inputs = detail, noise(1, 2, 4, 9), *rows[:2], *columns[:2]
    verify_kernel(
        "cubic",
        device,
        torch.float32,
        lambda: describe_launch(*(tensor.to(device) for tensor in inputs)).run(),
        lambda: _run_reference(*inputs),
    )


@torch.library.custom_op("aris::add_cubic", mutates_args=())
def _add_cubic(
    detail: Tensor,
    images: Tensor,
    row_floor: Tensor,
    row_fraction: Tensor,
    column_floor: Tensor,
    column_fraction: Tensor,
) -> Tensor:
    check_dtype_and_device(
        detail=detail, images=images, row_fraction=row_fraction, column_fraction=column_fraction
    )
    if detail.dtype != torch.float32:
        raise ValueError(f"detail must be float32, got {detail.dtype}")
    check_shape("row_fraction", row_fraction, row_floor.shape, "row_floor")
    check_shape("column_fraction", column_fraction, column_floor.shape, "column_floor")
    output_shape = *images.shape[:2], len(row_floor), len(column_floor)
    check_shape("detail", detail, output_shape, "images and the positions")
    self_check(detail.device)
    axes = row_floor, row_fraction, column_floor, column_fraction
    return describe_launch(detail, images, *axes).run()


_add_cubic.register_fake(_allocate_output)
register_reference_backward(_add_cubic, _run_reference)


def add_cubic(detail: Tensor, images: Tensor, rows: Positions, columns: Positions) -> Tensor:
    """`reference.add_cubic`."""
    return _add_cubic(detail, images, *rows[:2], *columns[:2])
