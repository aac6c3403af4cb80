"""The PyTorch reference for folding."""

import math

import torch
from torch import Tensor


def fold(tokens: Tensor, features: Tensor, top: int, left: int, output_size: int) -> Tensor:
    """Arrange patch tokens as a feature map, and add the nearest-neighbor resize of `features`.

    Args:
        tokens: (batch, rows, columns, channels * patch size^2), ordered (channel, row, column).
        features: (batch, tile size, tile size, channels).
        top: The row of the full output map at which the patches begin.
        left: The column at which they begin.
        output_size: The height and width of the full output map.

    Returns:
        (batch, rows * patch size, columns * patch size, channels).
    """
    batch, rows, columns, token_width = tokens.shape
    channels = features.shape[-1]
    patch_size = math.isqrt(token_width // channels)
    patches = tokens.reshape(batch, rows, columns, channels, patch_size, patch_size)
    folded = patches.permute(0, 1, 4, 2, 5, 3).reshape(batch, rows * patch_size, -1, channels)
    for axis, first, count in ((1, top, rows), (2, left, columns)):
        indices = first + torch.arange(count * patch_size, device=features.device)
        features = features.index_select(axis, indices * features.shape[axis] // output_size)
    return folded + features
