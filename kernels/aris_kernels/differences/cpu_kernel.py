"""Pixel differences and the chroma range on x86, from images in their own dtype."""

from functools import reduce

import torch
from torch import Tensor

from aris_kernels.cpu.language import Builder, Pointer, Value, Variable
from aris_kernels.cpu.launch import launch
from aris_kernels.cpu.pixels import compute_luma, load_rgb
from aris_kernels.image_layout import get_max_value, get_rgb_strides


def _differences_kernel(
    builder: Builder,
    task: Value,
    scratch: Pointer,
    differences: Pointer,
    source: Pointer,
    images: Pointer,
    height: Value,
    width: Value,
    *strides: Value,
    gain: float,
    max_value: float,
    with_range: bool,
) -> None:
    y, image = task % height, images + task // height * strides[0]
    rows = [image + (y + shift).clamp(0, height - 1) * strides[2] for shift in (-1, 0, 1)]

    def load_column(x: Value) -> list[Value]:
        """Return the pixel and the one below it, and the extremes of chroma over three rows."""
        pixels = [load_rgb(row + x * strides[3], strides[1]) / max_value for row in rows]
        chroma = [pixel - compute_luma(pixel) for pixel in pixels]
        return [*pixels[1:], reduce(Value.minimum, chroma), reduce(Value.maximum, chroma)]

    first_column = load_column(builder.to_value(0))
    left_column, column = ([Variable(value) for value in first_column] for _ in range(2))
    for x in builder.iterate(0, width):
        left, center = ([value.get() for value in values] for values in (left_column, column))
        right, pixel, index = load_column((x + 1).minimum(width - 1)), center[0], task * width + x
        for offset, neighbor in (0, center[1]), (3, right[0]):
            (differences + index * 6 + offset).store_lanes((neighbor - pixel) * gain, 3, 1)
        low = left[2].minimum(center[2]).minimum(right[2])
        ranges = left[3].maximum(center[3]).maximum(right[3]) - low
        (source + index * 4).store(pixel)
        limit = ranges[0].maximum(ranges[1]).maximum(ranges[2]) if with_range else 0.0
        (source + index * 4 + 3).store(builder.to_value(limit))
        for variable, value in zip(left_column + column, center + right, strict=True):
            variable.set(value)


def extract_differences(images: Tensor, gain: float, with_range: bool) -> tuple[Tensor, Tensor]:
    """Compute `compute_differences` and `compute_chroma_range` of the images scaled to 0..1.

    Args:
        images: (batch, 1 or 3, height, width) in uint8, uint16 or float32, with any strides.
        gain: Multiplies the differences.
        with_range: Whether to compute the chroma range, or else write 0.

    Returns:
        The differences as (batch, height, width, 6), and the source for `reconstruct` as
        (batch, height, width, 4): RGB and the chroma range. Both are in float32.
    """
    batch_size, _, height, width = images.shape
    differences, source = (
        images.new_empty(batch_size, height, width, size, dtype=torch.float32) for size in (6, 4)
    )
    launch(
        _differences_kernel,
        batch_size * height,
        0,
        *(differences, source, images),
        *(height, width, *get_rgb_strides(images)),
        gain=gain,
        max_value=get_max_value(images.dtype),
        with_range=with_range,
    )
    return differences, source
