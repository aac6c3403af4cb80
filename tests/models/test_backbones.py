"""Plugins in published networks, with spandrel as the oracle, and in registered backbones."""

from functools import partial

import author_checkpoints
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import aris_deploy
from aris_deploy.core.geometry import AxisGrid
from aris_deploy.models.backbones import foreign
from aris_deploy.models.checkpoint import load_network, save_network
from aris_deploy.models.families.global_.config import GlobalConfig
from aris_deploy.models.families.local.config import LocalConfig
from aris_deploy.models.insertion import insert_plugin
from aris_deploy.models.network import convert_network
from aris_kernels import FUSED_OPS
from support import (
    CPU,
    FP32_LIMIT,
    compute_max_error,
    create_image,
    create_upscaler,
    find_min_budget,
    load,
    run_cli,
    to_batch,
    write_training_images,
)

architectures = pytest.importorskip("spandrel.architectures")
from spandrel.architectures import ESRGAN, HAT, IPT, RCAN, SAFMN, SPAN, Compact, SwinIR  # noqa: E402

TRANSFORMER_OPTIONS = {
    "embed_dim": 12,
    "depths": [2],
    "num_heads": [2],
    "mlp_ratio": 2.0,
    "upscale": 2,
}
ORIGINALS = {
    "hat": lambda: HAT.HAT(**TRANSFORMER_OPTIONS, window_size=4, squeeze_factor=6, num_feat=8),
    "swinir": lambda: SwinIR.SwinIR(
        **TRANSFORMER_OPTIONS, window_size=8, upsampler="pixelshuffledirect"
    ),
    "ipt": lambda: IPT.IPT(patch_size=24, n_feats=4, scale=[3, 2, 1], num_layers=1, num_queries=3),
    "rcan": lambda: RCAN.RCAN(scale=2, n_resgroups=1, n_resblocks=1, n_feats=8, reduction=4),
    "esrgan": lambda: ESRGAN.ESRGAN(
        in_nc=12, num_filters=8, num_blocks=1, scale=4, shuffle_factor=2
    ),
}
VARIANTS = {
    "swinir-classical": lambda: SwinIR.SwinIR(
        **TRANSFORMER_OPTIONS, window_size=8, upsampler="pixelshuffle"
    ),
    "swinir-real": lambda: SwinIR.SwinIR(
        **TRANSFORMER_OPTIONS, window_size=8, upsampler="nearest+conv"
    ),
    "esrgan-plain": lambda: ESRGAN.ESRGAN(num_filters=8, num_blocks=1, scale=2),
    "compact": lambda: Compact.Compact(num_feat=8, num_conv=1, upscale=2),
    "compact-x4": lambda: Compact.Compact(num_feat=6, num_conv=1, upscale=4),
    "span-x3": lambda: SPAN.SPAN(num_in_ch=3, num_out_ch=3, feature_channels=4, upscale=3),
    "esrgan-x4": lambda: ESRGAN.ESRGAN(num_filters=8, num_blocks=1, scale=4),
    "rcan-x3": lambda: RCAN.RCAN(scale=3, n_resgroups=1, n_resblocks=1, n_feats=8, reduction=4),
    "hat-x4": lambda: HAT.HAT(
        **TRANSFORMER_OPTIONS | {"upscale": 4}, window_size=4, squeeze_factor=6, num_feat=8
    ),
    **{
        f"swinir-{upsampler}-x{scale}": partial(
            SwinIR.SwinIR,
            **TRANSFORMER_OPTIONS | {"upscale": scale},
            window_size=8,
            upsampler=upsampler,
        )
        for upsampler, scale in (
            ("pixelshuffle", 3),
            ("pixelshuffledirect", 4),
            ("nearest+conv", 4),
        )
    },
}
LOCAL = LocalConfig(2, 8, 16)
PLUGINS = {
    "local": "heads=2,offset_width=8,feed_forward=16",
    "global": "tile=24,heads=2,encoder_layers=1,decoder_layers=1,feed_forward=16",
}


def write_checkpoint(path, build):
    """Write a checkpoint in its authors' format, and return its function."""
    torch.manual_seed(0)
    original = build().eval().requires_grad_(False)
    for name, weight in original.named_parameters():
        if "_mean" not in name:
            weight += 0.05 * torch.randn_like(weight)
    if path.suffix == ".safetensors":
        save_file(original.state_dict(), path)
    else:
        torch.save({"params_ema": original.state_dict()}, path)
    if isinstance(original, IPT.IPT):
        original.set_scale(1)
        return lambda images: original(images * 255) / 255
    return lambda images: original(images.clone())


@pytest.mark.parametrize("name", ORIGINALS | VARIANTS)
@torch.no_grad()
def test_split_backbone_with_untrained_plugin_matches_original(tmp_path, name):
    path = tmp_path / ("x2.pth" if name in ORIGINALS else "x2.safetensors")
    original = write_checkpoint(path, (ORIGINALS | VARIANTS)[name])
    network, shape = insert_plugin(path, LOCAL, (1, 4)).eval(), (24, 24 if name == "ipt" else 40)
    images = torch.rand(2, 3, *shape)
    expected = original(images)
    scale = expected.shape[2] // shape[0]
    save_network(network, tmp_path / "saved.safetensors")
    network = load_network(tmp_path / "saved.safetensors")

    backbone = convert_network(network, CPU, torch.float32, aligned="all").backbone
    assert (
        compute_max_error(backbone.tail(backbone.encode(images, FUSED_OPS), FUSED_OPS), expected)
        <= FP32_LIMIT
    )
    grids = tuple(AxisGrid.from_lengths(size, scale * size) for size in shape)
    assert compute_max_error(network(images, grids, chunk=25), expected) <= FP32_LIMIT
    assert (
        compute_max_error(create_upscaler(network)(images, scale), expected.clamp(0, 1))
        <= FP32_LIMIT
    )


@pytest.mark.parametrize("plugin", PLUGINS)
@pytest.mark.parametrize("name", ORIGINALS)
def test_backbone_trains_saves_loads_upscales_and_exports(directory, name, plugin):
    pytest.importorskip("onnxscript")
    write_checkpoint(directory / "x2.pth", ORIGINALS[name])
    write_training_images(directory / "data")
    model = f"--backbone x2.pth --plugin {plugin} --plugin-settings {PLUGINS[plugin]} --side 24"
    run = (
        "--data data --output run --steps 2 --batch 1 --precision fp32 --down-scales= --up-scales="
    )
    assert run_cli(f"train paper {model} {run}") == 0
    (directory / "x2.pth").unlink()
    assert run_cli("export --dynamic-scale --model run/model.safetensors") == 0
    pixels = create_image(30, 21)
    expected = load("run/model.safetensors")(pixels, 2.7)
    assert expected.shape == (81, 57, 3)
    assert compute_max_error(load("model.onnx")(pixels, 2.7), expected) <= 0.05


@pytest.mark.parametrize("case", ["edsr-x2", "edsr-x4", "rdn-x3"])
def test_edsr_and_rdn_with_untrained_plugin_match_authors_output(tmp_path, case):
    (expected,) = author_checkpoints.write_checkpoint(case, tmp_path / "model.pt")
    upscaler = create_upscaler(insert_plugin(tmp_path / "model.pt", LOCAL, (1, 4)))
    actual = upscaler(author_checkpoints.create_input(), int(case[-1]))
    assert compute_max_error(actual, expected.clamp(0, 1)) <= FP32_LIMIT


def test_x4_backbone_trains_tiles_and_exports(directory):
    pytest.importorskip("onnxscript")
    write_checkpoint(directory / "x4.pth", VARIANTS["compact-x4"])
    write_training_images(directory / "data")
    model = f"--backbone x4.pth --plugin-settings {PLUGINS['local']} --side 12"
    assert run_cli(f"train frozen {model} --data data --output run --steps 2 --batch 1") == 0
    upscaler, pixels = load("run/model.safetensors"), create_image(30, 41)
    expected = upscaler(pixels, 2.7)
    upscaler.max_memory = find_min_budget(upscaler, pixels, 2.7)
    assert compute_max_error(upscaler(pixels, 2.7), expected) <= FP32_LIMIT
    assert run_cli("export --dynamic-scale --model run/model.safetensors") == 0
    assert compute_max_error(load("model.onnx")(pixels, 2.7), expected) <= 0.05
    with pytest.raises(ValueError, match="requires a x2 backbone, got x4"):
        insert_plugin("x4.pth", GlobalConfig(), (2, 4))


def test_pooling_backbone_output_is_independent_of_budget(tmp_path):
    original = write_checkpoint(tmp_path / "x2.pth", ORIGINALS["rcan"])
    upscaler, pixels = (
        create_upscaler(insert_plugin(tmp_path / "x2.pth", LOCAL, (1, 4))),
        create_image(20, 330),
    )
    tile = original(to_batch(pixels[:, 96:224]))[0].permute(1, 2, 0).clamp(0, 1)
    assert compute_max_error(upscaler(pixels, 2)[:, 224:416], tile[:, 32:224]) <= FP32_LIMIT
    unconstrained = upscaler(pixels, 1.7)
    upscaler.max_memory = find_min_budget(upscaler, pixels, 1.7)
    assert compute_max_error(upscaler(pixels, 1.7), unconstrained) <= FP32_LIMIT
    assert (
        compute_max_error(upscaler(pixels, 1.7, box=(100, 0, 230, 20)), unconstrained[:, 170:391])
        <= FP32_LIMIT
    )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda: SAFMN.SAFMN(dim=8, n_blocks=1, upscaling_factor=2),
            "is SAFMN, which is not supported",
        ),
        (lambda: ESRGAN.ESRGAN(num_filters=8, num_blocks=1, scale=8), "is a x8 ESRGAN"),
        (
            lambda: SwinIR.SwinIR(
                **TRANSFORMER_OPTIONS,
                window_size=8,
                upsampler="pixelshuffle",
                resi_connection="3conv",
            ),
            "variant of SwinIR",
        ),
        (lambda: nn.Linear(2, 2), "no known network"),
    ],
)
def test_unsupported_checkpoint_error_names_architecture(tmp_path, build, message):
    write_checkpoint(tmp_path / "other.pth", build)
    with pytest.raises(aris_deploy.CheckpointError, match=message):
        insert_plugin(tmp_path / "other.pth", LOCAL, (1, 4))


def test_external_backbone_loads_only_when_registered(tmp_path, monkeypatch):
    def create_halves(width):
        upsampler = nn.Sequential(nn.Conv2d(width, 12, 3, padding=1), nn.PixelShuffle(2))
        return foreign.Halves(nn.Conv2d(3, width, 3, padding=1), upsampler, width, tail_halo=1)

    with monkeypatch.context() as patch:
        patch.setattr(foreign, "_REGISTERED", {})
        foreign.register_backbone("custom", create_halves)
        network = insert_plugin("custom", GlobalConfig(12, 3, 2, 1, 1, 8), (2, 3), {"width": 8})
        save_network(network, tmp_path / "custom.safetensors")
        loaded, pixels = load(tmp_path / "custom.safetensors"), create_image(15, 9)
        assert np.array_equal(loaded(pixels, 3), create_upscaler(network)(pixels, 3))
    with pytest.raises(aris_deploy.CheckpointError, match="'custom', is not registered"):
        load_network(tmp_path / "custom.safetensors")
