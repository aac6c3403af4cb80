"""Upscalers without training. Each resizes uint8 RGB to `size`, which is (width, height)."""

from collections.abc import Sequence
from fractions import Fraction
from functools import partial

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from aris_deploy.core.geometry import AxisGrid, SamplingGrid, create_grids
from aris_deploy.core.resampling import resample_axis
from aris_deploy.evaluation.degradations import Size, resize
from aris_deploy.evaluation.metrics import LUMA_WEIGHTS
from aris_deploy.evaluation.protocol import Pixels, Resize

Planes = NDArray[np.float32]  # (..., height, width)

BACKPROJECTION_STEPS = 10
# Pulls NEDI's weights toward bilinear where a window has little contrast, in squared gray levels.
NEDI_REGULARIZATION = 100
NEDI_PADDING = 8
DIAGONAL_OFFSETS = (-1, -1), (-1, 1), (1, -1), (1, 1)
AXIAL_OFFSETS = (-1, 0), (1, 0), (0, -1), (0, 1)


def bicubic(image: Pixels, /, *, size: Size) -> Pixels:
    """The paper's baseline: PyTorch's, with a = -0.75."""
    import torch

    batch = torch.from_numpy(_to_planes(image))[None]
    return _to_pixels(torch.nn.functional.interpolate(batch, size[::-1], mode="bicubic")[0].numpy())


lanczos = partial(resize, method=Image.Resampling.LANCZOS)


def backprojection(image: Pixels, /, *, size: Size) -> Pixels:
    """Irani and Peleg 1991: repeat output += upsample(input - downsample(output))."""
    planes = _to_planes(image)
    up, down = create_grids(image.shape, size[::-1]), create_grids(size[::-1], image.shape)
    output = _resample(planes, up)
    for _ in range(BACKPROJECTION_STEPS):
        output += _resample(planes - _resample(output, down), up)
    return _to_pixels(output)


def nedi(image: Pixels, /, *, size: Size) -> Pixels:
    """New edge-directed interpolation (Li and Orchard 2001): double, then resample cubically."""
    planes, factor, grids = _to_planes(image), 1, create_grids(image.shape, size[::-1])
    while factor * min(grid.step for grid in grids) < 1:
        planes, factor = _double_along_edges(planes), 2 * factor
    # Doubling keeps the first pixel's center, not the image's corner.
    rows, columns = (
        AxisGrid(grid.length, grid.step * factor, Fraction(1 - factor, 2)) for grid in grids
    )
    return _to_pixels(_resample(planes, (rows, columns)))


def _double_along_edges(planes: Planes) -> Planes:
    """Fill in the pixels between four diagonal neighbors, then those between four axial ones."""
    padded = np.pad(planes, ((0, 0), *[(NEDI_PADDING,) * 2] * 2), "edge")
    result = padded.repeat(2, 1).repeat(2, 2)
    is_known = np.zeros(result.shape[1:], bool)
    is_known[::2, ::2] = True
    for offsets, parities, radius in (
        (DIAGONAL_OFFSETS, [(1, 1)], 7),
        (AXIAL_OFFSETS, [(0, 1), (1, 0)], 5),
    ):
        luma = np.tensordot(LUMA_WEIGHTS.astype(np.float32), result, 1)
        # The weights are fitted to the known pixels, whose neighbors are twice as far away.
        neighbors = _stack_neighbors(luma, offsets, 2)
        mean = neighbors.mean(0)
        neighbors = (neighbors - mean) * is_known
        products = neighbors[:, None] * np.concatenate([neighbors, [luma - mean]])
        colors = _stack_neighbors(result, offsets, 1)
        for row, column in parities:
            sums = np.moveaxis(_sum_windows(products, radius, row, column), (0, 1), (2, 3))
            covariance = sums[..., :4] + NEDI_REGULARIZATION * np.eye(4, dtype=np.float32)
            weights = np.moveaxis(np.linalg.solve(covariance, sums[..., 4:]), (2, 3), (0, 1))
            samples = colors[..., row::2, column::2]
            average = samples.mean(0)
            result[:, row::2, column::2] = average + (weights * (samples - average)).sum(0)
        is_known[1::2, 1::2] = True
    margin = 2 * NEDI_PADDING
    return result[:, margin:-margin, margin:-margin].clip(0, 255)


def _stack_neighbors(planes: Planes, offsets: Sequence[tuple[int, int]], distance: int) -> Planes:
    return np.stack(
        [np.roll(planes, np.multiply(offset, distance), (-2, -1)) for offset in offsets]
    )


def _sum_windows(planes: Planes, radius: int, row: int, column: int) -> Planes:
    """Sum square windows around every second pixel from (row, column)."""
    for first in (row, column):
        length = planes.shape[-2]
        padded = np.pad(planes, ((0, 0), (0, 0), (radius, radius), (0, 0)))
        shifts = range(first, first + 2 * radius + 1)
        planes = np.asarray(
            sum(padded[..., shift : shift + length - 1 : 2, :] for shift in shifts)
        ).mT
    return planes


def _resample(planes: Planes, grids: SamplingGrid) -> Planes:
    for axis, grid in zip((-2, -1), grids, strict=True):
        planes = resample_axis(np, planes, axis, grid, range(grid.length))
    return planes


def _to_planes(image: Pixels) -> Planes:
    return image.transpose(2, 0, 1).astype(np.float32)


def _to_pixels(planes: Planes) -> Pixels:
    return planes.transpose(1, 2, 0).round().clip(0, 255).astype(np.uint8)


BASELINES: dict[str, Resize] = {
    "bicubic": bicubic,
    "lanczos": lanczos,
    "nedi": nedi,
    "backprojection": backprojection,
}
