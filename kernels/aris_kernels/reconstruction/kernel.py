"""Pixel shuffle, chroma limit, cubic skip connection and quantization in one Triton kernel."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from aris_kernels.axis import Axis
from aris_kernels.chroma.reference import compute_chroma_range
from aris_kernels.fixed_point import clamp_index, locate
from aris_kernels.image_layout import get_max_value, get_rgb_strides
from aris_kernels.launch import Config, Launch, Settings
from aris_kernels.pixels import compute_luma, load_rgb
from aris_kernels.reconstruction import reference
from aris_kernels.selfcheck import create_noise_source, create_test_images, verify_kernel

DETAIL_CHANNELS = tl.constexpr(16)


def create_config(block_width: int, block_height: int, num_warps: int) -> Config:
    settings = {"BLOCK_WIDTH": block_width, "BLOCK_HEIGHT": block_height}
    return triton.Config(settings, num_warps=num_warps, num_stages=1)


CONFIGS = dict.fromkeys((80, 90), (create_config(128, 16, 4), create_config(128, 8, 4)))


@triton.jit
def _compute_cubic_weights(t: tl.tensor) -> tuple[tl.tensor, ...]:
    s = 1 - t
    return -0.5 * t * s * s, s * (1 + t - 1.5 * t * t), t * (1 + s - 1.5 * s * s), -0.5 * s * t * t


@triton.jit
def _reflect_index(index: tl.tensor, length: tl.tensor) -> tl.tensor:
    index = tl.maximum(index, -1 - index)
    return tl.maximum(tl.minimum(index, 2 * length - 1 - index), 0).to(tl.int64)


@triton.jit
def _blend(samples: tl.tuple, weights: tl.tuple) -> tuple[tl.tensor, ...]:
    rgb: tl.tuple = ()
    for color in tl.static_range(3):
        total = samples[0][color] * weights[0]
        for tap in tl.static_range(1, 4):
            total += samples[tap][color] * weights[tap]
        rgb += (total,)
    return rgb


@triton.jit
def _interpolate_row(source: tl.tuple, y: tl.tensor) -> tuple[tl.tensor, ...]:
    columns, weights, height, row_stride, channel_stride = source
    samples: tl.tuple = ()
    for tap in tl.static_range(4):
        samples += (
            load_rgb(columns[tap] + _reflect_index(y, height) * row_stride, channel_stride),
        )
    return _blend(samples, weights)


@triton.jit
def _interpolate_range(
    chroma_range: tl.tensor, y: tl.tensor, left: tl.tensor, fraction: tl.tensor, shape: tl.tuple
) -> tl.tensor:
    row = chroma_range + clamp_index(y, shape[0]).to(tl.int64) * shape[1]
    lower = tl.load(row + clamp_index(left, shape[1]))
    return lower + fraction * (tl.load(row + clamp_index(left + 1, shape[1])) - lower)


@triton.jit
def _store(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor, MAX: tl.constexpr) -> None:
    if MAX is not None:
        values = tl.minimum(tl.maximum(values, 0.0), 1.0)
        if MAX > 1:
            values = (values * MAX + 0.5).to(tl.int32)
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask)


# Every size, stride and position varies, so none is specialized.
@triton.jit(do_not_specialize=range(5, 25), do_not_specialize_on_alignment=["output", "images"])
def reconstruction_kernel(
    output: tl.tensor,
    non_finite: tl.tensor,
    detail: tl.tensor,
    chroma_range: tl.tensor,
    images: tl.tensor,
    output_batch_stride: tl.int64,
    output_channel_stride: tl.int64,
    output_row_stride: tl.int64,
    output_column_stride: tl.int64,
    batch_stride: tl.int64,
    channel_stride: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    first_row: tl.int64,
    row_step: tl.int64,
    first_column: tl.int64,
    column_step: tl.int64,
    output_height: int,
    output_width: int,
    height: int,
    width: int,
    detail_height: int,
    detail_width: int,
    crop_top: int,
    crop_left: int,
    GAIN: tl.constexpr,
    INPUT_MAX: tl.constexpr,
    OUTPUT_MAX: tl.constexpr,
    IS_GRAY: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_HEIGHT: tl.constexpr,
) -> None:
    blocks_per_row, bands = tl.cdiv(output_width, BLOCK_WIDTH), tl.cdiv(output_height, BLOCK_HEIGHT)
    band = tl.program_id(0) // blocks_per_row
    batch, start = (band // bands).to(tl.int64), band % bands * BLOCK_HEIGHT
    x = tl.program_id(0) % blocks_per_row * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)
    mask, x = x < output_width, tl.minimum(x, output_width - 1)
    output += batch * output_batch_stride + x.to(tl.int64) * output_column_stride
    detail += batch * detail_height * detail_width * DETAIL_CHANNELS
    detail += (x + crop_left) // 2 * DETAIL_CHANNELS + (x + crop_left) % 2

    left, column_fraction = locate(x, first_column, column_step)
    columns: tl.tuple = ()
    for tap in tl.static_range(-1, 3):
        columns += (
            images + batch * batch_stride + _reflect_index(left + tap, width) * column_stride,
        )
    source = columns, _compute_cubic_weights(column_fraction), height, row_stride, channel_stride
    if chroma_range is not None:
        chroma_range += batch * height * width

    # The four source rows around `top` roll down the image. The first output row loads them all.
    top = locate(start, first_row, row_step)[0] - 4
    zeros = tl.zeros((BLOCK_WIDTH,), tl.float32)
    rows = (
        (zeros, zeros, zeros),
        (zeros, zeros, zeros),
        (zeros, zeros, zeros),
        (zeros, zeros, zeros),
    )
    # Triton would not carry `upper = lower` through a loop if both started as the same tensor.
    ranges, probe = (zeros, zeros), zeros
    for y in range(start, tl.minimum(start + BLOCK_HEIGHT, output_height)):
        detail_row = tl.cast(y + crop_top, tl.int64)
        offset = detail_row // 2 * detail_width * DETAIL_CHANNELS + detail_row % 2 * 2
        residual = load_rgb(detail + offset, 4)
        floor, row_fraction = locate(y, first_row, row_step)
        while top < floor:
            top += 1
            rows = rows[1], rows[2], rows[3], _interpolate_row(source, top + 2)
            if chroma_range is not None:
                lower = _interpolate_range(
                    chroma_range, top + 1, left, column_fraction, (height, width)
                )
                ranges = ranges[1], lower
        cubic, luma = _blend(rows, _compute_cubic_weights(row_fraction)), compute_luma(residual)
        results: tl.tuple = ()
        for color in tl.static_range(3):
            probe += residual[color] * 0.0  # NaN if the value is not finite
            added = residual[color] * GAIN
            if chroma_range is not None:
                limit = ranges[0] + row_fraction * (ranges[1] - ranges[0])
                added = luma * GAIN + tl.minimum(tl.maximum(added - luma * GAIN, -limit), limit)
            results += (added + cubic[color] * (1 / INPUT_MAX),)
        pointers = output + tl.cast(y, tl.int64) * output_row_stride
        if IS_GRAY:
            _store(pointers, (results[0] + results[1] + results[2]) * (1 / 3), mask, OUTPUT_MAX)
        else:
            for color in tl.static_range(3):
                _store(pointers + color * output_channel_stride, results[color], mask, OUTPUT_MAX)
    tl.store(non_finite + tl.zeros_like(x), 1, probe != 0.0)


def describe_launch(
    output: Tensor,
    non_finite: Tensor,
    detail: Tensor,
    chroma_range: Tensor | None,
    images: Tensor,
    axes: tuple[Axis, Axis],
    crop: tuple[int, int],
    gain: float,
    clamp: bool,
) -> Launch:
    batch_size, channel_count, height, width = output.shape

    def count_programs(settings: Settings) -> int:
        bands = triton.cdiv(height, settings["BLOCK_HEIGHT"])
        return batch_size * bands * triton.cdiv(width, settings["BLOCK_WIDTH"])

    return Launch(
        reconstruction_kernel,
        count_programs,
        output,
        (
            *(non_finite, detail.contiguous(), chroma_range, images),
            *(*output.stride(), *get_rgb_strides(images)),
            *(*axes[0].to_fixed_point(), *axes[1].to_fixed_point()),
            *(height, width, *images.shape[2:], *detail.shape[1:3], *crop),
        ),
        {
            "GAIN": gain,
            "INPUT_MAX": get_max_value(images.dtype),
            "OUTPUT_MAX": get_max_value(output.dtype) if clamp else None,
            "IS_GRAY": channel_count == 1,
        },
        CONFIGS,
    )


@cache
def self_check(
    device: torch.device,
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype],
    channel_count: int,
    chroma_limit: bool,
    gain: float,
    clamp: bool,
    config: Config,
) -> None:
    """`dtypes` are those of the output, the detail and the images."""
    axes, crop = (Axis.from_lengths(3, 5), Axis.from_lengths(50, 131)), (1, 2)
    images, planes = create_test_images((2, channel_count, 3, 50), dtypes[2])
    planes, detail = (
        planes.expand(-1, 3, -1, -1),
        create_noise_source(dtypes[1])(2, 3, 67, 16, gain=3),
    )
    expected = reference.reconstruct(detail, planes, axes, crop, gain, chroma_limit)
    expected = expected.mean(1, keepdim=True) if channel_count == 1 else expected

    def run() -> Tensor:
        output = torch.empty(expected.shape, dtype=dtypes[0], device=device)
        flag = torch.zeros((), dtype=torch.int32, device=device)
        chroma_range = compute_chroma_range(planes).to(device) if chroma_limit else None
        inputs = detail.to(device, dtypes[1]), chroma_range, images.to(device)
        describe_launch(output, flag, *inputs, axes, crop, gain, clamp).with_config(config).run()
        return output.cpu().float() / get_max_value(dtypes[0])

    # Rounding to 8 bits is within fp16's limit, and rounding to 16 bits within float32's.
    precision = {torch.uint8: torch.float16, torch.float16: torch.float16}.get(dtypes[0])
    precision = torch.bfloat16 if dtypes[0] == torch.bfloat16 else precision or torch.float32
    verify_kernel(
        "reconstruction",
        device,
        precision,
        run,
        lambda: expected.clamp(0, 1) if clamp else expected,
    )


def reconstruct(
    output: Tensor,
    non_finite: Tensor,
    detail: Tensor,
    chroma_range: Tensor | None,
    images: Tensor,
    axes: tuple[Axis, Axis],
    crop: tuple[int, int],
    gain: float,
    clamp: bool,
) -> Tensor:
    """Write `reference.reconstruct` into `output`, and return it.

    Args:
        output: (batch, 1 or 3, rows, columns) with any strides. Gray is the mean of RGB.
        non_finite: An int32 scalar, set to 1 if a used value of `detail` is not finite.
        detail: (batch, detail rows, detail columns, 16).
        chroma_range: From `extract_differences`, or None for no chroma limit.
        images: (batch, 1 or 3, height, width) in uint8, uint16 or a float type, with any strides.
        axes: As in the reference, like `crop` and `gain`.
        clamp: Whether to clamp to 0..1. An integer `output` needs it, and is scaled and rounded.
    """
    launch = describe_launch(
        output, non_finite, detail, chroma_range, images, axes, crop, gain, clamp
    )
    dtypes, chroma_limit = (output.dtype, detail.dtype, images.dtype), chroma_range is not None
    for config in launch.get_active_configs():
        self_check(output.device, dtypes, output.shape[1], chroma_limit, gain, clamp, config)
    return launch.run()
