"""The PyTorch reference for limiting predicted chroma to the input's local chroma range."""

import torch
import torch.nn.functional as F
from torch import Tensor

from aris_kernels.positions import Positions

# ITU-R BT.601. Green's weight is the remainder.
RED_LUMA, BLUE_LUMA = 0.299, 0.114


def compute_luma(images: Tensor) -> Tensor:
    """Return (batch, 1, height, width). In this form it equals a gray pixel's value exactly."""
    red, green, blue = images[:, :1], images[:, 1:2], images[:, 2:]
    return green + RED_LUMA * (red - green) + BLUE_LUMA * (blue - green)


def compute_chroma_range(images: Tensor) -> Tensor:
    """Return the largest range of a channel minus luma over 3x3, as (batch, 1, height, width)."""
    chroma = images - compute_luma(images)
    return (_compute_local_max(chroma) + _compute_local_max(-chroma)).amax(1, keepdim=True)


def _compute_local_max(maps: Tensor) -> Tensor:
    """On a CPU, this separable form takes a fraction of `max_pool2d`'s time."""
    padded = F.pad(maps, (1, 1, 1, 1), mode="replicate")
    rows = torch.maximum(torch.maximum(padded[:, :, :-2], padded[:, :, 1:-1]), padded[:, :, 2:])
    return torch.maximum(torch.maximum(rows[..., :-2], rows[..., 1:-1]), rows[..., 2:])


def limit_chroma(detail: Tensor, images: Tensor, rows: Positions, columns: Positions) -> Tensor:
    """Clamp the chroma of `detail` to plus or minus the interpolated chroma range of `images`.

    Args:
        detail: (batch, 3, len(rows), len(columns)).
        images: (batch, 3, height, width).
        rows: The vertical positions of `detail`'s pixels on `images`.
        columns: The horizontal positions.
    """
    limit = _interpolate(_interpolate(compute_chroma_range(images), columns, 3), rows, 2)
    luma = compute_luma(detail)
    return luma + torch.minimum(torch.maximum(detail - luma, -limit), limit)


def _interpolate(maps: Tensor, positions: Positions, axis: int) -> Tensor:
    index, last = positions.floor_index.long(), maps.shape[axis] - 1
    lower, upper = (maps.index_select(axis, (index + shift).clamp(0, last)) for shift in (0, 1))
    fraction = positions.fraction[:, None] if axis == 2 else positions.fraction
    return lower + fraction * (upper - lower)
