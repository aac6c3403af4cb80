"""Pixel shuffle, chroma limit, cubic skip connection and quantization on x86.

A pixel is a vector of four lanes. RGB is interpolated cubically, and the chroma range in the last
lane bilinearly, by the same multiplications.
"""

import torch
from torch import Tensor

from aris_kernels.axis import Axis
from aris_kernels.cpu.language import Builder, Pointer, Value, Variable, sum_products
from aris_kernels.cpu.launch import launch
from aris_kernels.cpu.pixels import compute_luma, load_rgb
from aris_kernels.cubic.reference import compute_cubic_taps
from aris_kernels.image_layout import get_max_value

DETAIL_CHANNELS = 12


def _reconstruction_kernel(
    builder: Builder,
    task: Value,
    scratch: Pointer,
    output: Pointer,
    non_finite: Pointer,
    detail: Pointer,
    source: Pointer,
    row_taps: Pointer,
    row_weights: Pointer,
    column_taps: Pointer,
    column_weights: Pointer,
    first_column: Value,
    column_stop: Value,
    output_height: Value,
    output_width: Value,
    height: Value,
    width: Value,
    detail_height: Value,
    detail_width: Value,
    crop_top: Value,
    crop_left: Value,
    *strides: Value,
    gain: float,
    chroma_limit: bool,
    max_value: float | None,
    is_gray: bool,
) -> None:
    image, y = task // output_height, task % output_height
    rows = [source + (image * height + row_taps[y * 4 + tap]) * width * 4 for tap in range(4)]
    weights = [(row_weights + (y * 4 + tap) * 4).load(4) for tap in range(4)]
    for x in builder.iterate(first_column, column_stop):
        (scratch + x * 4).store(sum_products(weights, [(row + x * 4).load(4) for row in rows]))

    detail_row = image * detail_height + (y + crop_top) // 2
    detail += detail_row * detail_width * DETAIL_CHANNELS + (y + crop_top) % 2 * 2
    output += image * strides[0] + y * strides[2]
    probe = Variable(builder.to_value(0.0, 4))
    for x in builder.iterate(0, output_width):
        interpolated = sum_products(
            [(column_weights + (x * 4 + tap) * 4).load(4) for tap in range(4)],
            [(scratch + column_taps[x * 4 + tap] * 4).load(4) for tap in range(4)],
        )
        column = x + crop_left
        added = load_rgb(detail + column // 2 * DETAIL_CHANNELS + column % 2, 4) * gain
        probe.set(probe.get() + added * 0)  # NaN if a value is not finite
        if chroma_limit:
            luma, limit = compute_luma(added), interpolated[3]
            added = (added - luma).clamp(limit * -1, limit) + luma
        pixel = interpolated + added
        if is_gray:
            pixel = (pixel[0] + pixel[1] + pixel[2]) / 3
        if max_value:
            pixel = pixel.clamp(0, 1)
            pixel = pixel * max_value + 0.5 if max_value > 1 else pixel
        (output + x * strides[3]).store_lanes(pixel, 1 if is_gray else 3, strides[1])
    with builder.run_if(probe.get().sum_lanes().is_nan()):
        non_finite.store(builder.to_value(1.0))


def _compute_taps(axis: Axis, length: int) -> tuple[Tensor, Tensor]:
    """Return the source indices, (positions, 4), and each lane's weights, (positions, 4, 4)."""
    positions = axis.to_positions(torch.device("cpu"))
    taps, weights = compute_cubic_taps(positions, length)
    cubic, zeros = torch.stack(weights, 1), torch.zeros_like(positions.fraction)
    bilinear = torch.stack([zeros, 1 - positions.fraction, positions.fraction, zeros], 1)
    return taps.T.contiguous(), torch.stack([cubic, cubic, cubic, bilinear], 2)


def reconstruct(
    output: Tensor,
    non_finite: Tensor,
    detail: Tensor,
    source: Tensor,
    axes: tuple[Axis, Axis],
    crop: tuple[int, int],
    gain: float,
    chroma_limit: bool,
    clamp: bool,
) -> Tensor:
    """Write `reference.reconstruct` into `output`, and return it.

    Args:
        output: (batch, 1 or 3, rows, columns) in uint8, uint16 or float32, with any strides.
        non_finite: An int32 scalar, set to 1 if a used value of `detail` is not finite.
        detail: (batch, detail rows, detail columns, 12).
        source: From `extract_differences`.
        axes: As in the reference, like `crop`, `gain` and `chroma_limit`.
        clamp: Whether to clamp to 0..1. An integer `output` needs it, and is scaled and rounded.
    """
    (batch_size, channel_count, *output_shape), (_, height, width, _) = output.shape, source.shape
    rows, columns = _compute_taps(axes[0], height), _compute_taps(axes[1], width)
    first_column, last_column = map(int, columns[0].aminmax())
    launch(
        _reconstruction_kernel,
        batch_size * output_shape[0],
        4 * width,
        *(output, non_finite, detail.contiguous(), source, *rows, *columns),
        *(first_column, last_column + 1, *output_shape, height, width),
        *(*detail.shape[1:3], *crop, *output.stride()),
        gain=gain,
        chroma_limit=chroma_limit,
        max_value=get_max_value(output.dtype) if clamp else None,
        is_gray=channel_count == 1,
    )
    return output
