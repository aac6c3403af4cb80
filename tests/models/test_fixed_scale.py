"""Fixed-scale networks, with spandrel as the oracle, and other projects' ONNX graphs."""

from fractions import Fraction

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from author_checkpoints import create_input, write_checkpoint
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import aris_deploy
from aris_deploy.evaluation.protocol import read_rgb
from aris_deploy.models.checkpoint import load_network, save_network
from aris_deploy.models.families.fixed_scale.config import FixedScaleConfig
from aris_deploy.runtime.backends.selection import Hardware, select_backend
from aris_deploy.runtime.fixed_scale_stage import BlendedTiling
from support import (
    FP32_LIMIT,
    compute_max_error,
    create_image,
    find_min_budget,
    load,
    record_calls,
    run_cli,
    to_batch,
)

spandrel = pytest.importorskip("spandrel")
onnx = pytest.importorskip("onnx")
from spandrel.architectures import (  # noqa: E402
    ESRGAN,
    RCAN,
    SAFMN,
    SPAN,
    Compact,
    DnCNN,
    SwinIR,
)

NETWORKS = {
    "compact": lambda: Compact.Compact(num_feat=8, num_conv=2, upscale=2),
    "span": lambda: SPAN.SPAN(num_in_ch=3, num_out_ch=3, feature_channels=4, upscale=3),
    "safmn": lambda: SAFMN.SAFMN(dim=8, n_blocks=1, upscaling_factor=2),
    "rcan": lambda: RCAN.RCAN(scale=2, n_resgroups=1, n_resblocks=1, n_feats=8, reduction=4),
    "esrgan": lambda: ESRGAN.ESRGAN(in_nc=12, num_filters=8, num_blocks=1, shuffle_factor=2),
    "swinir": lambda: SwinIR.SwinIR(
        embed_dim=6, depths=[2], num_heads=[2], window_size=8, upscale=2, upsampler="pixelshuffle"
    ),
    "gray denoiser": lambda: DnCNN.DnCNN(in_nc=1, out_nc=1, nc=4, nb=17, act_mode="R"),
}


def write_network(name, path="model.pth", **options):
    """Return spandrel's own function for the written file."""
    torch.manual_seed(0)
    torch.save({"params": NETWORKS[name]().state_dict()}, path, **options)
    descriptor = spandrel.ModelLoader().load_from_file(path)
    return lambda images: descriptor(images.clone())


def write_graph(shape, body, dtype="float"):
    header = '<ir_version: 10, opset_import: ["": 18]>'
    graph = f"g ({dtype}[{shape}] x) => ({dtype}[N, C, Y, X] y) {{ {body} }}"
    onnx.save(onnx.parser.parse_model(header + graph), "model.onnx")


def repeat_pixels(source="x", scale=2):
    scales = f"scales = Constant <value = float[4] {{1, 1, {scale}, {scale}}}> ()"
    return f'{scales} y = Resize <mode = "nearest"> ({source}, "", scales)'


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("shape", [(19, 21), (3, 2)])
def test_untiled_result_equals_spandrel(directory, name, shape):
    original, images = write_network(name), to_batch(create_image(*shape))
    upscaler = load("model.pth")
    if name == "gray denoiser":
        expected = original(images.transpose(0, 1)).transpose(0, 1)
    else:
        expected = original(images)
    actual = upscaler(images)
    assert compute_max_error(actual, expected) <= FP32_LIMIT
    assert compute_max_error(actual[..., :2, :2], images[..., :2, :2]) > 1


@pytest.mark.parametrize("case", ["edsr-x2", "edsr-x4", "rdn-x3"])
def test_edsr_and_rdn_match_authors_output(directory, case):
    (expected,) = write_checkpoint(case, "model.pt")
    actual = load("model.pt")(create_input(), int(case[-1]))
    assert compute_max_error(actual, expected.clamp(0, 1)) <= FP32_LIMIT


def test_edsr_in_basicsr_layout_equals_authors_layout(directory):
    write_checkpoint("edsr-x4", "authors.pt")
    weights = torch.load("authors.pt", weights_only=True)
    mean = 255 * torch.tensor([0.4488, 0.4371, 0.4040])  # which BasicSR does not store
    torch.save(weights | {"sub_mean.bias": -mean, "add_mean.bias": mean}, "authors.pt")
    renames = {"head.0": "conv_first", ".body.0": ".conv1", ".body.2": ".conv2"}
    renames |= {"body.2": "conv_after_body", "tail.0": "upsample", "tail.1": "conv_last"}
    weights = {name: weight for name, weight in weights.items() if "_mean" not in name}
    for old, new in renames.items():
        weights = {name.replace(old, new): weight for name, weight in weights.items()}
    torch.save({"params": weights}, "basicsr.pth")
    actual, expected = (load(name)(create_input()) for name in ("basicsr.pth", "authors.pt"))
    assert compute_max_error(actual, expected) <= FP32_LIMIT


def test_file_variants_load_identically(directory):
    original, images = write_network("compact"), create_input()
    weights = torch.load("model.pth", weights_only=True)["params"]
    save_file(weights, "plain.safetensors")
    torch.save(weights, "legacy.pt", _use_new_zipfile_serialization=False)
    torch.save({"state_dict": {f"module.{key}": weights[key] for key in weights}}, "parallel.ckpt")
    zeros = {key: 0 * weight for key, weight in weights.items()}
    torch.save({"params": zeros, "params_ema": weights}, "averaged.PTH")
    for name in ("plain.safetensors", "legacy.pt", "parallel.ckpt", "averaged.PTH"):
        assert compute_max_error(load(name)(images, 2), original(images)) <= FP32_LIMIT


@pytest.mark.parametrize(
    ("scale", "options", "pass_count"),
    [(1.5, {}, 1), (3, {}, 2), (4, {}, 2), (0.5, {}, 0), (0.5, {"direct": True}, 1)],
)
def test_other_scales_take_fewest_passes_then_resample(directory, scale, options, pass_count):
    original, expected = write_network("compact"), create_input()
    actual = load("model.pth", **options)(expected, scale)
    for _ in range(pass_count):
        expected = original(expected)
    expected = load()(expected, size=actual.shape[:1:-1])  # which only downsamples
    assert compute_max_error(actual, expected) <= FP32_LIMIT


def test_restoration_model_runs_once_at_every_scale(directory):
    original, gray = write_network("gray denoiser"), create_input()[:, :1]
    upscaler, restored = load("model.pth", consistent=True), original(gray)
    assert compute_max_error(upscaler(gray, 1), restored) <= FP32_LIMIT
    assert compute_max_error(upscaler(gray, 0.5), load()(restored, 0.5)) <= FP32_LIMIT


@pytest.mark.parametrize(("name", "shape"), [("compact", (40, 70)), ("safmn", (20, 600))])
def test_budget_does_not_change_result(directory, monkeypatch, name, shape):
    write_network(name)
    upscaler, pixels = load("model.pth"), np.dstack([create_image(*shape)] * 2)[..., :4]
    unconstrained = upscaler(pixels, 1.7)
    upscaler.max_memory = find_min_budget(upscaler, pixels, 1.7)
    blocks = record_calls(monkeypatch, upscaler.backend, "store")
    assert compute_max_error(upscaler(pixels, 1.7), unconstrained) <= FP32_LIMIT
    assert len(blocks) > 1


@given(st.integers(1, 700), st.integers(1, 4), st.integers(4, 40), st.sampled_from([1, 8, 48]))
def test_tile_weights_sum_to_one(length, scale, step_count, step):
    tiling = BlendedTiling(length, scale, max(step_count * step, 32), step)
    pixels = range(length * scale // 3, length * scale)
    total = np.zeros(length * scale)
    for tile in tiling.get_tiles(pixels):
        assert len(tile.source) <= tiling.size
        assert tile.source.start % step == 0
        assert tile.source.start * scale <= tile.output.start
        assert tile.output.stop <= tile.source.stop * scale
        total[tile.output.start : tile.output.stop] += tile.weights
    np.testing.assert_allclose(total[pixels.start :], 1, atol=1e-6)


@pytest.mark.parametrize(
    "name", ["2xParimgCompact", "4xLSDIRCompact3", "4xHFA2kLUDVAESFMN", "team34_craft"]
)
def test_trained_checkpoint_tiles_without_seams(shared, monkeypatch, name):
    path = shared / f"checkpoints/{name}.pth"
    photo = read_rgb(sorted((shared / "data/test/Set14").iterdir())[0])
    images = to_batch(photo[100:116, :448]) / 255
    descriptor, upscaler = spandrel.ModelLoader().load_from_file(path), load(path)
    if "Compact" in name:
        upscaler.max_memory = find_min_budget(upscaler, images, descriptor.scale)
    calls = record_calls(monkeypatch, upscaler.backend, "run_tiles")
    actual, expected = upscaler(images, descriptor.scale), descriptor(images)
    assert len(calls) > 1
    if "Compact" in name:
        assert compute_max_error(actual, expected) <= FP32_LIMIT
        return
    # These pool over their tile, so every pixel differs a little. A seam is a step in that error
    # between adjacent columns, in the overlap, that is larger than the steps elsewhere.
    steps = (actual - expected).diff().abs().mean((0, 1, 2)) * 255
    overlap = slice(192 * 4, 256 * 4)
    others = torch.cat([steps[: overlap.start], steps[overlap.stop :]])
    assert steps[overlap].max() <= max(others.max(), 0.5)


def test_discouraged_tiling_runs_whole_image(directory, monkeypatch):
    original, images = write_network("swinir"), to_batch(create_image(16, 300))
    upscaler = load("model.pth")
    calls = record_calls(monkeypatch, upscaler.backend, "run_tiles")
    assert compute_max_error(upscaler(images, 2), original(images)) <= FP32_LIMIT
    assert [(tiles.shape[3], scale) for tiles, scale, *_ in calls] == [(300, Fraction(2))]


def test_tile_size_lowers_memory_of_whole_image_model(directory):
    write_network("swinir")
    pixels, tiled = create_image(40, 200), load("model.pth", tile_size=32)
    budget = find_min_budget(tiled, pixels, 2)
    with pytest.raises(aris_deploy.BudgetError, match="--tile-size"):
        load("model.pth", max_memory=budget)(pixels, 2)
    assert load("model.pth")(pixels[:8, :8], padding="wrap").shape == (16, 16, 3)
    with pytest.raises(aris_deploy.InputError, match="at least 32, got 0"):
        load("model.pth", tile_size=0)


def test_precision_follows_descriptor(directory):
    write_network("safmn")
    config, gpu = load_network("model.pth").config, Hardware(torch.device("cuda", 0), True, None)
    assert select_backend("auto", "auto", gpu, config).precision == "fp32"
    with pytest.raises(aris_deploy.BackendError, match="does not support fp16"):
        load("model.pth", precision="fp16")
    write_network("compact")
    assert select_backend("auto", "auto", gpu, load_network("model.pth").config).precision == "fp16"


def test_unknown_checkpoint_error_lists_supported_models(directory):
    torch.save({"layer.weight": torch.ones(2)}, "model.pth")
    with pytest.raises(aris_deploy.CheckpointError, match=r"HAT-ARIS; LIIF.*ArbSR.*spandrel.*ONNX"):
        load("model.pth")


def test_spandrel_network_is_not_saved_or_fine_tuned(directory, capsys):
    write_network("compact")
    network = load_network("model.pth")
    with pytest.raises(aris_deploy.InputError, match="original checkpoint"):
        save_network(network, "model.safetensors")
    with pytest.raises(ValueError, match="as the backbone of a plugin"):
        FixedScaleConfig().validate(network.config.backbone, (1, 8))


@pytest.mark.parametrize(("name", "options"), [("span", ""), ("safmn", "--max-size 40x32")])
def test_exported_graph_matches_torch(directory, name, options):
    pytest.importorskip("onnxscript")
    original, images = write_network(name), to_batch(create_image(32, 40))
    assert run_cli(f"export --model model.pth {options}") == 0
    upscaler = load("model.onnx")
    scale = upscaler.config.spec.fixed.scale
    assert compute_max_error(upscaler(images, scale), original(images)) <= 0.05
    assert upscaler(create_image(5, 70), 1.2).shape == (6, 84, 3)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ("N, 3, H, W", "float"),
        ("1, 3, 32, 48", "float"),
        ("1, 1, H, W", "float16"),
        ("1, 4, H, W", "float"),
    ],
)
def test_external_graph_runs_at_any_size(directory, shape, dtype):
    write_graph(shape, repeat_pixels(), dtype)
    pixels = (create_image(37, 300) * 255).astype(np.uint8)
    actual = aris_deploy.load("model.onnx", device="cpu")(pixels, 2)
    assert np.array_equal(actual, pixels.repeat(2, 0).repeat(2, 1))


def test_external_graph_size_multiple_is_detected(directory):
    unshuffle = "a = SpaceToDepth <blocksize = 4> (x) b = DepthToSpace <blocksize = 4> (a)"
    write_graph("1, 3, H, W", f"{unshuffle} {repeat_pixels('b', 3)}")
    images = to_batch(create_image(5, 7))
    expected = F.interpolate(images, scale_factor=3)
    assert compute_max_error(load("model.onnx", device="cpu")(images, 3), expected) == 0
    with pytest.raises(aris_deploy.BudgetError, match="--tile-size"):
        load("model.onnx", device="cpu", max_memory="64MiB")(create_image(80, 80), 3)


@pytest.mark.parametrize(
    ("shape", "body", "message"),
    [
        ("1, 64, 64, 3", repeat_pixels(), "64 input"),
        ("2, 3, H, W", repeat_pixels(), "batch of 1"),
        ("1, 3, H, W", repeat_pixels(scale=1.5), "not an integer scale"),
        ("1, 3, H, W", "mean = Constant <value = float {110}> () y = Add(x, mean)", r"in 0\.\.1"),
    ],
)
def test_unsupported_external_graph_is_rejected(directory, shape, body, message):
    write_graph(shape, body)
    with pytest.raises(aris_deploy.CheckpointError, match=message):
        load("model.onnx", device="cpu")
