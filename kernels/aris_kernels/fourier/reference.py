"""The PyTorch reference for the Fourier encoding.

The high bands are a hash of a coordinate's float32 bits, and trained weights depend on them, so
every rounding below is part of the definition.
"""

import torch
from torch import Tensor


def compute_cell_centers(grid_size: int) -> Tensor:
    """Return the float32 centers of `grid_size` cells in -1..1, without a fused multiply-add."""
    first = torch.tensor(-1 + 1 / grid_size, dtype=torch.float32)
    step = torch.tensor(2 / grid_size, dtype=torch.float32)
    return first + step * torch.arange(grid_size, dtype=torch.float32)


def fourier_codes(grid_size: int, bands: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the (grid_size^2, 4 * bands) positional encoding of a square grid, row-major.

    Band k holds sin(2^k y), sin(2^k x), cos(2^k y), cos(2^k x).
    """
    return build_grid_encoding(compute_sin_cos_table(grid_size, bands).to(device, dtype))


def compute_sin_cos_table(grid_size: int, bands: int) -> Tensor:
    """Return the (grid_size, bands, 2) sines and cosines along one axis."""
    frequencies = torch.tensor([2.0**band for band in range(bands)], dtype=torch.float64)
    angles = compute_cell_centers(grid_size).double()[:, None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], dim=-1).float()


def build_grid_encoding(sin_cos_table: Tensor) -> Tensor:
    """Expand the result of `compute_sin_cos_table` to that of `fourier_codes`."""
    grid_size, bands, _ = sin_cos_table.shape
    y_table, x_table = (
        sin_cos_table[:, None].expand(-1, grid_size, -1, -1),
        sin_cos_table.expand(grid_size, -1, -1, -1),
    )
    return torch.stack([y_table, x_table], dim=-1).view(grid_size * grid_size, 4 * bands)
