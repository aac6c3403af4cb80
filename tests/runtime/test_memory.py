"""Memory budgets: enforcement, invariance of the output, and out-of-memory recovery."""

import itertools
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import aris_deploy
from allocations import measure_peak_allocation
from aris_deploy.core.geometry import AxisGrid
from aris_deploy.models.backbones.config import ConvConfig
from aris_deploy.models.checkpoint import load_network
from aris_deploy.models.config import ModelConfig
from aris_deploy.models.families.global_.config import BLOCKED_QUERIES
from aris_deploy.models.layers import WeightedLayer
from aris_deploy.models.seeded import RELEASED, SHALLOW_RELEASED, create_seeded_network
from aris_deploy.runtime.backends import pytorch
from aris_deploy.runtime.backends.base import BackendCapabilities
from aris_deploy.runtime.channels import ChannelConverter
from aris_deploy.runtime.memory_estimator import MemoryEstimator
from aris_deploy.runtime.pipeline import PipelineBuilder
from aris_deploy.runtime.plan import ALLOCATOR_SLACK, CODE_ALLOWANCE, Planner
from aris_deploy.runtime.target import resolve_target
from aris_deploy.system.memory import parse_bytes
from aris_kernels.attention import blocked
from support import (
    FP32_LIMIT,
    SMALL_GLOBAL,
    compute_max_error,
    create_image,
    create_upscaler,
    find_min_budget,
    load,
    record_calls,
    to_batch,
)


@pytest.mark.parametrize("scale", [1.37, 2, 2.7, 5.55, 9.3])
def test_bundled_model_at_min_budget_matches_untiled(monkeypatch, scale):
    upscaler, pixels = load(), create_image(41, 53) if scale < 5 else create_image(25, 27)
    untiled = upscaler(pixels, scale)
    upscaler.max_memory = find_min_budget(upscaler, pixels, scale)
    blocks = record_calls(monkeypatch, upscaler.backend, "store")
    assert compute_max_error(upscaler(pixels, scale), untiled) <= FP32_LIMIT
    assert len(blocks) >= 4


def test_alpha_image_at_min_budget_matches_untiled():
    upscaler, alpha = load(), np.zeros((60, 50, 1), np.float32)
    alpha[5:20, 8:14], alpha[44:, 30:] = 1, 0.3
    pixels = np.dstack([create_image(60, 50), alpha])
    untiled = upscaler(pixels, 1.7)
    upscaler.max_memory = find_min_budget(upscaler, pixels, 1.7)
    assert compute_max_error(upscaler(pixels, 1.7), untiled) <= FP32_LIMIT


def test_blocks_with_random_weights_match_direct_network_call():
    # Random weights, since trained ones could hide a halo that is one pixel short.
    network, pixels = create_seeded_network(ModelConfig()), 0.5 + create_image(50, 45) / 20
    upscaler = create_upscaler(network)
    upscaler.max_memory = find_min_budget(upscaler, pixels, size=(101, 77))
    expected = network(
        to_batch(pixels), (AxisGrid.from_lengths(50, 77), AxisGrid.from_lengths(45, 101))
    )
    result = upscaler(pixels, size=(101, 77))
    assert compute_max_error(result, expected[0].permute(1, 2, 0).clamp(0, 1)) <= FP32_LIMIT / 10


@pytest.mark.parametrize(
    ("options", "scale"),
    [({}, 2), ({}, 1.7), ({"tiling": "paper"}, 2), ({"direct": True}, 1.375), ({}, 0.4)],
    ids=str,
)
def test_global_model_output_is_independent_of_budget(small_global_model, options, scale):
    upscaler, pixels = load(small_global_model, **options), create_image(64, 104)
    expected = upscaler(pixels, scale)
    upscaler.max_memory = find_min_budget(upscaler, pixels, scale)
    assert compute_max_error(upscaler(pixels, scale), expected) <= FP32_LIMIT


def test_min_budget_decodes_each_tile_once(small_global_model, monkeypatch):
    upscaler, pixels = load(small_global_model), create_image(96, 125)
    upscaler.max_memory = find_min_budget(upscaler, pixels, 2)
    calls = record_calls(monkeypatch, upscaler.backend, "run_tiles")
    upscaler(pixels, 2)
    assert sum(len(tiles) for tiles, *_ in calls) == 3 * 5


def test_tiles_are_batched_and_grid_constants_are_cached(small_global_model, monkeypatch):
    upscaler = load(small_global_model)
    batches = record_calls(monkeypatch, upscaler.backend, "run_tiles")
    constants_calls = record_calls(
        monkeypatch, upscaler.backend.network.plugin, "compute_constants"
    )
    for scale in (2, 3, 2):
        upscaler(create_image(60, 60), scale)
    assert min(len(tiles) for tiles, *_ in batches) > 1
    assert [grid for grid, _, _ in constants_calls] == [16, 24]


@pytest.mark.parametrize(
    ("config", "backend", "shape", "request_", "budget"),
    [
        (None, "torch", (300, 300, 3), {"scale": 1.2}, "64MiB"),
        (None, "torch", (90, 90, 4), {"scale": 4.3}, "48MiB"),
        (None, "torch", (22, 22, 3), {"scale": 17}, "32MiB"),
        (None, "torch", (900, 120, 1), {"size": (600, 200)}, "40MiB"),
        (None, "torch", (1500, 1500, 4), {"scale": 0.004}, None),
        (None, "torch", (60, 60, 3), {"scale": 8}, "80MiB"),
        (ModelConfig(ConvConfig(48, 2)), "torch", (90, 90, 3), {"scale": 4.3}, "48MiB"),
        (None, "reference", (90, 90, 3), {"scale": 5}, "56MiB"),
        (SMALL_GLOBAL, "torch", (100, 100, 2), {"scale": 2.7}, "32MiB"),
        (SHALLOW_RELEASED, "torch", (48, 48, 3), {"scale": 2}, None),
        (SHALLOW_RELEASED, "torch", (48, 60, 3), {"scale": 2}, "192MiB"),
        (SHALLOW_RELEASED, "torch", (48, 48, 3), {"scale": 8}, "112MiB"),
        (SHALLOW_RELEASED, "reference", (48, 48, 3), {"scale": 6}, None),
    ],
)
def test_allocations_stay_within_the_budget(config, backend, shape, request_, budget):
    network = create_seeded_network(config) if config else load_network()
    upscaler, pixels = create_upscaler(network, backend), np.full(shape, 99, np.uint8)
    upscaler.max_memory = parse_bytes(budget or find_min_budget(upscaler, pixels, **request_))
    peak = measure_peak_allocation(lambda: upscaler(pixels, **request_))
    array_budget = (upscaler.max_memory - CODE_ALLOWANCE) / ALLOCATOR_SLACK
    assert array_budget / 4 < peak <= array_budget


@pytest.mark.parametrize(("scale", "budget"), [(16, "256MiB"), (30, "1GiB")])
@pytest.mark.parametrize("shape", [(48, 48), (339, 510)])
def test_released_model_at_large_direct_scale_fits_budget(shape, scale, budget):
    target = resolve_target(shape, scale)
    pipeline = PipelineBuilder(RELEASED.spec, direct=True).build(shape, target.grids)
    estimator = MemoryEstimator(
        BackendCapabilities(4, "fused", 768, 2, 2048),
        ChannelConverter(3, 255, downsampling=False),
    )
    plan = Planner(estimator, pipeline, target.shape).get_minimum_plan()
    assert plan.memory <= parse_bytes(budget)


def test_memory_model_constants_match_kernels():
    assert blocked.MIN_QUERIES == BLOCKED_QUERIES


def test_planner_increases_chunk_after_reducing_block():
    target, config = resolve_target((100, 100), 2.7), load_network().config
    estimator = MemoryEstimator(
        BackendCapabilities(4, "fused", 320, 1, 112**2),
        ChannelConverter(3, 255, downsampling=False),
    )
    plan = Planner(
        estimator, PipelineBuilder(config.spec).build((100, 100), target.grids), target.shape
    ).plan_for_budget(2**25)
    assert plan.memory <= 2**25
    assert plan.chunk >= (min(plan.block) // 2) ** 2


def test_insufficient_budget_raises_with_the_minimum(small_model, monkeypatch):
    upscaler, pixels = load(small_model, max_memory="1MiB"), create_image(20, 20)
    uploads = record_calls(monkeypatch, upscaler.backend, "upload")
    with pytest.raises(aris_deploy.BudgetError) as error_info:
        upscaler(pixels, 3)
    assert not uploads
    suggested_budget = re.search(r"the minimum is (\w+)", str(error_info.value))[1]
    assert load(small_model, max_memory=suggested_budget)(pixels, 3).shape == (60, 60, 3)
    with pytest.raises(aris_deploy.BudgetError):
        load(small_model, max_memory=error_info.value.least_bytes - 1)(pixels, 3)


@pytest.mark.parametrize(("growth", "releases_in_block"), [(0, False), (2**30, True)])
def test_heap_is_trimmed_in_block_only_if_memory_grows(monkeypatch, growth, releases_in_block):
    readings, releases = itertools.count(0, growth), []
    monkeypatch.setattr(pytorch, "get_resident_memory", lambda: next(readings))
    monkeypatch.setattr(pytorch, "release_host_memory", lambda: releases.append(True))
    upscaler = load(device="cpu", max_memory="256MiB")
    upscaler(create_image(9, 9), 2)
    # The fused decoder calls none of its layers.
    network, is_fused = upscaler.backend.network, upscaler.backend._fused is not None
    modules = (network.backbone if is_fused else network).modules()
    layer_count = sum(isinstance(module, WeightedLayer) for module in modules)
    assert len(releases) == 1 + releases_in_block * layer_count


def test_result_larger_than_free_memory_raises():
    with pytest.raises(aris_deploy.OutOfMemoryError, match="10000000x10000000 result"):
        load(max_pixels=10**15)(create_image(100, 100), 100_000)


def inject_out_of_memory(monkeypatch, backend, failures):
    """Make the network's pass raise at the 1-based numbers in `failures`. Return its regions."""
    name = "run_fused" if backend.capabilities.has_fused_path else "run_local"
    regions, run = [], getattr(backend, name)

    def run_or_raise(*arguments):
        regions.append(arguments[-2])
        if len(regions) in failures:
            raise torch.OutOfMemoryError
        return run(*arguments)

    monkeypatch.setattr(backend, name, run_or_raise)
    return regions


def test_out_of_memory_resumes_from_failed_block(monkeypatch, caplog):
    upscaler, pixels = load("fast", max_memory="26MiB"), create_image(120, 130)
    expected = upscaler(pixels, 2.7)
    regions = inject_out_of_memory(monkeypatch, upscaler.backend, {2})
    assert compute_max_error(upscaler(pixels, 2.7), expected) <= FP32_LIMIT
    assert [axis.start for axis in regions[2]] == [axis.start for axis in regions[1]]
    assert "out of memory" in caplog.text


def test_out_of_memory_at_minimum_plan_raises(monkeypatch):
    upscaler = load()
    inject_out_of_memory(monkeypatch, upscaler.backend, range(100))
    with pytest.raises(aris_deploy.OutOfMemoryError, match="minimum plan failed"):
        upscaler(create_image(100, 100), 2)


@pytest.mark.skipif(sys.platform != "linux", reason="needs an enforced address-space limit")
def test_upscaler_recovers_from_real_allocation_failure():
    script = Path(__file__).with_name("upscale_under_limit.py")
    run = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "out of memory: continuing" in run.stderr
    assert int(run.stdout) <= 1


@pytest.mark.parametrize(
    ("text", "byte_count"),
    [("1GiB", 2**30), ("1.5 gb", 15 * 10**8), ("512M", 2**29), ("4096", 4096), (1e6, 10**6)],
)
def test_parse_bytes_accepts_numbers_and_units(text, byte_count):
    assert parse_bytes(text) == byte_count


@pytest.mark.parametrize("text", ["", "lots", "-1GiB", "1,5GiB", -1, float("nan")])
def test_parse_bytes_rejects_invalid_sizes(text):
    with pytest.raises(aris_deploy.InputError, match="512MiB"):
        parse_bytes(text)
