"""Cubic resampling (a = -0.5, symmetric padding, antialiased), for any array library."""

import math
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aris_deploy.core.geometry import AxisGrid, Region, SamplingGrid, reflect_indices

# The array API has no static types. A namespace is the module numpy, cupy or torch.
Array = Any
Namespace = Any


def get_device_kwargs(like: Array) -> dict[str, Any]:
    """Return the keywords that allocate on `like`'s device. CuPy uses its current device."""
    return {"device": like.device} if hasattr(like, "is_cuda") else {}


def get_cubic_radius(axis_grid: AxisGrid) -> Fraction:
    """Return the filter radius in source pixels. Downsampling scales it, for antialiasing."""
    return 2 * max(axis_grid.step, Fraction(1))


def _evaluate_cubic(distance: NDArray[np.float64]) -> NDArray[np.float64]:
    inner = (1.5 * distance - 2.5) * distance**2 + 1
    outer = ((-0.5 * distance + 2.5) * distance - 4) * distance + 2
    return np.where(distance <= 1, inner, np.where(distance < 2, outer, 0.0))


def resample_axis(
    xp: Namespace, source: Array, axis: int, axis_grid: AxisGrid, pixels: range
) -> Array:
    """Compute `pixels` of `axis_grid` along `axis`, which is -2 for rows or -1 for columns."""
    radius = float(get_cubic_radius(axis_grid))
    centers = axis_grid.get_centers(pixels)
    taps = np.floor(centers - radius) + 1 + np.arange(math.ceil(2 * radius))[:, None]
    weights = _evaluate_cubic(np.abs(taps - centers) * (2 / radius))
    weights /= weights.sum(axis=0)
    weights = weights[..., None] if axis == -2 else weights
    indices = xp.asarray(
        reflect_indices(taps.astype(np.int64), source.shape[axis]), **get_device_kwargs(source)
    )
    factors = xp.asarray(weights, dtype=source.dtype, **get_device_kwargs(source))

    def compute_term(tap: int) -> Array:
        gathered = source[..., indices[tap], :] if axis == -2 else source[..., indices[tap]]
        gathered *= factors[tap]
        return gathered

    result = compute_term(0)
    for tap in range(1, len(taps)):
        result += compute_term(tap)
    return result


def resample(xp: Namespace, source: Array, grids: SamplingGrid, region: Region) -> Array:
    """Resample both axes.

    Args:
        xp: The array library of `source`.
        source: (..., height, width), floating point.
        grids: The positions of the output's rows and columns on `source`.
        region: The output rows and columns to compute.

    Returns:
        (..., len(region[0]), len(region[1])), with the dtype of `source`.
    """
    # Gathering columns is slower than gathering rows, so it runs on the array with fewer rows.
    axes = (-1, -2) if len(region[0]) >= source.shape[-2] else (-2, -1)
    for axis in axes:
        source = resample_axis(xp, source, axis, grids[axis], region[axis])
    return source
