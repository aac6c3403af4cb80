"""The value range and the strides with which kernels read and write images."""

import torch
from torch import Tensor


def get_max_value(dtype: torch.dtype) -> float:
    """Return the maximum pixel value of `dtype`."""
    return 1.0 if dtype.is_floating_point else float(torch.iinfo(dtype).max)


def get_rgb_strides(images: Tensor) -> tuple[int, ...]:
    """Return the strides of (batch, 1 or 3, height, width) images, with gray read as RGB."""
    return images.expand(-1, 3, -1, -1).stride()
