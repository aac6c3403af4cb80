"""Sizes, positions and boxes."""

import numpy as np
import pytest
from PIL import Image

from aris_deploy import InputError
from aris_deploy.models.backbones.config import ConvConfig
from aris_deploy.models.config import ModelConfig
from aris_deploy.models.network import build_network
from aris_deploy.runtime.target import resolve_target
from support import (
    CUBIC_GLOBAL,
    FP32_LIMIT,
    compute_max_error,
    create_image,
    create_upscaler,
    load,
    record_calls,
)


@pytest.mark.parametrize(
    ("length", "scale", "expected"),
    [
        (5, 2.7, 14),
        (10, 1.15, 12),
        (5, 0.5, 3),
        (1, 2.5, 3),
        (3, 0.01, 1),
        (10, np.float32(1.15), 12),
    ],
)
def test_output_size_rounds_half_up(length, scale, expected):
    assert resolve_target((length, length), scale).shape == (expected, expected)


@pytest.mark.parametrize(
    ("shape", "request_", "expected"),
    [
        ((1, 1), {"scale": 2.7}, (3, 3)),
        ((1, 1), {"scale": 0.3}, (1, 1)),
        ((1, 1), {"size": (13, 2)}, (2, 13)),
        ((1, 60), {"scale": 1.5}, (2, 90)),
        ((23, 2), {"scale": 3}, (69, 6)),
        ((3, 2), {"scale": 9.1}, (27, 18)),
        ((50, 49), {"size": (131, 17)}, (17, 131)),
        ((50, 49), {"size": (1, 1)}, (1, 1)),
    ],
    ids=str,
)
def test_output_has_the_requested_size(small_model, shape, request_, expected):
    assert load(small_model)(create_image(*shape), **request_).shape == (*expected, 3)


def measure_ramp_shifts(upscaler, shape, size, box=None):
    """Return the interior output pixels' position errors, in input pixels, on a linear ramp."""
    height, width = shape
    left, top, right, bottom = box or (0, 0, width, height)
    ramp = np.zeros((height, width, 3), np.float32)
    ramp[..., 0] = (np.arange(width) + 0.5) / width
    ramp[..., 1] = (np.arange(height)[:, None] + 0.5) / height
    result = upscaler(ramp, size=size, box=box)
    x = left + (np.arange(size[0]) + 0.5) * (right - left) / size[0]
    y = top + (np.arange(size[1]) + 0.5) * (bottom - top) / size[1]
    inner = np.ix_((y > 8) & (y < height - 8), (x > 8) & (x < width - 8))
    return np.stack([result[..., 0] * width - x, result[..., 1] * height - y[:, None]], -1)[inner]


RAMP_CASES = pytest.mark.parametrize(
    ("size", "box"),
    [
        ((165, 143), None),
        ((122, 106), None),
        ((77, 201), None),
        ((150, 26), (0, 0, 61, 52)),
        ((97, 83), (10.3, 9.6, 41.2, 30.1)),
        ((131, 120), (20.5, 20.25, 30, 31)),
    ],
    ids=str,
)


@RAMP_CASES
def test_bundled_model_does_not_shift_a_ramp(size, box):
    shifts = measure_ramp_shifts(load(), (53, 61), size, box)
    assert np.abs(shifts.mean(axis=(0, 1))).max() < 0.02


@RAMP_CASES
@pytest.mark.parametrize(
    ("config", "options"),
    [
        (ModelConfig(ConvConfig(4, 1), scales=(2, 3)), {}),
        (CUBIC_GLOBAL, {}),
        (CUBIC_GLOBAL, {"tiling": "paper"}),
        (CUBIC_GLOBAL, {"direct": True}),
        (CUBIC_GLOBAL, {"direct": True, "tiling": "paper"}),
    ],
    ids=["local", "global", "paper", "direct", "direct-paper"],
)
def test_every_pipeline_preserves_pixel_positions(config, options, size, box):
    # An untrained network on this backbone is cubic interpolation, so any error is the pipeline's.
    if options.get("direct") and size == (131, 120):
        size = (41, 37)
    shifts = measure_ramp_shifts(
        create_upscaler(build_network(config), **options), (53, 61), size, box
    )
    assert np.abs(shifts).max() < 0.02


def test_downsampling_does_not_shift_a_ramp():
    assert np.abs(measure_ramp_shifts(load(), (53, 61), (41, 29)).mean(axis=(0, 1))).max() < 0.02


def test_downsampling_matches_pillow_bicubic(small_model):
    gray = create_image(90, 120)[..., 0]
    expected = np.asarray(Image.fromarray(gray).resize((37, 20), Image.BICUBIC)).clip(0, 1)
    result = load(small_model)(gray, size=(37, 20))
    assert compute_max_error(result[2:-2, 2:-2], expected[2:-2, 2:-2]) <= FP32_LIMIT


def test_mixed_scales_antialias_the_downsampled_axis():
    stripes = np.tile(np.float32([0.2, 0.8]), (8, 45))
    assert np.abs(load()(stripes, size=(19, 24))[:, 2:-2] - 0.5).max() < 0.02


def test_scale_of_one_is_identity(small_model):
    pixels = (create_image(20, 30) * 255).astype(np.uint8)
    assert np.array_equal(load(small_model)(pixels, 1), pixels)


@pytest.mark.parametrize(
    ("scale", "box", "corner"),
    [
        (3, (11, 7, 30, 22), (33, 21)),
        (2.7, (10, 30, 60, 50), (27, 81)),
        (2.7, (0, 0, 1, 1), (0, 0)),
        (1.5, (30.4, 20.2, 47.9, 41), (46, 30)),
        (0.5, (10, 20, 30, 50), (5, 10)),
    ],
    ids=str,
)
def test_box_with_scale_matches_crop_of_full_output(small_model, scale, box, corner):
    upscaler, pixels = load(small_model), create_image(50, 60)
    cropped, (left, top) = upscaler(pixels, scale, box=box), corner
    expected = upscaler(pixels, scale)[top : top + cropped.shape[0], left : left + cropped.shape[1]]
    assert compute_max_error(cropped, expected) <= FP32_LIMIT


@pytest.mark.parametrize("scale", [3, 11])
def test_box_with_size_matches_crop_of_full_output(small_model, scale):
    upscaler, pixels = load(small_model), create_image(12, 14)
    cropped = upscaler(pixels, size=(9 * scale, 4 * scale), box=(5, 3, 14, 7))
    expected = upscaler(pixels, scale)[3 * scale : 7 * scale, 5 * scale :]
    assert compute_max_error(cropped, expected) <= FP32_LIMIT


def test_box_uploads_only_its_source_region(small_model, monkeypatch):
    upscaler = load(small_model)
    uploads = record_calls(monkeypatch, upscaler.backend._transfers, "upload")
    upscaler(np.zeros((5000, 5000, 3), np.uint8), 2.7, box=(2000, 3000, 2010, 3010))
    ((region,),) = uploads
    # Two tiles a stride apart; or the box, with the halo and the plugin's taps on each side.
    max_source_size = (
        72 if small_model.stem == "global" else 10 + 2 * (upscaler.backend.config.backbone.halo + 2)
    )
    assert max(region.shape) <= max_source_size


def test_tiny_box_does_not_allocate_full_output():
    zoomed = load()(create_image(40, 40), size=(64, 64), box=(20, 20, 20.001, 20.001))
    assert zoomed.shape == (64, 64, 3)


@pytest.mark.parametrize(
    "request_",
    [
        {},
        {"scale": 2, "size": (4, 4)},
        *({"scale": value} for value in (0, -1, float("nan"), float("inf"), 1e7, "2", True)),
        *({"size": value} for value in ((0, 4), (4,), (4.5, 4), 4, "44", (10**9, 1))),
        *(
            {"scale": 2, "box": value}
            for value in ((0, 0, 9, 4), (2, 0, 2, 4), (-1, 0, 4, 4), (0, 0, 4), (0, 0, np.nan, 4))
        ),
    ],
    ids=str,
)
def test_resolve_target_rejects_invalid_request(request_):
    with pytest.raises(InputError):
        resolve_target((8, 8), **request_)
