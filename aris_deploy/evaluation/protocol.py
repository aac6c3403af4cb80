"""The paper's protocol: downsample as MATLAB does, upscale, and score without the border."""

import math
from collections.abc import Callable, Iterable
from fractions import Fraction
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from aris_deploy.core.errors import InputError
from aris_deploy.core.geometry import AxisGrid, round_half_up
from aris_deploy.core.resampling import resample_axis
from aris_deploy.evaluation.metrics import (
    SSIM_WINDOW_SIZE,
    compute_luma,
    compute_psnr,
)
from aris_deploy.images.conversion import convert_dtype
from aris_deploy.images.discovery import find_image_files
from aris_deploy.images.reading import read_image

Pixels = NDArray[np.uint8]  # (height, width, 3)
# DIV2K is scored in RGB, and excludes this many more pixels at each border.
RGB_EXTRA_BORDER = 6


def get_border(scale: float, rgb: bool) -> int:
    """Return the number of pixels at each border that are not scored."""
    return math.ceil(scale) + RGB_EXTRA_BORDER * rgb


class Resize(Protocol):
    """Resizes uint8 RGB to `size`, which is (width, height)."""

    def __call__(self, image: Pixels, /, *, size: tuple[int, int]) -> Pixels: ...


class EvaluationSample(NamedTuple):
    """An upscaled image and its target, both (height, width, 3), and the scale factor."""

    result: Pixels
    target: Pixels
    scale: float

    def compute_score(self, metric: Callable[..., float], rgb: bool = False) -> float:
        """Return `metric(result, target)` without the border, on luma unless `rgb` is set."""
        border = get_border(self.scale, rgb)
        height, width = self.target.shape[:2]
        if min(height, width) < (min_length := 2 * border + SSIM_WINDOW_SIZE):
            raise InputError(
                f"a {width}x{height} target is too small to score at x{self.scale:g}: "
                f"each side must be at least {min_length} pixels"
            )
        crops = (image[border:-border, border:-border] for image in (self.result, self.target))
        return metric(*(crop.astype(np.float64) if rgb else compute_luma(crop) for crop in crops))


def read_rgb(path: Path) -> Pixels:
    """Return the first page of the file at `path` as (height, width, 3) uint8, without alpha."""
    try:
        pixels = read_image(path).pages[0].pixels
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    pixels = pixels[..., :3] if pixels.shape[2] > 2 else pixels[..., :1].repeat(3, axis=2)
    return pixels if pixels.dtype == np.uint8 else convert_dtype(pixels, "uint8")


def read_directory(directory: Path) -> list[Pixels]:
    """Return every image under `directory` as (height, width, 3) uint8, sorted by path."""
    return [read_rgb(path) for path in find_image_files(directory)]


def matlab_downsample(image: Pixels, /, *, size: tuple[int, int]) -> Pixels:
    """Return `image` resized to `size`, (width, height), as by MATLAB's bicubic `imresize`.

    The vertical pass runs first, and each pass rounds to 8 bits.
    """
    planes = image.transpose(2, 0, 1).astype(np.float64)
    for axis, length in ((-2, size[1]), (-1, size[0])):
        axis_grid = AxisGrid.from_lengths(planes.shape[axis], length)
        planes = resample_axis(np, planes, axis, axis_grid, range(length))
        planes = np.floor(planes + 0.5).clip(0, 255)
    return planes.transpose(1, 2, 0).astype(np.uint8)


def create_pair(
    image: Pixels, scale: float, downsample: Resize = matlab_downsample
) -> tuple[Pixels, Pixels]:
    """Return an input and its target, which is `image` cropped at the bottom and right to fit."""
    factor = Fraction(str(scale))
    height, width = (max(int(length / factor), 1) for length in image.shape[:2])
    target = image[: round_half_up(height * factor), : round_half_up(width * factor)]
    return downsample(target, size=(width, height)), target


def compute_mean_psnr(
    upscale: Resize, images: Iterable[Pixels], scale: float, downsample: Resize = matlab_downsample
) -> float:
    """Return the mean luma PSNR in dB of `images`, each downsampled by `scale` and upscaled."""
    pairs = (create_pair(image, scale, downsample) for image in images)
    samples = (
        EvaluationSample(upscale(source, size=(target.shape[1], len(target))), target, scale)
        for source, target in pairs
    )
    return fmean(sample.compute_score(compute_psnr) for sample in samples)
