"""PSNR and SSIM of float images in 0..255."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Values = NDArray[np.float64]

MAX_VALUE = 255
LUMA_WEIGHTS = np.array([65.481, 128.553, 24.966]) / MAX_VALUE  # BT.601, 16..235
# Wang et al. 2004.
SSIM_WINDOW_SIZE, SSIM_SIGMA = 11, 1.5
SSIM_CONSTANTS = (0.01 * MAX_VALUE) ** 2, (0.03 * MAX_VALUE) ** 2
# Identical images score 100 dB, so that a mean stays finite.
MIN_SQUARED_ERROR = MAX_VALUE**2 * 1e-10


def compute_luma(image: NDArray[np.uint8]) -> Values:
    """Return the BT.601 luma (height, width), in 16..235, of an RGB image (height, width, 3)."""
    return image @ LUMA_WEIGHTS + 16


def compute_psnr(image: Values, target: Values) -> float:
    """Return the PSNR in dB, at most 100, of two arrays of equal shape in 0..255."""
    return float(
        10 * np.log10(MAX_VALUE**2 / max(float(np.mean((image - target) ** 2)), MIN_SQUARED_ERROR))
    )


def compute_ssim(image: Values, target: Values) -> float:
    """Return the mean SSIM of two (height, width) or (height, width, channels) arrays in 0..255."""
    image_mean, target_mean = _apply_gaussian_window(image), _apply_gaussian_window(target)
    mean_product, mean_squares = image_mean * target_mean, image_mean**2 + target_mean**2
    covariance = _apply_gaussian_window(image * target) - mean_product
    variances = _apply_gaussian_window(image**2 + target**2) - mean_squares
    luminance = (2 * mean_product + SSIM_CONSTANTS[0]) / (mean_squares + SSIM_CONSTANTS[0])
    structure = (2 * covariance + SSIM_CONSTANTS[1]) / (variances + SSIM_CONSTANTS[1])
    return float(np.mean(luminance * structure))


def _apply_gaussian_window(values: Values) -> Values:
    weights = np.exp(
        -((np.arange(SSIM_WINDOW_SIZE) - SSIM_WINDOW_SIZE // 2) ** 2) / (2 * SSIM_SIGMA**2)
    )
    for axis in (0, 1):
        values = sliding_window_view(values, SSIM_WINDOW_SIZE, axis) @ (weights / weights.sum())
    return values
