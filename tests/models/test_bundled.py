"""The size, cost and output quality of the bundled models."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

from aris_deploy.core.geometry import AxisGrid
from aris_deploy.evaluation.baselines import lanczos
from aris_deploy.evaluation.degradations import parse_degradation
from aris_deploy.evaluation.protocol import compute_mean_psnr, matlab_downsample, read_directory
from aris_deploy.images.sample import draw_sample
from aris_deploy.models import BUNDLED_MODELS
from aris_deploy.models.checkpoint import load_network
from support import (
    CPU,
    DEVICE,
    FP32_LIMIT,
    compute_max_error,
    compute_psnr,
    draw_dots,
    draw_line_art,
    load,
)


@pytest.fixture(scope="module")
def set5(shared):
    return read_directory(shared / "data/test/Set5")


def test_bundled_files_total_at_most_11_mb():
    assert sum(path.stat().st_size for path in BUNDLED_MODELS.values()) <= 11_000_000


def count_flops(model, scale):
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        load_network(model)(
            torch.zeros(1, 3, 128, 128), (AxisGrid.from_lengths(128, 128 * scale),) * 2
        )
    return counter.get_total_flops()


def test_default_model_at_x4_takes_at_most_40_gflop():
    assert 10e9 < count_flops("default", 4) <= 40e9


def test_fast_takes_at_most_an_eighth_of_the_default_models_flops():
    assert count_flops("fast", 2) <= count_flops("default", 2) / 8


@pytest.mark.parametrize("request_", [{"scale": 2.7}, {"size": (81, 131)}, {"scale": 9}], ids=str)
def test_consistent_option_reduces_downsampling_error(request_):
    low_resolution = np.asarray(draw_sample((36, 30)))

    def compute_error(**options):
        return np.abs(
            matlab_downsample(load(**options)(low_resolution, **request_), size=(36, 30))
            - low_resolution.astype(int)
        ).mean()

    assert compute_error(consistent=True) < 0.8 * compute_error()


@pytest.mark.parametrize(
    ("model", "min_psnr"), [("default", 31.85), ("classical", 31.99), ("fast", 31.0)]
)
def test_set5_at_x4_does_not_regress(set5, model, min_psnr):
    assert compute_mean_psnr(load(model), set5, 4) >= min_psnr


@pytest.mark.parametrize("model", BUNDLED_MODELS)
def test_half_precision_keeps_the_score(set5, model):
    images = set5 if DEVICE != CPU else set5[1:3]  # a CPU emulates half precision
    expected = compute_mean_psnr(load(model), images, 4)
    for precision in ("fp16", "bf16"):
        actual = compute_mean_psnr(load(model, precision=precision), images, 4)
        assert actual == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("degradation", ["jpeg:50", "webp:75", "aliased", "noise:5"])
def test_degraded_input_beats_lanczos(set5, degradation):
    methods = {"Lanczos": lanczos, "default": load(), "fast": load("fast")}
    scores = {
        name: compute_mean_psnr(upscale, set5[1:4], 3, parse_degradation(degradation))
        for name, upscale in methods.items()
    }
    assert scores["default"] >= scores["Lanczos"] + 0.4
    assert scores["fast"] > scores["Lanczos"]


@pytest.mark.parametrize("model", BUNDLED_MODELS)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_gray_line_art_stays_gray_beside_color(model, precision):
    image = draw_line_art()
    result = load(model, precision=precision)(image, 4)
    gray = result[:, : 4 * 26]
    assert (gray == gray[..., :1]).all()
    assert np.ptp(result[:, -8:], axis=2).max() > 0.5


@pytest.mark.parametrize("model", BUNDLED_MODELS)
@pytest.mark.parametrize("backend", ["reference", "torch"])
def test_box_of_isolated_dots_equals_the_whole_result(model, backend):
    """At x6, every third query lies exactly on a pixel."""
    upscaler, image = load(model, backend=backend), draw_dots()
    expected = upscaler(image, 6)[42:174, 66:186]
    assert compute_max_error(upscaler(image, 6, box=(11, 7, 31, 29)), expected) <= FP32_LIMIT


@pytest.mark.parametrize("scale", [1.3, 2, 2.7, 4, 7.5])
def test_sample_psnr_exceeds_bicubic(scale):
    low_resolution, target = (
        draw_sample((120, 80)),
        draw_sample((round(120 * scale), round(80 * scale))),
    )

    def score_image(image):
        return compute_psnr(np.asarray(image) / 255, np.asarray(target) / 255)

    assert (
        score_image(load()(low_resolution, scale))
        > score_image(low_resolution.resize(target.size, Image.BICUBIC)) + 1
    )


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_constant_color_stays_constant(precision):
    color = np.array([201, 3, 97], np.uint8)
    assert (load(precision=precision)(np.tile(color, (9, 7, 1)), 3.3) == color).all()


@pytest.mark.parametrize("scale", [2, 3.5, 8])
def test_checkerboard_does_not_overshoot(scale):
    board = (100 + 60 * (np.indices((24, 24, 1)).sum(0) % 2)).repeat(3, 2).astype(np.uint8)
    # At the mirrored border, plain cubic interpolation overshoots too.
    margin = round(2 * scale)
    result = load()(board, scale)[margin:-margin, margin:-margin]
    assert 95 <= result.min() < result.max() <= 165
