"""The reconstruction as a composition of the smaller operations."""

import torch.nn.functional as F
from torch import Tensor

from aris_kernels.axis import Axis
from aris_kernels.chroma.reference import limit_chroma
from aris_kernels.cubic.reference import add_cubic


def reconstruct(
    detail: Tensor,
    images: Tensor,
    axes: tuple[Axis, Axis],
    crop: tuple[int, int],
    gain: float,
    chroma_limit: bool,
) -> Tensor:
    """Shuffle `detail` into pixels, limit its chroma, and add the cubic interpolation of `images`.

    Args:
        detail: (batch, rows, columns, channels). The first 12 channels hold 2x2 RGB pixels.
        images: (batch, 3, height, width) in float32 and 0..1.
        axes: The positions of the output's rows and columns on `images`.
        crop: The row and column of the shuffled detail at which the output begins.
        gain: Multiplies the detail.
        chroma_limit: Whether to apply `limit_chroma`.
    """
    rows, columns = (axis.to_positions(images.device) for axis in axes)
    pixels = F.pixel_shuffle(detail[..., :12].movedim(-1, 1).float(), 2) * gain
    pixels = pixels.narrow(2, crop[0], axes[0].length).narrow(3, crop[1], axes[1].length)
    if chroma_limit:
        pixels = limit_chroma(pixels, images, rows, columns)
    return add_cubic(pixels, images, rows, columns)
