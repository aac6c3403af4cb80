import numpy as np
import pytest

from aris_deploy.evaluation.baselines import bicubic
from aris_deploy.evaluation.metrics import compute_ssim
from aris_deploy.evaluation.protocol import (
    compute_mean_psnr,
    matlab_downsample,
    read_directory,
)

# Table 1's Bicubic column, at x2, 3, 4, 6 and 8.
PAPER_BICUBIC_PSNR = {
    "Set5": [33.97, 30.63, 28.63, 26.09, 24.52],
    "Set14": [30.55, 27.79, 26.21, 24.44, 23.28],
    "B100": [29.73, 27.31, 26.04, 24.61, 23.73],
}


@pytest.mark.parametrize("name", PAPER_BICUBIC_PSNR)
def test_bicubic_psnr_matches_paper(shared, name):
    images = read_directory(shared / "data/test" / name)
    scores = [compute_mean_psnr(bicubic, images, scale) for scale in (2, 3, 4, 6, 8)]
    assert scores == pytest.approx(PAPER_BICUBIC_PSNR[name], abs=0.02)


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_downsampling_matches_matlab(shared, scale):
    directory = shared / "data/set5_matlab"
    low_resolution_images = read_directory(directory / f"LR_bicubic/X{scale}")
    for high_resolution, expected in zip(
        read_directory(directory / "HR"), low_resolution_images, strict=True
    ):
        height, width, _ = expected.shape
        actual = matlab_downsample(
            high_resolution[: height * scale, : width * scale], size=(width, height)
        )
        assert np.array_equal(actual, expected)


def test_ssim_matches_definition_for_one_window():
    first, second = np.random.default_rng(0).uniform(0, 255, (2, 11, 11))
    second = (first + second) / 3
    weights = np.exp(-(np.mgrid[-5:6, -5:6] ** 2).sum(0) / 4.5).ravel()
    x, y = (np.average(image.ravel(), weights=weights) for image in (first, second))
    (xx, xy), (_, yy) = np.cov(first.ravel(), second.ravel(), aweights=weights, ddof=0)
    expected = (
        (2 * x * y + 6.5025) * (2 * xy + 58.5225) / (x * x + y * y + 6.5025) / (xx + yy + 58.5225)
    )
    assert compute_ssim(first, second) == pytest.approx(expected)
