"""Tests that require a CUDA device."""

import importlib.util
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import aris_deploy
from aris_deploy.export.engine import Builder
from aris_deploy.images.sample import draw_sample
from aris_deploy.models.config import ModelConfig
from aris_deploy.models.seeded import RELEASED, SHALLOW_RELEASED, create_seeded_network
from aris_deploy.training.losses import LossModule
from aris_deploy.training.scale_sampling import ScaleSample
from aris_kernels import REFERENCE_OPS, triton_operations
from support import (
    DEVICE,
    FP32_LIMIT,
    MIN_PSNR,
    compute_max_error,
    compute_psnr,
    create_image,
    create_upscaler,
    find_min_budget,
    load,
    needs_cuda,
    run_cli,
    to_batch,
)

pytestmark = needs_cuda
needs_cupy = pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs CuPy")


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_cuda_graphs_and_autotuning_preserve_output(backend):
    upscaler = create_upscaler(create_seeded_network(SHALLOW_RELEASED), backend)
    images = create_image(100, 130), create_image(100, 130)[::-1]
    untuned = [
        create_upscaler(create_seeded_network(SHALLOW_RELEASED), backend)(frame, 2)
        for frame in images
    ]
    upscaler.warmup((130, 100), (2,))
    for pixels, expected in zip(images, untuned, strict=True):
        assert compute_max_error(upscaler(pixels, 2), expected) <= FP32_LIMIT
    assert upscaler.backend._graphs._captures
    assert backend == "torch" or upscaler.backend.autotuner.best_implementations


def test_async_transfer_matches_cpu_output():
    upscaler, pixels = load(), create_image(90, 110)
    expected = load(device="cpu")(pixels, 2.7)
    upscaler.max_memory = find_min_budget(upscaler, pixels, 2.7)
    assert compute_max_error(upscaler(pixels, 2.7), expected) <= FP32_LIMIT


def load_or_skip(backend, **options):
    try:
        return aris_deploy.load(backend=backend, device="cuda", **options)
    except aris_deploy.BackendError as error:
        if "pip install" not in str(error):
            raise
        pytest.skip(str(error))


@pytest.mark.parametrize("backend", ["auto", "onnx", "tensorrt"])
@pytest.mark.parametrize("scale", [1.5, 2.7, 8])
def test_tensors_stay_on_the_device_on_the_callers_stream(backend, scale):
    upscaler, pixels = load_or_skip(backend), to_batch(create_image(40, 600))
    expected = load(device="cpu")(pixels, scale)
    with torch.cuda.stream(torch.cuda.Stream()):
        input_buffer, out = (
            torch.zeros_like(pixels, device=DEVICE),
            torch.empty_like(expected, device=DEVICE),
        )
        source = pixels.to(DEVICE)
        torch.cuda._sleep(10**8)  # work on another stream would read the zeros
        assert upscaler(input_buffer.copy_(source), scale, out=out) is out
        assert compute_psnr(out.cpu(), expected) >= 60


@needs_cupy
@pytest.mark.parametrize("backend", ["auto", "onnx", "tensorrt"])
def test_cupy_input_returns_cupy_output(backend):
    import cupy

    result = load_or_skip(backend)(cupy.asarray(create_image(20, 30)), 2)
    assert compute_psnr(result.get(), load(device="cpu")(create_image(20, 30), 2)) >= 60


def test_onnx_runtime_does_not_round_fp32_graphs_to_tf32():
    upscaler, image = load_or_skip("onnx", precision="fp32"), create_image(60, 70)
    assert compute_max_error(upscaler(image, 2), load(device="cpu")(image, 2)) <= FP32_LIMIT


def create_random_image(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def assert_within_one_level(actual, expected):
    difference = np.abs(np.asarray(actual, int) - expected)
    assert difference.max() <= 1
    assert difference.mean() < 0.05


@pytest.mark.parametrize("model", ["default", "fast"])
def test_repeated_shape_replays_one_graph_with_new_pixels(model):
    upscaler, reference = aris_deploy.load(model), load(model, backend="reference")
    upscaler.warmup((700, 500), (2.3,))
    image = (create_image(500, 700) * 255).astype(np.uint8)
    images = image, image[::-1], image[..., ::-1]
    for actual, source in zip([upscaler(frame, 2.3) for frame in images], images, strict=True):
        assert_within_one_level(actual, reference(source, 2.3))
    assert len(upscaler.backend._graphs._captures) == 1


def test_fused_blocks_stay_within_the_budget_and_match_one_block():
    upscaler, image = aris_deploy.load(), (create_image(600, 800) * 255).astype(np.uint8)
    expected, upscaler.max_memory = upscaler(image, 3.1), 96 << 20
    upscaler(image, 3.1)  # tunes
    torch.cuda.reset_peak_memory_stats()
    allocated = torch.cuda.memory_allocated()
    assert_within_one_level(upscaler(image, 3.1), expected)
    assert 24 << 20 < torch.cuda.max_memory_allocated() - allocated <= 80 << 20


def test_fused_path_indexes_past_32_bits():
    upscaler, image = aris_deploy.load("fast"), create_random_image(64, 64, 3)
    # Rows of 2^26 bytes, so the last ones lie past 2^31 in the input and the output.
    source, output = (
        torch.zeros(3, rows, 2**26, dtype=torch.uint8, device=DEVICE) for rows in (64, 128)
    )
    source[..., :64] = to_batch(image)[0]
    upscaler(source[..., :64], 2, out=output[..., :128])
    assert_within_one_level(output[..., :128].permute(1, 2, 0).cpu(), upscaler(image, 2))


def test_half_precision_hat_is_unchanged_by_tuning_and_graphs():
    network, image = create_seeded_network(SHALLOW_RELEASED), create_image(150, 200)
    upscaler, expected = (
        create_upscaler(network, "triton", "fp16"),
        create_upscaler(network)(image, 4),
    )
    for _ in range(3):
        assert compute_psnr(upscaler(image, 4), expected) >= MIN_PSNR["fp16"]
    assert upscaler.backend._graphs._captures


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """One engine for inputs of 16 to 128 pixels."""
    try:
        Builder().import_library()
    except aris_deploy.BackendError as error:
        pytest.skip(str(error))
    path = tmp_path_factory.mktemp("engine") / "model.engine"
    assert run_cli("export --model fast --dynamic-scale --min-side 16 --max-side 128 -o", path) == 0
    return path


@needs_cupy
def test_one_engine_runs_sizes_inside_and_outside_its_profile(engine):
    upscaler, reference = aris_deploy.load(engine), load("fast")
    for shape, scale in product([(16, 16), (33, 128), (97, 61), (5, 7), (300, 211)], (1.3, 2, 7.7)):
        assert (
            compute_psnr(
                upscaler(create_image(*shape), scale), reference(create_image(*shape), scale)
            )
            >= 60
        )


@needs_cupy
def test_invalid_engine_error_suggests_export(engine, directory):
    for content in (b"of another version", engine.read_bytes()[:-1000]):
        Path("model.engine").write_bytes(content)
        with pytest.raises(aris_deploy.CheckpointError, match="export it again"):
            aris_deploy.load("model.engine")


@needs_cupy
def test_tensorrt_example_matches_upscaler(engine, directory):
    pytest.importorskip("tensorrt")
    draw_sample((120, 80)).save("input.png")
    example = Path(__file__).parents[2] / "export/examples/tensorrt_python.py"
    subprocess.run([sys.executable, example, engine, "input.png", "output.png", "2.7"], check=True)
    expected = load("fast")(Image.open("input.png"), 2.7)
    assert np.abs(np.asarray(Image.open("output.png"), int) - expected).max() <= 2


@pytest.mark.parametrize("config", [ModelConfig(), RELEASED], ids=["local", "released"])
def test_full_size_training_with_kernels_matches_reference_losses(config):
    target = to_batch(create_image(96, 96)).to(DEVICE)
    low_resolution, scale_sample = (
        torch.nn.functional.avg_pool2d(target, 2),
        ScaleSample((96, 96), (96, 96)),
    )

    def generate_losses(ops):
        loss_module = LossModule(
            create_seeded_network(config).requires_grad_().to(DEVICE), ops, torch.float32
        )
        optimizer = torch.optim.Adam(loss_module.network.parameters(), 1e-6)
        for _ in range(8):
            optimizer.zero_grad()
            (loss := loss_module(low_resolution, target, scale_sample)["pair"]).backward()
            optimizer.step()
            yield loss.item()

    with torch.backends.cudnn.flags(enabled=False):  # which would round to TF32
        assert list(generate_losses(triton_operations())) == pytest.approx(
            list(generate_losses(REFERENCE_OPS)), rel=1e-2
        )
