"""LIIF, LTE, Meta-SR and ArbSR, against the outputs of their authors' code."""

import numpy as np
import pytest
import torch
from author_checkpoints import create_input, write_checkpoint

import aris_deploy
from aris_deploy.core.geometry import create_grids
from aris_deploy.evaluation.protocol import compute_mean_psnr, read_directory
from aris_deploy.models.checkpoint import load_network, save_network
from support import (
    FP32_LIMIT,
    MIN_PSNR,
    compute_max_error,
    compute_psnr,
    create_image,
    find_min_budget,
    load,
    needs_triton,
    record_calls,
    run_cli,
    to_batch,
)

CASES = (
    *("liif-edsr", "liif-swinir", "liif-rdn-ablated", "lte-edsr", "lte-swinir"),
    *("metasr-edsr", "metardn", "arbsr"),
)


@pytest.fixture
def liif(shared):
    return shared / "checkpoints/edsr-baseline-liif.pth"


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_seeded_checkpoint_matches_authors_output(directory, case):
    outputs, images = write_checkpoint(case, "model.pth"), create_input()
    save_network(load_network("model.pth"), "model.safetensors")
    network = load_network("model.safetensors")
    for expected in outputs:
        height, width = expected.shape[2:]
        grids = create_grids(images.shape[2:], (height, width))
        assert compute_max_error(network(images, grids, chunk=50), expected) <= FP32_LIMIT
        actual = load("model.pth", direct=True)(images, size=(width, height))
        assert compute_max_error(actual, expected.clamp(0, 1)) <= FP32_LIMIT


@pytest.mark.parametrize("case", ["liif-edsr", "lte-edsr", "metardn"])
def test_tiles_match_untiled_image(directory, monkeypatch, case):
    write_checkpoint(case, "model.pth")
    upscaler, pixels = load("model.pth"), create_image(30, 40)
    untiled = upscaler(pixels, 2.5)
    upscaler.max_memory = find_min_budget(upscaler, pixels, 2.5)
    blocks = record_calls(monkeypatch, upscaler.backend, "store")
    assert compute_max_error(upscaler(pixels, 2.5), untiled) <= FP32_LIMIT
    assert len(blocks) >= 4


@needs_triton
def test_triton_backend_matches_authors_output(directory):
    expected = write_checkpoint("liif-edsr", "model.pth")[0].clamp(0, 1)
    actual = load("model.pth", backend="triton")(create_input(), size=expected.shape[:1:-1])
    assert compute_max_error(actual, expected) <= FP32_LIMIT


@pytest.mark.parametrize("case", ["liif-edsr", "lte-edsr", "metasr-edsr", "arbsr"])
def test_exported_graph_matches_authors_output(directory, case):
    pytest.importorskip("onnxscript")
    expected = write_checkpoint(case, "model.pth")[0].clamp(0, 1)
    assert run_cli("export --dynamic-scale --model model.pth") == 0
    actual = load("model.onnx")(create_input(), size=expected.shape[:1:-1])
    assert compute_max_error(actual, expected) <= 0.05


def test_incomplete_or_ablated_checkpoint_is_rejected(directory):
    write_checkpoint("lte-edsr", "model.pth")
    content = torch.load("model.pth", weights_only=True)
    del content["model"]["sd"]["freq.bias"]
    torch.save(content, "incomplete.pth")
    with pytest.raises(aris_deploy.CheckpointError, match=r"missing.*freq\.bias"):
        load("incomplete.pth")
    content["model"]["args"]["local_ensemble"] = False
    torch.save(content, "ablated.pth")
    with pytest.raises(aris_deploy.CheckpointError, match="without the local ensemble"):
        load("ablated.pth")


def test_trained_liif_matches_authors_output(liif):
    stored, upscaler = dict(np.load(liif.with_name("liif_outputs.npz"))), load(liif)
    pixels = stored.pop("input").astype(np.float32) / 255
    assert len(stored) == 4
    for expected in stored.values():
        actual = upscaler(pixels, size=expected.shape[1::-1])
        assert compute_max_error(actual, expected.clip(0, 1)) <= FP32_LIMIT


@pytest.mark.parametrize("precision", MIN_PSNR)
def test_trained_liif_in_half_precision_reaches_min_psnr(liif, precision):
    pixels = np.load(liif.with_name("liif_outputs.npz"))["input"][:10, :12]
    images = to_batch(pixels) / 255
    actual, expected = (load(liif, precision=name)(images, 2) for name in (precision, "fp32"))
    assert MIN_PSNR[precision] <= compute_psnr(actual, expected) < 100


@pytest.mark.exhaustive
@pytest.mark.slow
def test_trained_liif_reproduces_set5_score(liif, shared):
    psnr = compute_mean_psnr(load(liif), read_directory(shared / "data/test/Set5"), 4)
    assert psnr == pytest.approx(32.23, abs=0.005)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_trained_liif_builds_dynamic_scale_engine(liif, directory):
    pytest.importorskip("tensorrt_rtx")
    assert run_cli("export --dynamic-scale --arch sm80 --model", liif) == 0
    assert b'"kind": "implicit"' in (directory / "model.engine").read_bytes()
