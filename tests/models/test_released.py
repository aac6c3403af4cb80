"""The full-size model against the outputs of the authors' code, on seeded weights."""

import numpy as np
import pytest
import torch

from aris_deploy.models.checkpoint import load_network
from aris_deploy.models.network import convert_network
from aris_kernels import FUSED_OPS, REFERENCE_OPS
from aris_kernels.selfcheck import compute_error_ratio
from aris_kernels.window_attention.reference import Windows
from support import (
    CPU,
    FP32_LIMIT,
    MIN_PSNR,
    compute_max_error,
    compute_psnr,
    create_upscaler,
    get_tile_grids,
    needs_cuda,
)

FEATURE_LIMIT = 1e-4


@pytest.fixture(scope="module")
def network(released_checkpoint):
    return load_network(released_checkpoint).requires_grad_(False)


@pytest.fixture
def tile(released):
    return torch.tensor(released["tile"]["input"])[None] / 255


@pytest.fixture(scope="module")
def reference_features(network, released):
    """They are the same at every scale, and take most of a small scale's time."""
    tile = torch.tensor(released["tile"]["input"])[None] / 255
    return network.backbone.encode(tile, REFERENCE_OPS)


@pytest.mark.parametrize("scale", [1.5, 2, 2.5, 3, 4, 6, 8])
def test_reference_matches_released_output(
    network, released, tile, reference_features, monkeypatch, scale
):
    monkeypatch.setattr(network.backbone, "encode", lambda *_: reference_features.clone())
    result = network(tile, get_tile_grids(int(8 * scale)))[0]
    assert compute_max_error(result, released["tile"][f"x{scale}"] / 255) <= FP32_LIMIT


@pytest.mark.parametrize(
    ("ops", "chunk"), [(REFERENCE_OPS, None), (FUSED_OPS, 100)], ids=["reference", "fused"]
)
def test_intermediate_stages_match_released_outputs(network, released, tile, ops, chunk):
    plugin = network.plugin
    features = network.backbone.encode(tile, ops)
    encoded, constants = plugin.encode(features, ops), plugin.compute_constants(24, ops, chunk)
    first_layer = []
    with plugin.decoder[0].register_forward_hook(lambda *call: first_layer.append(call[2].clone())):
        tokens = plugin.decode(encoded, constants, ops, chunk)
    stages = {
        "backbone_features": features.permute(0, 3, 1, 2),
        "encoder_tokens": encoded,
        "decoder_layer0_tokens": torch.cat(first_layer, dim=1),
        "plugin_features": ops.fold(tokens, 0 * features, 0, 0, 72).permute(0, 3, 1, 2),
    }
    for name, result in stages.items():
        expected = torch.tensor(released["stages_x3"][name])
        assert compute_error_ratio(result[0], expected) <= FEATURE_LIMIT, name


@pytest.mark.parametrize("scale", [2.5, 4])
def test_chunked_default_backend_matches_released_output(network, released, tile, scale):
    upscaler = create_upscaler(network, "auto", direct=True, max_memory="104MiB")
    expected = released["tile"][f"x{scale}"].clip(0, 255) / 255
    assert compute_max_error(upscaler(tile, scale)[0], expected) <= FP32_LIMIT


@needs_cuda
def test_triton_backend_matches_released_output(network, released, tile):
    result = create_upscaler(network, "triton", direct=True)(tile, 1.5)[0]
    assert compute_max_error(result, released["tile"]["x1.5"].clip(0, 255) / 255) <= FP32_LIMIT


@pytest.mark.parametrize("scale", [2, 3])
def test_paper_tiling_matches_released_output(network, released, scale):
    outputs = released["whole_image"]
    result = create_upscaler(network, "auto", tiling="paper")(
        torch.tensor(outputs["input"]) / 255, scale
    )
    error = np.abs(result.numpy() * 255 - outputs[f"x{scale}"].clip(0, 255))
    error[:, : 12 * scale, : 48 * scale] = 0  # which the authors' code takes from one tile alone
    assert error.max() <= FP32_LIMIT


@pytest.mark.parametrize("precision", MIN_PSNR)
def test_half_precision_reaches_min_psnr(network, released, tile, precision):
    backend = create_upscaler(network, "auto", precision).backend
    with backend.execution_context():
        result = backend.run_tiles(tile.to(backend.device), 2, (range(96), range(96)), 256).cpu()
    assert compute_psnr(result[0], released["tile"]["x2"] / 255) >= MIN_PSNR[precision]


def test_position_indices_match_checkpoint(released):
    stored = released["fixed_entries"]
    prefix = "hat_encoder.relative_position_index"
    assert np.array_equal(
        Windows(16, 16, 16, 16, 0, CPU).relative_position_index, stored[f"{prefix}_SA"]
    )
    assert np.array_equal(
        Windows(16, 16, 16, 24, 0, CPU).relative_position_index, stored[f"{prefix}_OCA"] % 39**2
    )


def test_hat_matches_spandrel_on_non_square_batch(network, released_checkpoint):
    spandrel = pytest.importorskip("spandrel")
    stored = torch.load(released_checkpoint, weights_only=True)
    weights = {
        name.removeprefix("hat_encoder."): weight
        for name, weight in stored.items()
        if name.startswith("hat_encoder.")
    }
    oracle = spandrel.ModelLoader().load_from_state_dict(weights).model.eval()
    oracle.img_range = 255.0
    images = torch.rand(2, 3, 16, 32, generator=torch.Generator().manual_seed(0))
    backbone = convert_network(network, CPU, torch.float32, aligned="all").backbone
    with torch.no_grad():
        actual = backbone.tail(backbone.encode(images, FUSED_OPS), FUSED_OPS)
        assert compute_max_error(actual, oracle(images)) <= FP32_LIMIT
