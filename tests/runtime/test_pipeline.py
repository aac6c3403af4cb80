"""The scales that a pipeline decodes, and the positions of tiles."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aris_deploy import InputError
from aris_deploy.models.config import ModelConfig
from aris_deploy.models.seeded import create_seeded_network
from aris_deploy.runtime.pipeline import PipelineBuilder
from aris_deploy.runtime.stages import Resampling
from aris_deploy.runtime.target import resolve_target
from aris_deploy.runtime.tiling import Tiling
from support import (
    FP32_LIMIT,
    SMALL_GLOBAL,
    compute_max_error,
    create_image,
    create_upscaler,
    get_tile_grids,
    load,
    to_batch,
)

deterministic = settings(derandomize=True, deadline=None, max_examples=300, database=None)


def build_pipeline(config, shape=(80, 80), tiling="auto", direct=False, **request):
    target = resolve_target(shape, **request)
    return PipelineBuilder(config.spec, tiling, direct).build(shape, target.grids)


def describe_stages(pipeline):
    return [
        "resample" if isinstance(stage, Resampling) else stage.get_scale(0) for stage in pipeline
    ]


@pytest.mark.parametrize(
    ("config", "options", "expected"),
    [
        (SMALL_GLOBAL, {"scale": 4}, [4]),
        (SMALL_GLOBAL, {"scale": 1.1}, [2, "resample"]),
        (SMALL_GLOBAL, {"scale": 2.7}, [3, "resample"]),
        (SMALL_GLOBAL, {"scale": 5}, [6, "resample"]),
        (SMALL_GLOBAL, {"size": (320, 100)}, [4, "resample"]),
        (SMALL_GLOBAL, {"scale": 16}, [2, 8]),
        (SMALL_GLOBAL, {"scale": 30}, [4, 8, "resample"]),
        (SMALL_GLOBAL, {"scale": 0.5}, ["resample"]),
        (SMALL_GLOBAL, {"scale": 16, "direct": True}, [16]),
        (SMALL_GLOBAL, {"scale": 2.5, "direct": True}, [2.5]),
        (SMALL_GLOBAL, {"scale": 2.7, "direct": True}, [2.75, "resample"]),
        (ModelConfig(), {"scale": 2.7}, [Fraction("2.7")]),
        (ModelConfig(), {"size": (20, 240)}, ["resample", 3]),
        (ModelConfig(), {"scale": 9}, [3, 3]),
        (ModelConfig(), {"scale": 30}, [3.75, 8]),
        (ModelConfig(), {"scale": 20, "direct": True}, [20]),
        (ModelConfig(scales=(2, 4)), {"scale": 1.5}, [2, "resample"]),
    ],
)
def test_only_trained_scales_are_decoded_unless_direct(config, options, expected):
    assert describe_stages(build_pipeline(config, **options)) == expected


shapes = st.tuples(st.integers(1, 300), st.integers(1, 300))
sizes = st.tuples(st.integers(1, 5000), st.integers(1, 5000))


@deterministic
@given(shapes, sizes)
def test_local_passes_stay_in_the_trained_range(shape, size):
    for stage in build_pipeline(ModelConfig(), shape, size=size):
        min_scale, max_scale = (0, 1) if isinstance(stage, Resampling) else (1, 8)
        assert all(min_scale <= stage.get_scale(axis) <= max_scale for axis in (0, 1))


@deterministic
@given(
    st.sampled_from([ModelConfig(), SMALL_GLOBAL]),
    shapes,
    sizes,
    st.sampled_from(["auto", "paper"]),
    st.booleans(),
    st.data(),
)
def test_source_range_is_within_max_source_length(config, shape, size, tiling, direct, data):
    first = data.draw(st.integers(0, size[1] - 1))
    pixels = range(first, data.draw(st.integers(first + 1, size[1])))
    tiling = "auto" if config.spec.is_continuous else tiling
    for stage in reversed(build_pipeline(config, shape, tiling, direct, size=size)):
        bound, pixels = (
            stage.get_max_source_length(0, len(pixels)),
            stage.get_source_range(0, pixels),
        )
        assert 0 < len(pixels) <= bound
    assert 0 <= pixels.start < pixels.stop <= shape[0]


@deterministic
@given(st.integers(1, 200), st.integers(9, 40), st.data())
def test_default_tiling_covers_each_pixel_once_from_tile_centers(length, grid, data):
    tiling = Tiling(length, 48, 24, Fraction(grid, 8), 12)
    first = data.draw(st.integers(0, tiling.output_length - 1))
    pixels = range(first, data.draw(st.integers(first + 1, tiling.output_length)))
    spans = tiling.get_spans(pixels)
    assert [pixel for span in spans for pixel in span.valid] == list(pixels)
    for start, origin, valid in spans:
        assert origin == start * tiling.scale
        assert start == 0 or valid.start >= int((start + 12) * tiling.scale)
        assert start == tiling.last_start or valid.stop <= (start + 36) * tiling.scale


def test_paper_tiling_matches_released_tile_counts():
    def count_tiles(length):
        return len(Tiling(length, 48, 12, Fraction(4), 12).get_spans(range(4 * length)))

    assert (count_tiles(128) ** 2, count_tiles(510) * count_tiles(339)) == (64, 1040)


def test_default_tiling_uses_tile_centers_at_stride_24():
    network, pixels = create_seeded_network(SMALL_GLOBAL), create_image(100, 125)
    tile = (
        network(to_batch(pixels[24:72, 48:96]), get_tile_grids(16))[0].permute(1, 2, 0).clamp(0, 1)
    )
    result = create_upscaler(network)(pixels, 2)
    assert compute_max_error(result[72:120, 120:168], tile[24:72, 24:72]) <= FP32_LIMIT


def test_small_image_is_padded_to_a_tile_by_reflection():
    upscaler, pixels = create_upscaler(create_seeded_network(SMALL_GLOBAL)), create_image(7, 30)
    padded = np.pad(pixels, ((0, 41), (0, 18), (0, 0)), "symmetric")
    assert compute_max_error(upscaler(pixels, 2), upscaler(padded, 2)[:14, :60]) <= FP32_LIMIT


def test_paper_tiling_with_local_plugin_raises():
    with pytest.raises(InputError, match="global plugin"):
        load(tiling="paper")
