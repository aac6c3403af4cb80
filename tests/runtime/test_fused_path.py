"""The local models' fused path through the public API, against the reference backend."""

import logging

import numpy as np
import pytest
import torch

from aris_deploy.models.backbones.config import ConvConfig
from aris_deploy.models.config import ModelConfig
from aris_deploy.models.families.local.config import PADDED_CHANNELS, LocalConfig
from aris_deploy.models.seeded import create_seeded_network
from aris_kernels.launch import MIN_DOT_SIZE
from support import (
    CPU,
    DEVICE,
    FP32_LIMIT,
    MIN_PSNR,
    compute_max_error,
    compute_psnr,
    create_image,
    create_upscaler,
    find_min_budget,
    needs_triton,
    needs_x86,
    record_calls,
)

pytestmark = needs_triton

# The interpreter runs the fused kernels in fp32 too, where the limit is much tighter.
PRECISION = "fp32" if DEVICE == CPU else "fp16"
NETWORK = create_seeded_network(
    ModelConfig(ConvConfig(16, 1, chroma_limit=True), LocalConfig(2, 16, 32))
)
IMAGE = 0.5 + (create_image(7, 9) - 0.5) / 4


@pytest.fixture(params=["triton", pytest.param("x86", marks=needs_x86)])
def create_fused_upscaler(request):
    def create(**options):
        if request.param == "triton":
            upscaler = create_upscaler(NETWORK, "triton", PRECISION, **options)
        else:
            upscaler = create_upscaler(NETWORK, "auto", "auto", "cpu", **options)
        assert upscaler.backend.capabilities.has_fused_path
        return upscaler

    return create


def assert_matches_reference(upscaler, image, options=(), **request):
    actual = upscaler(image, **request)
    expected = create_upscaler(NETWORK, "reference", **dict(options))(image, **request)
    assert upscaler.latest_backend is upscaler.backend
    assert (type(actual), actual.dtype, actual.shape) == (
        type(expected),
        expected.dtype,
        expected.shape,
    )
    if actual.dtype in (np.uint8, torch.uint8):
        assert np.abs(np.asarray(actual, int) - np.asarray(expected, int)).max() <= 1
        return
    max_value = 65535 if actual.dtype == np.uint16 else 1
    actual, expected = (np.asarray(array, np.float64) / max_value for array in (actual, expected))
    if upscaler.backend.precision == "fp32":
        assert compute_max_error(actual, expected) <= FP32_LIMIT
    else:
        assert compute_psnr(actual, expected) >= MIN_PSNR[PRECISION]


def make_read_only(image):
    image.flags.writeable = False
    return image


@pytest.mark.parametrize(
    "image",
    [
        pytest.param(make_read_only((IMAGE * 255).astype(np.uint8)), id="read-only uint8"),
        pytest.param((IMAGE * 65535).astype(">u2"), id="big-endian uint16"),
        pytest.param(IMAGE.astype(np.float64)[::-1, ::2], id="reversed float64"),
        pytest.param(IMAGE[..., 0], id="gray"),
        pytest.param(np.dstack([IMAGE, IMAGE[..., 1]]), id="alpha"),
        pytest.param(torch.tensor(IMAGE).permute(2, 0, 1).contiguous(), id="planar tensor"),
        pytest.param(IMAGE[:1, :1], id="one pixel"),
    ],
)
def test_every_image_type_matches_reference(create_fused_upscaler, image):
    assert_matches_reference(create_fused_upscaler(), image, scale=1.6)


@pytest.mark.parametrize(
    ("options", "request_"),
    [
        ({}, {"size": (9, 13)}),
        ({}, {"scale": 6, "box": (6.5, 4, 9, 6)}),
        ({}, {"size": (7, 5), "box": (0.25, 0.5, 3, 2)}),
        ({}, {"size": (5, 12)}),
        ({}, {"scale": 9, "box": (0, 0, 1, 1)}),
        ({"consistent": True}, {"scale": 1.5}),
    ],
    ids=str,
)
def test_every_pipeline_matches_reference(create_fused_upscaler, options, request_):
    assert_matches_reference(create_fused_upscaler(**options), IMAGE, options, **request_)


def test_batch_runs_in_one_call(create_fused_upscaler, monkeypatch):
    upscaler = create_fused_upscaler()
    calls = record_calls(monkeypatch, upscaler.backend, "run_fused")
    assert_matches_reference(upscaler, np.stack([IMAGE, IMAGE[::-1], 1 - IMAGE]), scale=1.3)
    assert [len(pixels) for pixels, *_ in calls] == [3]


def test_minimum_budget_splits_into_blocks_without_seams(create_fused_upscaler, monkeypatch):
    upscaler, image = create_fused_upscaler(), 0.5 + (create_image(3, 40) - 0.5) / 4
    upscaler.max_memory = find_min_budget(upscaler, image, 2.1)
    calls = record_calls(monkeypatch, upscaler.backend, "run_fused")
    checks = record_calls(monkeypatch, upscaler.backend._fused, "pop_non_finite")
    assert_matches_reference(upscaler, image, scale=2.1)
    assert (len(calls), len(checks)) == (3, 1)


def test_gray_rgb_stays_gray(create_fused_upscaler):
    result = create_fused_upscaler()(IMAGE[..., :1].repeat(3, axis=2), 2.2)
    assert (result == result[..., :1]).all()


def test_unsupported_width_falls_back_and_logs_the_reason(caplog):
    network = create_seeded_network(ModelConfig(ConvConfig(24, 1), LocalConfig(2, 16, 32)))
    with caplog.at_level(logging.WARNING):
        actual = create_upscaler(network, "triton", "fp16")(IMAGE, 1.5)
    assert "features is 24, not one of (16, 32, 64)" in caplog.text
    assert (
        compute_psnr(actual, create_upscaler(network, "reference")(IMAGE, 1.5)) >= MIN_PSNR["fp16"]
    )


def test_memory_model_padded_channels_match_kernels():
    assert PADDED_CHANNELS == MIN_DOT_SIZE
