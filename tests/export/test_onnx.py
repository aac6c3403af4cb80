"""Exported graphs, on ONNX Runtime's CPU provider."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import aris_deploy
from aris_deploy.export import graph
from aris_deploy.images.sample import draw_sample
from aris_deploy.models.backbones.config import ConvConfig, EdsrConfig
from aris_deploy.models.checkpoint import save_network
from aris_deploy.models.config import ModelConfig
from aris_deploy.models.families.fixed_scale.config import FixedScaleConfig
from aris_deploy.models.families.local.config import LocalConfig
from aris_deploy.models.seeded import create_seeded_network
from aris_deploy.runtime.backends import onnx_session
from support import (
    compute_max_error,
    compute_psnr,
    create_image,
    draw_line_art,
    find_min_budget,
    load,
    record_calls,
    run_cli,
    to_batch,
)

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

ROOT = Path(__file__).parents[2]
TOLERANCE = 0.05
TINY_FIXED_SCALE = ModelConfig(EdsrConfig(4, 1), FixedScaleConfig(), (2,))


@pytest.fixture(scope="module")
def bundled(tmp_path_factory):
    path = tmp_path_factory.mktemp("onnx") / "bundled.onnx"
    subprocess.run(
        [sys.executable, ROOT / "export/to_onnx.py", "--dynamic-scale", "-o", path], check=True
    )
    return path


@pytest.fixture(scope="module")
def global_graph(tmp_path_factory, small_global_model):
    path = tmp_path_factory.mktemp("onnx") / "global.onnx"
    assert (
        run_cli("export --dynamic-scale --max-scale 10 --model", small_global_model, "-o", path)
        == 0
    )
    return path


@pytest.fixture
def small_local_model(directory):
    network = create_seeded_network(ModelConfig(ConvConfig(16, 1), LocalConfig(2, 8, 16)))
    network.backbone.to_pixels.weight /= 16
    save_network(network, "local.safetensors")
    return network


@pytest.mark.parametrize(
    ("shape", "request_"),
    [
        ((1, 1), {"scale": 2}),
        ((1, 9), {"size": (10, 1)}),
        ((30, 260), {"scale": 1.37}),
        ((13, 11), {"scale": 11}),
        ((40, 50), {"size": (31, 99), "box": (3.5, 2, 20, 33.3)}),
    ],
    ids=str,
)
def test_local_graph_matches_torch(bundled, shape, request_):
    pixels = create_image(*shape)
    assert (
        compute_max_error(
            load(bundled, device="cpu")(pixels, **request_), load()(pixels, **request_)
        )
        <= TOLERANCE
    )


@pytest.mark.parametrize(
    ("options", "scale"),
    [({}, 2.7), ({"tiling": "paper"}, 2), ({"direct": True}, 1.375), ({"direct": True}, 10)],
)
def test_global_graph_matches_torch(global_graph, small_global_model, options, scale):
    pixels = create_image(30, 61 if scale < 10 else 20)
    expected = load(small_global_model, **options)(pixels, scale)
    assert compute_max_error(load(global_graph, **options)(pixels, scale), expected) <= TOLERANCE


@pytest.mark.parametrize(("first_query", "query_count"), [(0, 5760), (44, 5000), (91, 17)])
def test_queries_on_a_pixel_keep_their_floor_in_a_rounded_box(first_query, query_count):
    start, end = torch.tensor([first_query / 3, (first_query + query_count) / 3])
    positions = graph._locate_cells(torch.arange(query_count) * 2, 2, start, end, 2 * query_count)
    thirds = torch.arange(query_count) + first_query - 1  # the centers at x6
    assert positions.floor_index.equal((thirds // 3).int())
    assert not positions.fraction[thirds % 3 == 0].any()


def test_one_call_is_accurate_at_far_edge_of_wide_frame(bundled):
    images = np.random.default_rng(0).integers(0, 2, (1, 3, 2, 3840)).astype(np.float32)
    inputs = {"image": images, "size": np.array([3, 5003]), "box": np.float32([0, 0, 3840, 2])}
    (actual,) = onnxruntime.InferenceSession(bundled).run(None, inputs)
    expected = load()(torch.from_numpy(images), size=(5003, 3))
    assert compute_max_error(actual.clip(0, 1), expected) <= 0.01


def test_graph_preserves_gray(bundled):
    gray = load(bundled, device="cpu")(draw_line_art(), 4)[:, : 4 * 26]
    assert (gray == gray[..., :1]).all()


def test_graphs_follow_documented_interface(bundled, global_graph):
    model = onnx.load(bundled)
    onnx.checker.check_model(model)
    assert {node.domain for node in model.graph.node} == {""}
    assert str(ROOT).encode() not in bundled.read_bytes()
    (manifest,) = (
        json.loads(entry.value) for entry in model.metadata_props if entry.key == "aris_deploy"
    )
    assert (manifest["format_version"], manifest["tiling"]["halo"]) == (
        1,
        load().config.backbone.halo,
    )

    pixels, session = create_image(9, 12), onnxruntime.InferenceSession(bundled)
    inputs = {
        "image": to_batch(pixels).numpy(),
        "size": np.array([25, 31]),
        "box": np.float32([0, 0, 12, 9]),
    }
    (result,) = session.run(["upscaled"], inputs)
    assert (
        compute_max_error(result[0].transpose(1, 2, 0).clip(0, 1), load()(pixels, size=(31, 25)))
        <= TOLERANCE
    )

    assert "MultiHeadAttention" in {node.op_type for node in onnx.load(global_graph).graph.node}
    session = onnxruntime.InferenceSession(global_graph)
    for size in ([100, 100], [96, 102], [486, 486]):
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            session.run(
                None, {"image": np.zeros((1, 3, 48, 48), np.float32), "size": np.array(size)}
            )


def test_concurrent_calls_match_torch_for_each_image_type(bundled):
    onnx_upscaler, torch_upscaler, pixels = load(bundled), load(), create_image(14, 15)
    images = [
        (np.dstack([pixels, pixels[..., 0]]) * 65535).astype(np.uint16),
        to_batch(pixels).bfloat16(),
        draw_sample((14, 15)).convert("LA"),
    ]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda image: onnx_upscaler(image, 2.2), images))
    for image, result, tolerance in zip(images, results, (13, 2**-8, 1), strict=True):
        actual, expected = (
            torch.as_tensor(output if torch.is_tensor(output) else np.array(output)).double()
            for output in (result, torch_upscaler(image, 2.2))
        )
        assert type(result) is type(torch_upscaler(image, 1))
        assert (actual - expected).abs().max() <= tolerance


def test_budget_sets_tile_size_or_error_suggests_torch(bundled, global_graph, monkeypatch):
    upscaler, pixels = load(bundled, max_memory="1GiB"), create_image(40, 45)
    unconstrained = upscaler(pixels, 2.7)
    upscaler.max_memory = find_min_budget(upscaler, pixels, 2.7)
    calls = record_calls(monkeypatch, upscaler.backend, "execute")
    assert compute_max_error(upscaler(pixels, 2.7), unconstrained) <= TOLERANCE
    assert len(calls) > 4
    with pytest.raises(aris_deploy.BudgetError, match="the torch backend chunks"):
        load(global_graph, max_memory="22MiB")(pixels, 8)


@pytest.mark.usefixtures("small_local_model")
def test_images_outside_limits_are_tiled_or_padded(monkeypatch):
    limits = "--min-size 32x24 --max-side 48x40 --max-scale 3 --max-batch 1 --strips 3"
    assert (
        run_cli(f"export --dynamic-scale --model local.safetensors --precision fp16 {limits}") == 0
    )
    upscaler, reference, pixels = (
        aris_deploy.load("model.onnx"),
        load("local.safetensors"),
        create_image(50, 110),
    )
    calls = record_calls(monkeypatch, upscaler.backend, "execute")
    assert compute_psnr(upscaler(pixels, 2.7), reference(pixels, 2.7)) >= 60
    assert (
        compute_psnr(
            upscaler(pixels[:20, :20], 2)[:20, :20], reference(pixels[:20, :20], 2)[:20, :20]
        )
        >= 60
    )
    assert upscaler(np.zeros((3, 3, 4), np.uint8), 7).shape == (21, 21, 4)
    for inputs, _ in calls:
        assert len(inputs["image"]) == 1
        height, width = inputs["image"].shape[2:]
        assert (24 <= height <= 40, 32 <= width <= 48) == (True, True)
        assert (inputs["size"] <= upscaler.backend.manifest.max_output_shape).all()


@pytest.mark.usefixtures("small_local_model")
def test_fixed_scale_uint8_graph_tiles_without_seams():
    assert run_cli("export --scale 1.5 --uint8 --strips 4 --model local.safetensors") == 0
    session, pixels = onnxruntime.InferenceSession("model.onnx"), np.asarray(draw_sample((300, 20)))
    expected = load("local.safetensors")(pixels, 1.5).astype(int)
    assert np.abs(session.run(None, {"image": pixels[None]})[0][0] - expected).max() <= 1
    upscaler = load("model.onnx")
    assert np.abs(upscaler(pixels, 1.5) - expected).max() <= 1
    assert upscaler(pixels[:7, :9], 2).shape == (14, 18, 3)
    with pytest.raises(aris_deploy.InputError, match="8-bit"):
        upscaler(pixels.astype(np.uint16), 1.5)


@pytest.mark.usefixtures("small_local_model")
def test_whole_image_graph_takes_image_and_size():
    options = "--whole-image --max-size 40x30 --strips 5"
    assert run_cli(f"export --dynamic-scale {options} --model local.safetensors") == 0
    session, reference = onnxruntime.InferenceSession("model.onnx"), load("local.safetensors")
    for shape, size in (((1, 1), (1, 1)), ((3, 9), (7, 20)), ((30, 17), (71, 50))):
        pixels = create_image(*shape) if shape[0] > 1 else np.full((1, 1, 3), 0.25, np.float32)
        (result,) = session.run(None, {"image": to_batch(pixels).numpy(), "size": np.array(size)})
        expected = reference(pixels, size=size[::-1])
        assert compute_max_error(result[0].transpose(1, 2, 0).clip(0, 1), expected) <= TOLERANCE
    upscaler, request = load("model.onnx"), {"scale": 2.7, "box": (3, 2, 15, 20)}
    assert compute_max_error(upscaler(pixels, **request), reference(pixels, **request)) <= TOLERANCE
    with pytest.raises(aris_deploy.InputError, match="can neither tile nor pad"):
        upscaler(create_image(31, 17), 2)


def test_python_example_matches_package(bundled, directory, monkeypatch):
    low_resolution = draw_sample((211, 21))
    low_resolution.save("in.png")
    monkeypatch.setattr(sys, "argv", ["example", str(bundled), "in.png", "out.png", "2.7"])
    runpy.run_path(str(ROOT / "export/examples/onnxruntime_python.py"))
    difference = np.abs(np.asarray(Image.open("out.png"), int) - load()(low_resolution, 2.7))
    assert difference.max() <= 1
    assert difference.mean() < 0.01


def test_incorrect_or_overflowing_export_is_not_written(small_local_model, monkeypatch, capsys):
    line = "export --dynamic-scale --model local.safetensors"
    with monkeypatch.context() as patch:
        original = graph._locate_cells
        patch.setattr(
            graph,
            "_locate_cells",
            lambda edges, cell, start, *others: original(edges, cell, start + 0.01, *others),
        )
        assert run_cli(line) == 1
    assert "differs from the reference" in capsys.readouterr().err

    small_local_model.plugin.feed_forward.expand.weight *= 2e4
    small_local_model.plugin.feed_forward.contract.weight /= 2e4
    save_network(small_local_model, "local.safetensors")
    assert run_cli(f"{line} --precision fp16") == 1
    assert "past fp16" in capsys.readouterr().err
    assert not Path("model.onnx").exists()


def test_cached_export_is_rebuilt_only_when_corrupt(
    small_local_model, monkeypatch, caplog, directory
):
    monkeypatch.setenv("ARIS_CACHE", "cache")
    pixels = create_image(9, 9)
    for is_corrupt in (False, False, True):
        for path in directory.glob("cache/exports/*.onnx"):
            path.write_bytes(path.read_bytes()[: 100 if is_corrupt else None])
        upscaler = load("local.safetensors", backend="onnx")
        assert (
            compute_max_error(upscaler(pixels, 2), load("local.safetensors")(pixels, 2))
            <= TOLERANCE
        )
    first, second = (record.message for record in caplog.records if "exporting" in record.message)
    assert "first use" in first
    assert "cannot load" in second


def test_unwritable_cache_warns_and_still_runs(directory, monkeypatch, caplog):
    save_network(create_seeded_network(TINY_FIXED_SCALE), "tiny.safetensors")
    # A file, since root can write to a read-only directory.
    Path("cache").touch()
    monkeypatch.setenv("ARIS_CACHE", "cache")
    pixels = create_image(9, 9)
    actual = load("tiny.safetensors", backend="onnx")(pixels, 2)
    assert compute_max_error(actual, load("tiny.safetensors")(pixels, 2)) <= TOLERANCE
    assert "set ARIS_CACHE" in caplog.text


def test_running_graph_does_not_import_torch(bundled, directory):
    draw_sample((12, 10)).save("in.png")
    line = ["upscale", "in.png", "-o", "out.png", "--scale", "2", "--model", bundled]
    command = [sys.executable, "-X", "importtime", "-m", "aris_deploy", *line]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "torch" not in {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert Image.open("out.png").size == (24, 20)


def test_unsupported_file_or_options_are_rejected(bundled, directory):
    model = onnx.load(bundled)
    del model.metadata_props[:]
    onnx.save(model, "external.onnx")
    for path, options, message in [
        ("external.onnx", {}, "not made by `aris export`"),
        (bundled, {"precision": "fp16"}, "exported in fp32"),
        (bundled, {"backend": "triton"}, "needs the checkpoint"),
        (bundled, {"device": "cuda:99"}, "no CUDA|not available"),
        (bundled, {"provider": "directml"}, "has no Dml: .* onnxruntime-directml"),
        (bundled, {"provider": "metal"}, "provider must be one of"),
        (bundled, {"provider": "openvino:tpu"}, "must be directml:N or openvino:cpu"),
        (bundled, {"provider": "cpu", "device": "cuda"}, "does not run on device"),
        ("default", {"provider": "cpu", "backend": "torch"}, "is for backend 'onnx'"),
    ]:
        with pytest.raises(aris_deploy.ArisError, match=message):
            load(path, **options)


def test_convolution_left_on_cpu_is_rejected(bundled, monkeypatch):
    # This provider is in every ONNX Runtime wheel, and takes no node.
    monkeypatch.setitem(onnx_session.PROVIDERS, "coreml", ("AzureExecutionProvider", ""))
    monkeypatch.setattr(onnx_session.Provider, "get_options", lambda *_: {})
    with pytest.raises(aris_deploy.BackendError, match=r"leaves this graph's .*Conv on the CPU"):
        load(bundled, provider="coreml")


def test_half_graph_has_no_float32_product_that_tf32_would_round(small_local_model):
    assert run_cli("export --dynamic-scale --model local.safetensors --precision fp16") == 0
    (path,) = Path().glob("*.onnx")
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    dtypes = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    products = [node for node in graph.node if node.op_type in ("Conv", "MatMul", "Gemm", "Einsum")]
    assert {dtypes[node.output[0]] for node in products} == {onnx.TensorProto.FLOAT16}


def test_budget_bounds_cuda_arena_option():
    provider = onnx_session.Provider("cuda", "1")
    assert provider.get_options(2**28)["gpu_mem_limit"] == 2**28
    assert "gpu_mem_limit" not in provider.get_options(None)


def test_openvino_provider_matches_torch(bundled, directory):
    if not (python := os.environ.get("ARIS_OPENVINO_PYTHON")):
        pytest.skip("needs an interpreter with onnxruntime-openvino in ARIS_OPENVINO_PYTHON")
    low_resolution = draw_sample((230, 30))
    low_resolution.save("in.png")
    line = ["upscale", "in.png", "-o", "out.png", "--scale", "2.7", "--provider", "openvino"]
    command = [python, "-m", "aris_deploy", *line, "--model", bundled]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert np.abs(np.asarray(Image.open("out.png"), int) - load()(low_resolution, 2.7)).max() <= 1


def test_cpp_example_matches_python(bundled, directory):
    prefix = Path(os.environ.get("ARIS_CPP_PREFIX", ROOT / ".venv/cpp"))
    if not (prefix.is_dir() and shutil.which("cmake")):
        pytest.skip("needs CMake, and ONNX Runtime's C++ library in ARIS_CPP_PREFIX")
    source = ROOT / "export/examples/onnxruntime_cpp"
    subprocess.run(
        ["cmake", "-S", source, "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}"], check=True
    )
    subprocess.run(["cmake", "--build", "build"], check=True)
    low_resolution = draw_sample((211, 107))
    low_resolution.save("in.ppm")
    subprocess.run(["build/upscale", bundled, "in.ppm", "out.ppm", "2.7"], check=True)
    difference = np.abs(np.asarray(Image.open("out.ppm"), int) - load()(low_resolution, 2.7))
    assert difference.max() <= 1
    assert difference.mean() < 0.01
