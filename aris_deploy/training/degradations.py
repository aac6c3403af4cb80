"""Downsampling kernels, noise, JPEG and dither, as tensor operations with static shapes.

Images are (crops, 3, height, width) in 0..255.
"""

import io
import math

import torch
import torch.nn.functional as F
from PIL import Image, JpegImagePlugin
from torch import Tensor

from aris_deploy.training.randomness import BatchRandom

# The minimum and maximum quantization step of a dithered crop, in gray levels.
DITHER_STEP_RANGE = 24, 96
CHROMA_SUBSAMPLING_FRACTION = 0.75
JPEG_BLOCK_SIZE, JPEG_MCU_SIZE = 8, 16
RGB_TO_YCBCR = (0.299, 0.587, 0.114), (-0.168736, -0.331264, 0.5), (0.5, -0.418688, -0.081312)


def evaluate_cubic(distance: Tensor) -> Tensor:
    """Return Keys's kernel with a = -0.5, at `distance` >= 0."""
    inner = (1.5 * distance - 2.5) * distance**2 + 1
    outer = ((-0.5 * distance + 2.5) * distance - 4) * distance + 2
    return torch.where(distance <= 1, inner, torch.where(distance < 2, outer, 0.0))


def evaluate_random_kernel(offset: Tensor, scale: Tensor, random: BatchRandom) -> Tensor:
    """Return each crop's Gaussian, box, Lanczos or aliasing kernel, not normalized.

    Args:
        offset: (crops, 2, outputs, inputs): from output to input centers, in output pixels.
        scale: (crops, 2, 1, 1): input pixels per output pixel.
        random: The source of each crop's kernel and its width.
    """
    distance = offset.abs()
    # Wider Gaussians are hard to tell from soft content, and cost accuracy on sharp inputs.
    sigma = (0.26 + 0.16 * random.draw_uniform(1, 1, 1)) * (1 - 0.5 / scale**2).clamp(
        min=0.5
    ).sqrt()
    triangle_radius = 0.55 + (scale - 0.55).clamp(min=0) * random.draw_uniform(1, 1, 1) ** 2
    kernels_by_cumulative_probability = (
        (0.18, torch.exp(-0.5 * (distance / sigma) ** 2)),
        (0.52, (0.5 * scale + 0.5 - distance * scale).clamp(0, 1)),
        (0.70, distance.sinc() * (distance / 3).sinc() * (distance < 3)),
    )
    choice, result = random.draw_uniform(1, 1, 1), (1 - distance * scale / triangle_radius).relu()
    for probability, kernel in reversed(kernels_by_cumulative_probability):
        result = torch.where(choice < probability, kernel, result)
    return result


def evaluate_nearest_kernel(offset: Tensor, scale: Tensor, random: BatchRandom) -> Tensor:
    """Return 1 at each output's nearest input, for the arguments of `evaluate_random_kernel`."""
    # Libraries break a tie in either direction, but in the same one on both axes.
    tie_break = 0.01 * (random.draw_uniform(1, 1, 1).round() - 0.5)
    distance = (offset * scale + tie_break).abs()
    return (distance == distance.amin(-1, True)).float()


def add_noise(images: Tensor, max_sigma: float, random: BatchRandom) -> Tensor:
    """Add Gaussian noise, which ranges from independent to equal in the three channels."""
    color, gray = (random.draw_normal(channels, *images.shape[2:]) for channels in (3, 1))
    noise = color.lerp(gray, random.draw_uniform(1, 1, 1))
    return (images + max_sigma * random.draw_uniform(1, 1, 1) ** 2 * noise).round().clamp(0, 255)


def apply_dither(images: Tensor, random: BatchRandom) -> Tensor:
    """Quantize to a few levels, with thresholds that have a period of 2, of 4 or none."""
    length, (min_step, max_step) = images.shape[-1], DITHER_STEP_RANGE
    step = min_step + (max_step - min_step) * random.draw_uniform(1, 1, 1)
    thresholds = random.draw_uniform(3, length, length)
    thresholds = random.choose(0.5, thresholds[:, :1], thresholds)
    for axis in (2, 3):
        indices = torch.arange(length, device=images.device)
        for period in (4, 2):
            thresholds = random.choose(
                0.5, thresholds.index_select(axis, indices % period), thresholds
            )
    return (images / step + thresholds).floor() * step


class JpegCodec:
    """The lossy steps of baseline JPEG, with libjpeg's quantization tables."""

    def __init__(self, device: torch.device) -> None:
        index = torch.arange(JPEG_BLOCK_SIZE)
        basis = torch.cos((index + 0.5) * index[:, None] * math.pi / JPEG_BLOCK_SIZE)
        basis = F.normalize(basis, dim=1)
        self._dct = torch.kron(basis, basis).to(device)
        Image.new("RGB", (1, 1)).save(file := io.BytesIO(), "JPEG", quality=50)
        tables = JpegImagePlugin.JpegImageFile(io.BytesIO(file.getvalue())).quantization
        self._tables = torch.tensor([tables[0], tables[1]], device=device).float()
        self._to_ycbcr = torch.tensor(RGB_TO_YCBCR).to(device)
        self._to_rgb = torch.tensor(RGB_TO_YCBCR).inverse().to(device)

    def compress(self, images: Tensor, quality: Tensor, random: BatchRandom) -> Tensor:
        """Return square `images` as decoded after compression at `quality`, of shape (crops,).

        The block grid has a random offset, so that a network cannot locate it from the border.
        """
        length, device = images.shape[-1], images.device
        shift = (random.draw_uniform(2, 1) * JPEG_MCU_SIZE).long()
        padded_length = (math.ceil(length / JPEG_MCU_SIZE) + 1) * JPEG_MCU_SIZE
        indices = (torch.arange(padded_length, device=device) - shift).clamp(0, length - 1)
        planes = self._convert_color(_gather_pixels(images, indices) - 128, self._to_ycbcr)
        luma, chroma = planes[:, :1], planes[:, 1:]
        subsampled = self._quantize_blocks(F.avg_pool2d(chroma, 2), self._tables[1], quality)
        chroma = random.choose(
            CHROMA_SUBSAMPLING_FRACTION,
            F.interpolate(subsampled, scale_factor=2, mode="bilinear"),
            self._quantize_blocks(chroma, self._tables[1], quality),
        )
        planes = torch.cat([self._quantize_blocks(luma, self._tables[0], quality), chroma], 1)
        planes = _gather_pixels(planes, torch.arange(length, device=device) + shift)
        return (self._convert_color(planes, self._to_rgb) + 128).round().clamp(0, 255)

    def _convert_color(self, planes: Tensor, matrix: Tensor) -> Tensor:
        return (planes[:, None] * matrix[..., None, None]).sum(2)

    def _quantize_blocks(self, planes: Tensor, table: Tensor, quality: Tensor) -> Tensor:
        factor = torch.where(quality < 50, 50 / quality, 2 - quality / 50)
        steps = (table * factor[:, None]).round().clamp(1, 255)[:, None, None, None]
        size = JPEG_BLOCK_SIZE
        blocks = planes.round().unfold(2, size, size).unfold(3, size, size).flatten(4)
        blocks = ((blocks @ self._dct.T / steps).round() * steps) @ self._dct
        return blocks.unflatten(4, (size, size)).transpose(3, 4).reshape(planes.shape).round()


def _gather_pixels(images: Tensor, indices: Tensor) -> Tensor:
    """`indices` is (crops, 2, length): each crop's rows and columns."""
    rows = images.take_along_dim(indices[:, 0, None, :, None], 2)
    return rows.take_along_dim(indices[:, 1, None, None, :], 3)
