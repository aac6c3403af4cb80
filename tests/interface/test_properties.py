"""Properties that hold for every size, scale, memory budget and image mode."""

import math
from fractions import Fraction

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from aris_deploy.models.backbones.config import ConvConfig, SwinConfig
from aris_deploy.models.config import ModelConfig
from aris_deploy.models.families.global_.config import GlobalConfig
from aris_deploy.models.families.local.config import LocalConfig
from aris_deploy.models.seeded import create_seeded_network
from aris_deploy.runtime.tiling import create_backbone_tiling
from support import FP32_LIMIT, compute_max_error, create_upscaler, find_min_budget, load

deterministic = settings(derandomize=True, deadline=None, max_examples=40, database=None)
lengths, scales = st.integers(1, 40), st.integers(10, 600).map(lambda percent: percent / 100)

BUNDLED = load()
TINY_SWIN = SwinConfig(8, 8, 1, 2, 2, 4, 8, "direct")
NETWORKS = [
    create_seeded_network(ModelConfig(ConvConfig(8, 1), LocalConfig(2, 4, 8), (1, 4))),
    create_seeded_network(ModelConfig(TINY_SWIN, LocalConfig(2, 4, 8), (1, 4))),
    create_seeded_network(ModelConfig(ConvConfig(4, 1), GlobalConfig(24, 3, 1, 1, 2, 4), (2, 4))),
]


@deterministic
@given(
    st.sampled_from(NETWORKS),
    lengths,
    lengths,
    scales,
    st.integers(1, 4),
    st.booleans(),
    st.floats(1, 1.2),
)
def test_output_is_independent_of_memory_budget(
    network, height, width, scale, channels, consistent, budget_factor
):
    upscaler = create_upscaler(network, consistent=consistent)
    pixels = np.random.default_rng(0).uniform(0.45, 0.55, (height, width, channels)).astype("f4")
    expected = upscaler(pixels, scale)
    unrounded_lengths = (
        length * Fraction(str(scale)) + Fraction(1, 2) for length in (height, width)
    )
    assert expected.shape == (
        *(max(math.floor(length), 1) for length in unrounded_lengths),
        channels,
    )
    upscaler.max_memory = int(find_min_budget(upscaler, pixels, scale) * budget_factor)
    assert compute_max_error(upscaler(pixels, scale), expected) <= FP32_LIMIT


@deterministic
@given(
    st.sampled_from(["L", "LA", "RGB", "RGBA", "I;16", "F"]),
    lengths,
    lengths,
    scales,
    st.integers(1, 255),
)
def test_constant_image_preserves_mode_and_color(mode, height, width, scale, level):
    color = level / 256 if mode == "F" else (level,) * Image.getmodebands(mode)
    low_resolution = Image.new(mode, (width, height), color)
    high_resolution = BUNDLED(low_resolution, scale)
    assert high_resolution.mode == mode
    assert np.allclose(
        np.asarray(high_resolution), np.asarray(low_resolution)[0, 0], rtol=0, atol=1e-5
    )


@deterministic
@given(lengths, lengths, st.integers(1, 90), st.sampled_from([1, 2, 8]))
def test_size_with_one_dimension_preserves_aspect_ratio_to_nearest_multiple(
    height, width, requested_width, multiple
):
    shape = BUNDLED(
        np.zeros((height, width), np.uint8), size=(requested_width, None), multiple=multiple
    ).shape
    for length, ideal_length in zip(
        shape, (requested_width * height / width, requested_width), strict=True
    ):
        assert length % multiple == 0
        assert abs(length - max(ideal_length, multiple)) <= multiple / 2 + 1e-9


@settings(deterministic, max_examples=300)
@given(st.sampled_from([ConvConfig(), TINY_SWIN]), st.integers(1, 700), st.integers(10, 80))
def test_backbone_tiles_cover_each_pixel_once_outside_margins(backbone, length, tenths):
    spec = ModelConfig(backbone).spec
    tiling = create_backbone_tiling(spec, length, Fraction(tenths, 10))
    spans = tiling.get_spans(range(tiling.output_length))
    assert [pixel for span in spans for pixel in span.valid] == list(range(tiling.output_length))
    assert tiling.tile % backbone.size_step == 0
    for start, origin, valid_region in spans:
        assert tenths == 10 or (origin == start * tiling.scale and origin % 2 == 0)
        assert start == 0 or valid_region.start >= int((start + tiling.margin) * tiling.scale)
        valid_stop = start + tiling.tile - tiling.margin * (start != tiling.last_start)
        assert valid_region.stop <= math.ceil(valid_stop * tiling.scale)
