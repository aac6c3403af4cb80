"""The PyTorch reference for pixel differences."""

import torch
import torch.nn.functional as F
from torch import Tensor


def compute_differences(images: Tensor) -> Tensor:
    """Return the next row's and the next column's pixels minus each pixel.

    Args:
        images: (batch, 3, height, width).

    Returns:
        (batch, 6, height, width), zero where the neighbor is outside the image.
    """
    padded = F.pad(images, (0, 1, 0, 1), mode="replicate")
    return torch.cat([padded[:, :, 1:, :-1] - images, padded[:, :, :-1, 1:] - images], dim=1)
