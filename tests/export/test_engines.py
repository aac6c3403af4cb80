"""Engine builds for sm80, which need no GPU. These tests do not run the engines."""

import ctypes.util
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

import aris_deploy
from aris_deploy.core.geometry import is_within
from aris_deploy.export.engine import Builder
from aris_deploy.export.options import ExportOptions
from aris_deploy.export.profile import check_profile_size, get_profile_shapes
from aris_deploy.models import BUNDLED_MODELS
from aris_deploy.models.checkpoint import load_network, save_network
from aris_deploy.models.config import ModelConfig
from aris_deploy.models.manifest import UNLIMITED
from aris_deploy.models.seeded import SHALLOW_RELEASED, create_seeded_network
from aris_deploy.runtime.backends.base import BackendCapabilities
from aris_deploy.runtime.channels import ChannelConverter
from aris_deploy.runtime.memory_estimator import MemoryEstimator
from aris_deploy.runtime.pipeline import PipelineBuilder
from aris_deploy.runtime.plan import Planner
from aris_deploy.runtime.target import resolve_target
from aris_deploy.system.tensorrt_library import RTX_MARKER, get_error_logger, import_tensorrt
from support import run_cli

onnx = pytest.importorskip("onnx")
pytest.importorskip("tensorrt_rtx")

ROOT = Path(__file__).parents[2]


def test_script_builds_bundled_engine_within_scratch_limit(directory):
    command = [sys.executable, ROOT / "export/to_trt.py", "--dynamic-scale", "--arch", "sm80"]
    limits = ["--max-size", "512", "--workspace", "1.5GiB"]  # the builder fails if it needs more
    output = subprocess.check_output([*command, *limits], text=True)
    assert "the graph matches the reference" in output
    assert "of scratch memory" in output
    assert "the engine is unchecked" in output
    engine = Path("model.engine").read_bytes()
    assert b'"largest_output": 4104' in engine
    assert RTX_MARKER.encode() in engine


@pytest.mark.parametrize("model", BUNDLED_MODELS)
def test_default_profile_holds_1080p_frame_in_one_block(model):
    config = load_network(model).config
    manifest = ExportOptions("tensorrt", "fp16").create_manifest(config)
    check_profile_size(manifest)
    *_, largest = get_profile_shapes(manifest)
    assert largest.image == (1, 3, 1080, 1920)
    capabilities = BackendCapabilities(2, "graph", 1920, 1, UNLIMITED, manifest.limits)
    estimator = MemoryEstimator(capabilities, ChannelConverter(3, 255, downsampling=False))

    def get_block(scale):
        target = resolve_target((1080, 1920), scale)
        pipeline = PipelineBuilder(config.spec, limits=manifest.limits).build(
            (1080, 1920), target.grids
        )
        return Planner(estimator, pipeline, target.shape).plan_for_budget(8 << 30).block

    assert get_block(2) == (2160, 3840)
    assert get_block(4) == (4320, 7680)
    assert is_within(get_block(8), largest.size)


def test_profile_has_requested_shapes():
    options = ExportOptions(
        "tensorrt", min_size=(90, 160), opt_size=(360, 640), max_size=(720, 1280)
    )
    shapes = get_profile_shapes(options.create_manifest(ModelConfig()))
    assert [shape.image[2:] for shape in shapes] == [(90, 160), (360, 640), (720, 1280)]


def test_rtx_build_without_architecture_targets_current_gpu():
    trt = import_tensorrt(rtx=True)
    manifest = ExportOptions("tensorrt", scale=2).create_manifest(ModelConfig())
    builder = trt.Builder(get_error_logger(trt))
    config = Builder()._create_config(trt, builder, manifest)
    assert config.get_compute_capability(0) == trt.ComputeCapability.CURRENT


@pytest.mark.parametrize(
    ("capability", "extra"), [("70", "v100"), ("90", "tensorrt"), ("89", None)]
)
def test_rtx_rejects_an_unsupported_gpu_before_building(monkeypatch, capability, extra):
    trt, cupy = import_tensorrt(rtx=True), Mock()
    cupy.cuda.Device.return_value.compute_capability = capability
    monkeypatch.setattr("aris_deploy.export.engine.import_cupy", lambda _: cupy)
    monkeypatch.setattr("aris_deploy.export.engine.import_tensorrt", lambda: trt)
    assert hasattr(trt.ComputeCapability, f"SM{capability}") == (extra is None)
    if extra is None:
        assert Builder().import_library() is trt
    else:
        with pytest.raises(aris_deploy.BackendError, match=rf"aris-deploy\[{extra}\]"):
            Builder().import_library()


@pytest.mark.skipif(ctypes.util.find_library("cuda"), reason="needs a machine without a GPU")
def test_build_without_gpu_names_arch_first(directory, capsys):
    assert run_cli("export --format tensorrt --dynamic-scale") == 1
    assert capsys.readouterr().err.startswith("aris: --arch sm80")


@pytest.mark.parametrize("depth", ["shallow", pytest.param("full", marks=pytest.mark.exhaustive)])
@pytest.mark.slow
def test_released_model_builds_engine(directory, request, capsys, depth):
    path = Path("shallow.safetensors")
    if depth == "shallow":
        save_network(create_seeded_network(SHALLOW_RELEASED), path)
    else:
        path = request.getfixturevalue("released_checkpoint")
    parameter_count = sum(weight.numel() for weight in load_network(path).parameters())
    assert run_cli("export --dynamic-scale --arch sm80 --precision bf16 --model", path) == 0
    assert "the graph is unchecked" in capsys.readouterr().out
    assert Path("model.engine").stat().st_size > 2 * 0.94 * parameter_count


def test_oversized_profile_error_names_max_values():
    def check_max_side(max_side):
        check_profile_size(
            ExportOptions("tensorrt", max_size=max_side, max_scale=8, strips=1).create_manifest(
                ModelConfig()
            )
        )

    with pytest.raises(aris_deploy.InputError, match=r"--max-size 1022x1022 or --max-scale 3\.875"):
        check_max_side(2048)
    check_max_side(1022)
    with pytest.raises(aris_deploy.InputError):
        check_max_side(1023)


def test_parser_and_builder_errors_are_reported():
    manifest = ExportOptions("tensorrt", scale=2).create_manifest(ModelConfig())

    def build_engine(channels, body):
        header = '<ir_version: 10, opset_import: ["": 18]>'
        header += f"g (float[N, {channels}, H, W] image) => (float[N, C, Y, X] upscaled)"
        Builder("sm80").build(
            onnx.parser.parse_model(f"{header} {{ {body} }}").SerializeToString(), manifest
        )

    with pytest.raises(aris_deploy.BackendError, match=r"parse the graph: .*Frobnicate"):
        build_engine(3, "upscaled = Frobnicate(image)")
    with pytest.raises(aris_deploy.BackendError, match=r"build the engine: .*image"):
        build_engine(5, "upscaled = Relu(image)")


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--dynamic-scale --arch sm35", "builds for sm75"),
        ("--dynamic-scale --arch sm80 --max-side 8", "or more"),
        ("--dynamic-scale --arch sm80 -o model.onnx", "for engines"),
        ("--dynamic-scale -o model.txt", "must end in"),
        ("--dynamic-scale --precision bf16 --target onnxruntime", "for TensorRT"),
        ("--scale nan", "above 1"),
        ("--scale 2.001", "--dynamic-scale"),
        ("--dynamic-scale -o old.onnx", "--overwrite"),
        ("", "required"),
        ("--dynamic-scale --arch sm80 --server-repository served", "cannot load an engine"),
        ("--dynamic-scale --precision bf16 --server-repository served", "cannot load a bf16"),
        ("--dynamic-scale --max-size 640x", "expected an integer"),
        ("--dynamic-scale --min-size 640x200 --max-size 600", "640x200 exceeds"),
        ("--dynamic-scale --opt-size 700x200 --max-size 600", "must lie between"),
    ],
)
def test_invalid_options_print_one_line_and_write_no_file(
    directory, capsys, arguments, expected_message
):
    Path("old.onnx").write_text("old")
    assert run_cli(f"export {arguments}") != 0
    (message,) = capsys.readouterr().err.splitlines()
    assert expected_message in message
    assert [path.name for path in directory.iterdir()] == ["old.onnx"]
