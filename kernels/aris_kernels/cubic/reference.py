"""The PyTorch reference for bicubic upsampling (a = -0.5, symmetric padding)."""

import torch
from torch import Tensor

from aris_kernels.positions import Positions


def add_cubic(detail: Tensor, images: Tensor, rows: Positions, columns: Positions) -> Tensor:
    """Add the bicubic interpolation of `images` to `detail`.

    Args:
        detail: (batch, channels, rows, columns).
        images: (batch, channels, height, width).
        rows: The vertical positions of `detail`'s pixels on `images`.
        columns: The horizontal positions.

    Returns:
        The sum, shaped like `detail`.
    """
    # Whole rows are gathered much faster than columns, so the first pass runs transposed.
    resampled_columns = _resample_rows(images.flatten(0, 1).mT.contiguous(), columns)
    return detail + _resample_rows(resampled_columns.mT.contiguous(), rows).reshape(detail.shape)


def compute_cubic_taps(positions: Positions, length: int) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Return the four source indices and weights of each position, along the first axis."""
    fraction = positions.fraction
    complement = 1 - fraction
    weights = (
        -0.5 * fraction * complement * complement,
        complement * (1 + fraction - 1.5 * fraction * fraction),
        fraction * (1 + complement - 1.5 * complement * complement),
        -0.5 * complement * fraction * fraction,
    )
    shifts = torch.arange(-1, 3, device=fraction.device).view(4, *(1,) * fraction.ndim)
    taps = positions.floor_index.long() + shifts
    wrapped = torch.maximum(taps, -1 - taps) % (2 * length)
    return torch.minimum(wrapped, 2 * length - 1 - wrapped), weights


def _resample_rows(planes: Tensor, positions: Positions) -> Tensor:
    taps, weights = compute_cubic_taps(positions, planes.shape[1])
    result = planes.index_select(1, taps[0]).mul_(weights[0][:, None])
    for tap in (1, 2, 3):
        result.addcmul_(planes.index_select(1, taps[tap]), weights[tap][:, None])
    return result
