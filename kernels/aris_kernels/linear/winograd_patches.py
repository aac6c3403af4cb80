"""The patches and transforms of Winograd's F(4x4, 3x3), for the x86 kernels."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import batched, product
from typing import NamedTuple

import torch
from torch import Tensor

from aris_kernels.cpu.language import Builder, Pointer, Value
from aris_kernels.cpu.launch import CACHE_LINE, LANES

OUTPUT_TILE_SIZE, POINTS = 4, 6
INPUT_SHIFTS, OUTPUT_SHIFTS = range(-1, POINTS - 1), range(OUTPUT_TILE_SIZE)
# The points are 0, ±A, ±B and infinity. These round several times less than the usual ±1 and ±2.
# The transforms below rely on A * B = 1.
A, B = 2 / 3, 3 / 2
FINITE_POINTS = 0, A, -A, B, -B
PREFETCH_PATCHES = 2

LineTransform = Callable[[Sequence[Value]], list[Value]]


def _build_weight_transform() -> Tensor:
    """Evaluate the taps at each point, and divide by the denominator of its Lagrange polynomial."""
    rows = [
        [
            point**power / math.prod(point - other for other in FINITE_POINTS if other != point)
            for power in range(3)
        ]
        for point in FINITE_POINTS
    ]
    matrix = torch.tensor([*rows, [0, 0, 1]], dtype=torch.float64, device="cpu")
    return torch.kron(matrix, matrix)


WEIGHT_TRANSFORM = _build_weight_transform()


def transform_inputs(line: Sequence[Value]) -> list[Value]:
    results = [line[0] + line[2] * -(A**2 + B**2) + line[4]]
    for point, other in (A, B), (B, A):
        even, odd = line[4] - line[2] * other**2, (line[3] - line[1] * other**2) * point
        results += even + odd, even - odd
    return [*results, line[1] + line[3] * -(A**2 + B**2) + line[5]]


def transform_outputs(line: Sequence[Value]) -> list[Value]:
    even, odd = (line[1] + line[2], line[3] + line[4]), (line[1] - line[2], line[3] - line[4])
    return [
        line[0] + even[0] + even[1],
        odd[0] * A + odd[1] * B,
        even[0] * A**2 + even[1] * B**2,
        line[5] + odd[0] * A**3 + odd[1] * B**3,
    ]


def transform_output_gradients(line: Sequence[Value]) -> list[Value]:
    """The transpose of `transform_outputs`."""
    results = [line[0]]
    for point in A, B:
        even, odd = line[0] + line[2] * point**2, (line[1] + line[3] * point**2) * point
        results += even + odd, even - odd
    return [*results, line[3]]


def transform_patch(
    transform: LineTransform, pointers: list[Pointer], lanes: int
) -> Iterator[Value]:
    """Transform both axes, which also transposes. Yielding a line at a time saves registers."""
    rows = batched(pointers, math.isqrt(len(pointers)))
    lines = [transform([pointer.load(lanes) for pointer in row]) for row in rows]
    for line in zip(*lines, strict=True):
        yield from transform(line)


def prefetch_rows(rows: list[Pointer], channel: Value, lanes: int, channel_count: int) -> None:
    """Fetch a later patch's pixels in these rows, a part in each iteration over the channels."""
    start = (channel + PREFETCH_PATCHES * channel_count) * OUTPUT_TILE_SIZE
    for row, offset in product(rows, range(0, lanes * OUTPUT_TILE_SIZE, CACHE_LINE)):
        (row + start + offset).prefetch()


def count_patches(batch_size: int, height: int, width: int) -> int:
    return batch_size * -(-height // OUTPUT_TILE_SIZE) * -(-width // OUTPUT_TILE_SIZE)


@cache
def get_constant(value: float, length: int) -> Tensor:
    return torch.full((length,), value, dtype=torch.float32, device="cpu")


class PatchGrid(NamedTuple):
    """The patches of a batch of images, in row-major order."""

    builder: Builder
    height: Value
    width: Value
    patch_count: Value  # later patches lie outside every image
    zeros: Pointer  # one pixel, which stands for those outside an image

    def locate_pixels(
        self, patch: Value, shifts: range, maps: Pointer, stride: Value | int, outside: Pointer
    ) -> list[Pointer]:
        """Return the pointers to a patch's pixels in `maps`, which has `stride` per pixel."""
        height, width, size = self.height, self.width, OUTPUT_TILE_SIZE
        bands, columns = (height + size - 1) // size, (width + size - 1) // size
        band = patch // columns
        top, left = band % bands * size, patch % columns * size
        first = maps + ((band // bands * height + top) * width + left) * stride
        has_row, has_column = (
            {shift: (start + shift >= 0) & (start + shift < length) for shift in shifts}
            for start, length in (
                (top, (patch < self.patch_count).select(height, -1)),
                (left, width),
            )
        )
        return [
            (has_row[y] & has_column[x]).select(first + (width * y + x) * stride, outside)
            for y, x in product(shifts, shifts)
        ]

    def store_transformed(
        self,
        transform: LineTransform,
        patch: Value,
        shifts: range,
        maps: Pointer,
        channel_count: int,
        target: Pointer,
        point_stride: int,
    ) -> None:
        """Write the channels of a patch's 36 points, `point_stride` elements apart."""
        pixels = self.locate_pixels(patch, shifts, maps, channel_count, self.zeros)
        for channel, lanes in self.builder.iterate_vectors(channel_count, LANES):
            prefetch_rows(pixels[-OUTPUT_TILE_SIZE :: -len(shifts)], channel, lanes, channel_count)
            points = transform_patch(transform, [pixel + channel for pixel in pixels], lanes)
            for point, value in enumerate(points):
                (target + channel + point * point_stride).store(value)
