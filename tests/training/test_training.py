"""Complete training runs, and validation of their settings."""

import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from aris_deploy.core.errors import InputError, NonFiniteError
from aris_deploy.evaluation.protocol import compute_mean_psnr
from aris_deploy.images.sample import draw_sample
from aris_deploy.models import BUNDLED_MODELS
from aris_deploy.models.backbones.equivariance import get_channel_permutation, transform_maps
from aris_deploy.training.loop import open_run, train
from aris_deploy.training.recipe import read_recipe
from aris_deploy.training.start import create_initial_network
from aris_deploy.training.step import StepRunner
from aris_kernels import REFERENCE_OPS
from support import (
    CPU,
    DEVICE,
    create_upscaler,
    load,
    needs_cuda,
    needs_triton,
    run_cli,
    write_training_images,
)

accumulators = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

CONFIG = """
preset = "bundled"
data = "data"
backbone_settings = { features = 16, blocks = 1 }
plugin_settings = { heads = 2, offset_width = 8, feed_forward = 16 }
pair_scales = [1.5, 3]
generated_share = 0
side = 12
batch = 4
steps = 12
muon_rate = 0.012
rate = 0.003
decay_share = 0.7
warm_up = 5
precision = "fp32"
device = "cpu"
"""
ALL_AUGMENTATIONS = {"crop_candidates": 2} | {
    f"{name}_share": 0.3
    for name in ("integer", "color", "kernel", "noise", "jpeg", "ramp", "dither")
}
TRAIN = ["-m", "aris_deploy", "train", "run.toml"]


@pytest.fixture(autouse=True)
def write_recipe_and_data(directory):
    write_training_images(directory / "data")
    Path("run.toml").write_text(CONFIG, "utf-8-sig", newline="\r\n")


def create_recipe(**overrides):
    return read_recipe("run.toml", {"output": "run", **overrides})


def read_logged_scalars(run, tag):
    events = accumulators.EventAccumulator(f"{run}/logs").Reload()
    return {event.step: event.value for event in events.Scalars(tag)}


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_short_run_improves_psnr_and_writes_models_and_logs(precision):
    test_images = [np.asarray(draw_sample((200, 140)))]
    before = compute_mean_psnr(
        create_upscaler(train(create_recipe(steps=1, output="first"))), test_images, 2
    )
    train(create_recipe(steps=80, precision=precision, validate_every=40))
    assert compute_mean_psnr(load("run/best.safetensors"), test_images, 2) > before + 0.5
    assert list(read_logged_scalars("run", "validation/x2")) == [40, 80]
    assert list(read_logged_scalars("run", "loss/pair")) == [40, 50, 80]


def test_killed_run_resumes_to_identical_weights():
    options = ["--steps", "150", "--save-every", "7", "--up-scales", "4", "--output"]
    killed = subprocess.Popen([sys.executable, *TRAIN, *options, "killed"])
    while killed.poll() is None and not Path("killed/model.safetensors").exists():
        time.sleep(0.01)
    killed.kill()
    killed.wait()
    assert 0 < torch.load("killed/state.pt")["step"] < 150

    for output in ("killed", "uninterrupted"):
        assert run_cli("train run.toml", *options, output) == 0
    resumed, uninterrupted = (
        load_file(f"{run}/model.safetensors") for run in ("killed", "uninterrupted")
    )
    torch.testing.assert_close(resumed, uninterrupted, rtol=0, atol=0)


def test_two_process_training_matches_single_process():
    options = ["--down-scales", "6", "--up-scales", "6", "--steps", "6", "--noise-share", "0.5"]
    options += ["--jpeg-share", "0.5", "--output"]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
    local = ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    subprocess.run([sys.executable, *torchrun, *local, *TRAIN, *options, "two"], check=True)
    assert run_cli("train run.toml", *options, "one") == 0
    distributed, single_process = (load_file(f"{run}/model.safetensors") for run in ("two", "one"))
    torch.testing.assert_close(distributed, single_process, rtol=0, atol=1e-4)
    assert single_process["backbone.to_pixels.weight"].abs().max() > 3e-3


class SynchronizationCounter(TorchDispatchMode):
    """Counts the operators that read a tensor on the host or have a data-dependent shape."""

    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        is_integer_indexing = function is torch.ops.aten.index.Tensor and all(
            index is None or index.dtype != torch.bool for index in arguments[1]
        )
        self.count += bool(tags & set(function.tags)) and not is_integer_indexing
        return function(*arguments, **keywords or {})


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_steps_do_not_synchronize(precision, monkeypatch):
    counter, run_step = SynchronizationCounter(), StepRunner.run_step

    def run_counted_step(runner):
        with counter:
            run_step(runner)

    monkeypatch.setattr(StepRunner, "run_step", run_counted_step)
    train(create_recipe(steps=6, precision=precision, down_scales=(6,), **ALL_AUGMENTATIONS))
    assert counter.count == 0
    with counter:
        torch.ones(1).item()
    assert counter.count == 1


@needs_cuda
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_cuda_graph_does_not_synchronize_and_matches_eager_steps(precision, monkeypatch):
    monkeypatch.setattr("aris_deploy.training.monitor.LOG_EVERY", 4)
    run_step, graphs = StepRunner.run_step, []

    def run_checked_step(runner):
        graphs.append(runner._graph)
        torch.cuda.set_sync_debug_mode("error" if runner._graph else "default")
        run_step(runner)
        torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(StepRunner, "run_step", run_checked_step)
    recipe = create_recipe(device="cuda", precision=precision, steps=24, **ALL_AUGMENTATIONS)
    train(replace(recipe, output="graph"))
    assert graphs[-1] is not None
    monkeypatch.setattr("aris_deploy.training.step.EAGER_STEP_COUNT", 100)
    train(replace(recipe, output="eager"))
    assert graphs[-1] is None
    assert read_logged_scalars("graph", "loss/pair") == pytest.approx(
        read_logged_scalars("eager", "loss/pair"), rel=1e-2
    )


def test_diverged_run_raises_and_writes_no_model():
    with pytest.raises(NonFiniteError, match="not finite by step 12"):
        train(create_recipe(rate=1e30, muon_rate=1e30))
    assert not Path("run/model.safetensors").exists()


def test_streamed_run_resumes_to_identical_weights(monkeypatch):
    monkeypatch.setattr("aris_deploy.training.store.SHARD_STEPS", 2)
    recipe = create_recipe(data_gib=70_000 / 2**30, decay_share=0, steps=7)
    train(replace(recipe, steps=3))
    resumed, uninterrupted, resident = (
        train(replace(recipe, **changes)).state_dict()
        for changes in ({}, {"output": "whole"}, {"output": "resident", "data_gib": 1})
    )
    torch.testing.assert_close(resumed, uninterrupted, rtol=0, atol=0)
    assert not resumed["backbone.stem.weight"].equal(resident["backbone.stem.weight"])


@needs_triton
@pytest.mark.parametrize("plugin", ["local", "global"])
def test_triton_loss_curve_matches_reference(plugin, monkeypatch):
    monkeypatch.setattr("aris_deploy.training.monitor.LOG_EVERY", 1)
    monkeypatch.setattr("aris_deploy.training.monitor.VALIDATION_CROP_SIZE", 24)
    short_recipe = create_recipe(steps=5, batch=1, pair_scales=(2,), device=str(DEVICE), warm_up=0)
    if plugin == "global":
        sizes = {
            "tile": 12,
            "heads": 2,
            "encoder_layers": 1,
            "decoder_layers": 2,
            "feed_forward": 8,
        }
        short_recipe = replace(
            short_recipe,
            plugin=plugin,
            plugin_settings=sizes,
            backbone_settings={"features": 4, "blocks": 1},
        )
    for backend in ("triton", "reference"):
        train(replace(short_recipe, backend=backend, output=backend))
    curve = read_logged_scalars("triton", "loss/pair")
    assert len(curve) == 5
    assert curve == pytest.approx(read_logged_scalars("reference", "loss/pair"), rel=1e-3)


@pytest.mark.parametrize("poses", [1, 4, 8])
def test_tied_filters_are_equivariant_to_rotations_and_reflections(poses):
    backbone = train(create_recipe(poses=poses)).backbone.requires_grad_(False)
    images = torch.rand(1, 3, 14, 14)

    def extract_features(transform):
        maps = backbone.encode(transform_maps(images, transform), REFERENCE_OPS).permute(0, 3, 1, 2)
        return maps[..., 4:-4, 4:-4]

    for transform in range(1, 8):
        expected = transform_maps(extract_features(0), transform)[
            :, get_channel_permutation(16, transform, 8)
        ]
        assert torch.allclose(extract_features(transform), expected, atol=1e-3) == (
            transform < poses
        )


def test_fine_tuning_accepts_equal_or_fewer_poses():
    train(create_recipe(poses=8, output="eight"))
    deeper = {"backbone_settings": {"blocks": 2}}
    train(create_recipe(poses=4, model="eight/model.safetensors", output="four", **deeper))
    train(create_recipe(poses=4, model="four/model.safetensors", steps=1, **deeper))
    with pytest.raises(InputError, match="isn't tied in 8 poses"):
        train(create_recipe(poses=8, model="four/model.safetensors", output="other", **deeper))


def test_appended_blocks_start_as_identity_and_are_trained():
    shallow = create_upscaler(train(create_recipe(output="first")))
    deeper = create_recipe(model="first/model.safetensors", backbone_settings={"blocks": 3})
    pixels = np.asarray(draw_sample((20, 20)), np.float32) / 255
    initial = create_upscaler(create_initial_network(deeper))
    np.testing.assert_allclose(initial(pixels, 2), shallow(pixels, 2), atol=1e-6)
    train(deeper)
    assert load_file("run/model.safetensors")["backbone.blocks.2.second.weight"].any()
    assert load("run/model.safetensors").config.backbone.blocks == 3


def test_fine_tuning_preserves_model_sizes_over_preset():
    train(create_recipe(steps=1, poses=4, backbone_settings={"features": 16, "blocks": 2}))
    overrides = {"model": "run/model.safetensors", "data": "images", "output": "next"}
    assert create_initial_network(read_recipe("bundled", overrides)).config.backbone.blocks == 2
    for requested in (
        {"backbone_settings": {"blocks": 1}},
        {"backbone_settings": {"features": 32}},
        {"plugin_settings": {"heads": 8}},
    ):
        with pytest.raises(InputError, match="must match the value"):
            create_initial_network(read_recipe("bundled", overrides | requested))


@pytest.mark.parametrize("name", BUNDLED_MODELS)
def test_preset_of_each_bundled_model_continues_it(name):
    overrides = {"data": "data", "output": "run", "side": 8, "batch": 1, "steps": 1}
    with open_run(read_recipe(name, overrides | {"generated_count": 1, "device": "cpu"})) as run:
        torch.testing.assert_close(run.state.network.state_dict(), load_file(BUNDLED_MODELS[name]))


def test_frozen_backbone_weights_are_unchanged():
    first = train(create_recipe(output="first")).to(CPU).state_dict()
    overrides = {"model": "first/model.safetensors", "freeze_backbone": True, "pair_scales": (2, 4)}
    tuned = train(create_recipe(**overrides))
    changed = {name for name, weight in tuned.state_dict().items() if not weight.equal(first[name])}
    assert changed == {name for name in first if name.startswith("plugin.")}
    assert load("run/model.safetensors").config.scales == (2, 4)


def test_recipe_preserves_integer_values():
    settings = create_recipe(pair_scales=[2, 2.5], rate=1)
    assert repr((settings.pair_scales, settings.rate)) == "((2, 2.5), 1)"


@pytest.mark.parametrize(
    ("name", "value", "expected_message"),
    [
        ("data", 3, "data must be a string, got 3"),
        ("freeze_backbone", 1, "freeze_backbone must be a boolean, got 1"),
        ("steps", 2.0, "steps must be an integer, got 2.0"),
        ("steps", True, "steps must be an integer, got True"),
        ("rate", "0.1", "rate must be a number, got '0.1'"),
        ("rate", float("inf"), "rate must be finite and at least 0, got inf"),
        ("pair_scales", 2, "pair_scales must be a list of numbers, got 2"),
        ("pair_scales", {2}, "pair_scales must be a list of numbers, got {2}"),
        ("pair_scales", [2, "3"], "pair_scales must be a list of numbers, got [2, '3']"),
        ("pair_scales", [2, -3], "pair_scales must be finite and at least 0, got -3"),
        ("pair_scales", [], "pair_scales must contain at least one scale, got ()"),
        ("plugin_settings", [1], "plugin_settings must be a table, got [1]"),
        ("distance", "l2", "distance must be l1 or rms, got 'l2'"),
        ("betas", [0.9], "betas must contain 2 values, got (0.9,)"),
        ("betas", [0.9, 1], "betas values must be below 1, got (0.9, 1)"),
        ("ramp_share", 1.5, "ramp_share must be at most 1, got 1.5"),
        ("halve_at", [0.5, 2], "halve_at values must be at most 1, got (0.5, 2)"),
        (
            "jpeg_quality",
            [90, 40],
            "jpeg_quality must be 2 ascending values in 1..100, got (90, 40)",
        ),
        ("save_every", 0, "save_every must be at least 1, got 0"),
    ],
)
def test_invalid_recipe_value_error_names_setting_and_value(name, value, expected_message):
    with pytest.raises(InputError) as error:
        create_recipe(**{name: value})
    assert str(error.value) == expected_message


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("missing.toml --output new", "neither a file nor"),
        ("typo.toml --output new", "unknown setting 'stepz'"),
        ("run.toml", "output must be set"),
        ("run.toml --output new --steps 0", "steps must be at least 1, got 0"),
        ("run.toml --output new --rate nan", "rate must be finite and at least 0, got nan"),
        ("run.toml --output new --data nowhere", "no such directory"),
        ("run.toml --output new --side 400", "at least 1200x1200"),
        ("run.toml --output new --data-gib 0", "data_gib=0 cannot hold"),
        ("run.toml --output new --up-scales 11", "product of two"),
        ("run.toml --output new --backbone-settings depth=3", "depth"),
        ("run.toml --output new --backbone missing.pth", "neither a file nor a registered"),
        ("run.toml --output new --poses 8 --backbone-settings features=12", "features in 8s"),
        ("run.toml --output new --poses 2", "1, 4 or 8"),
        ("run.toml --output old --batch 2", "differs in `batch`"),
    ],
)
def test_invalid_settings_print_one_line_and_modify_no_file(
    directory, capsys, line, expected_message
):
    Path("typo.toml").write_text("stepz = 3")
    train(create_recipe(steps=1, output="old"))
    before = {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    assert run_cli(f"train {line}") != 0
    (message,) = capsys.readouterr().err.splitlines()
    assert expected_message in message
    assert {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()} == before
