"""Backend selection, accuracy and fallbacks."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

import aris_deploy
from aris_deploy.diagnosis.backends import probe_backends
from aris_deploy.models.checkpoint import load_network, save_network
from aris_deploy.models.config import ModelConfig
from aris_deploy.models.seeded import create_seeded_network
from aris_deploy.runtime.backends.pytorch import TorchBackend
from aris_deploy.runtime.backends.selection import (
    BackendConfig,
    Hardware,
    inspect_hardware,
    select_backend,
)
from aris_kernels.launch import Launch
from support import (
    CPU,
    DEVICE,
    FP32_LIMIT,
    MIN_PSNR,
    SMALL_GLOBAL,
    compute_max_error,
    compute_psnr,
    create_image,
    create_upscaler,
    load,
    needs_cuda,
    needs_triton,
    record_calls,
    run_cli,
)

CUDA = torch.device("cuda", 0)
BASELINE_CPU = Hardware(CPU, fast_bf16=False, triton_unavailable_reason="it needs a CUDA device")
AMPERE = Hardware(CUDA, fast_bf16=True, triton_unavailable_reason=None)
VOLTA = Hardware(CUDA, fast_bf16=False, triton_unavailable_reason="too old")
INTERPRETER = replace(BASELINE_CPU, interprets_triton=True)


@pytest.fixture(scope="module")
def small_global_model(tmp_path_factory):
    """With tiles of 24 pixels, which the interpreter runs in a quarter of the time."""
    path = tmp_path_factory.mktemp("models") / "global.safetensors"
    config = replace(SMALL_GLOBAL, plugin=replace(SMALL_GLOBAL.plugin, tile=24))
    save_network(create_seeded_network(config), path)
    return path


@pytest.mark.parametrize(
    ("hardware", "config", "expected"),
    [
        (BASELINE_CPU, ModelConfig(), ("torch", "fp32")),
        (INTERPRETER, ModelConfig(), ("torch", "fp32")),
        (replace(BASELINE_CPU, fast_bf16=True), ModelConfig(), ("torch", "fp32")),
        (replace(BASELINE_CPU, fast_bf16=True), SMALL_GLOBAL, ("torch", "bf16")),
        (AMPERE, ModelConfig(), ("triton", "fp16")),
        (AMPERE, SMALL_GLOBAL, ("triton", "bf16")),
        (VOLTA, SMALL_GLOBAL, ("torch", "fp16")),
    ],
)
def test_auto_selects_backend_and_precision_for_hardware(hardware, config, expected):
    backend_config = select_backend("auto", "auto", hardware, config)
    assert (backend_config.backend, backend_config.precision) == expected


def test_gpu_without_bf16_keeps_transformer_residual_in_fp32(caplog):
    backend_config = select_backend("auto", "auto", VOLTA, SMALL_GLOBAL)
    assert backend_config.fp32_residual
    assert not select_backend("auto", "fp16", AMPERE, SMALL_GLOBAL).fp32_residual
    assert "sums and norms in fp32" in str(probe_backends(VOLTA)[0])

    # Each block adds 40,000 to the residual and the last subtracts it: only the sum overflows.
    network, pixels = create_seeded_network(SMALL_GLOBAL), create_image(20, 20)
    group = network.backbone.groups[0]
    for block in group.blocks:
        block.feed_forward.contract.bias[0] = 4e4
    group.overlapping.feed_forward.contract.bias[0] = -4e4
    group.conv.weight[:, 0] = 0
    expected = create_upscaler(network)(pixels, 2)
    for fp32_residual in (True, False):
        caplog.clear()
        local_config = replace(
            backend_config, device=DEVICE, fp32_residual=fp32_residual, allow_fp32_fallback=False
        )
        backend = TorchBackend(network, local_config)
        assert (
            compute_psnr(aris_deploy.Upscaler(backend)(pixels, 2) + 1e-9, expected)
            >= MIN_PSNR["fp16"]
        )
        assert ("not finite" in caplog.text) != fp32_residual


def test_doctor_check_reports_parity_of_each_backend(capsys, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert run_cli("doctor --check") == 0
    report = capsys.readouterr().out
    assert f"torch {torch.__version__.partition('+')[0]}" in report
    assert "ok      shallow HAT-ARIS, torch on" in report

    store = TorchBackend.store
    monkeypatch.setattr(
        TorchBackend,
        "store",
        lambda backend, block, target: store(
            backend, block + 0.01 * (backend.name == "torch"), target
        ),
    )
    assert run_cli("doctor --check") == 1
    assert "FAILED  bundled, torch on" in capsys.readouterr().out


def test_out_buffer_is_validated_and_filled():
    upscaler, pixels = load(), create_image(9, 9)
    upscaler.warmup((9, 9), (2,))
    out = np.full((18, 18, 3), np.nan, np.float32)
    assert upscaler(pixels, 2, out=out) is out
    assert np.array_equal(out, upscaler(pixels, 2))
    for image, invalid_out in [
        (pixels, out[:17]),
        (pixels, out.astype("f8")),
        (out[:9, :9], out),
        (pixels, torch.tensor(out)),
    ]:
        with pytest.raises(aris_deploy.InputError, match="`out` must"):
            upscaler(image, 2, out=invalid_out)


def test_reference_backend_defaults_to_fp32():
    assert select_backend("reference", "auto", AMPERE, ModelConfig()).precision == "fp32"


@pytest.mark.parametrize(
    ("backend", "precision", "hardware", "cause"),
    [
        ("triton", "auto", BASELINE_CPU, "needs a CUDA device"),
        ("triton", "auto", VOLTA, "too old"),
        ("triton", "bf16", INTERPRETER, "interpreter"),
        ("torch", "bf16", VOLTA, "no bf16"),
        ("tensorrt", "auto", AMPERE, "not available"),
        ("auto", "int8", AMPERE, "precision"),
    ],
)
def test_unsupported_backend_or_precision_raises(backend, precision, hardware, cause):
    with pytest.raises(aris_deploy.BackendError, match=cause):
        select_backend(backend, precision, hardware, ModelConfig())


@pytest.mark.parametrize("device", ["cuda:99", "gpu", "meta"])
def test_unavailable_device_raises(device):
    with pytest.raises(aris_deploy.BackendError, match=device):
        inspect_hardware(device)


@pytest.mark.parametrize(
    ("backend", "precision"),
    [
        ("torch", "fp32"),
        ("torch", "fp16"),
        ("torch", "bf16"),
        pytest.param("triton", "fp32", marks=needs_triton),
        pytest.param("triton", "fp16", marks=needs_triton),
        pytest.param("triton", "bf16", marks=needs_cuda),
    ],
)
def test_backend_output_matches_reference(small_model, backend, precision, caplog):
    pixels, request = create_image(19, 23), {"size": (37, 26)}
    expected = load(small_model, backend="reference", device="cpu", direct=True)(pixels, **request)
    result = load(small_model, backend=backend, precision=precision, direct=True)(pixels, **request)
    assert all(record.levelname == "INFO" for record in caplog.records)  # a fallback would warn
    if precision == "fp32":
        assert compute_max_error(result, expected) <= FP32_LIMIT
    else:
        assert MIN_PSNR[precision] <= compute_psnr(result, expected) < 120


@needs_triton
def test_triton_backend_launches_expected_kernels(small_model, monkeypatch):
    launches = record_calls(monkeypatch, Launch, "run")
    load(small_model, backend="triton", precision="fp16", direct=True)(create_image(8, 8), 1.125)
    expected_kernels = (
        {"attention", "fourier", "window_attention", "norm", "fold"}
        | {"norm_linear", "channel_gate", "block_output"}
        if small_model.stem == "global"
        else {"differences", "conv3x3", "offset_table", "local_decoder", "reconstruction"}
    )
    launched = {launch.kernel.__name__.removesuffix("_kernel") for (launch,) in launches}
    assert launched - {"linear"} == expected_kernels  # on a GPU, the autotuner may select cuBLAS


def induce_fp16_overflow(network):
    """Rescale one feed-forward layer so that its activations exceed fp16's maximum, 65504."""
    plugin = network.requires_grad_(False).plugin
    layer = plugin.feed_forward if hasattr(plugin, "feed_forward") else plugin.head
    gain = 6e4 / layer.expand.weight.abs().max()
    for weight in layer.expand.parameters():
        weight *= gain
    layer.contract.weight /= gain
    if hasattr(plugin, "feed_forward"):  # whose features are small in a shallow network
        network.backbone.stem.weight *= 8
        network.backbone.to_pixels.weight /= 8
    return network


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=needs_triton)])
def test_fp16_overflow_falls_back_to_fp32(small_model, backend, caplog):
    network = induce_fp16_overflow(load_network(small_model))
    upscaler = create_upscaler(network, backend, "fp16", direct=True)
    pixels = np.random.default_rng(0).integers(0, 2, (8, 16, 3)).astype(np.float32)
    expected = create_upscaler(network, direct=True)(pixels, 1.125)
    assert compute_max_error(upscaler(pixels, 1.125), expected) <= FP32_LIMIT
    assert "not finite in fp16" in caplog.text
    assert upscaler.backend.precision == "fp16"


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_non_finite_output_in_fp32_raises(precision):
    network = create_seeded_network(ModelConfig())
    network.backbone.to_pixels.weight[0, 0, 0, 0] = float("inf")
    with pytest.raises(aris_deploy.NonFiniteError, match="fp32"):
        create_upscaler(network, precision=precision)(
            (create_image(9, 9) * 255).astype(np.uint8), 2
        )


@pytest.fixture
def faulty_kernel(monkeypatch):
    kernel, run = pytest.importorskip("aris_kernels.local_decoder.kernel"), Launch.run
    kernel.self_check.cache_clear()
    skipped = kernel.local_decoder_kernel
    monkeypatch.setattr(Launch, "run", lambda launch: run(launch) * (launch.kernel is not skipped))


@pytest.mark.usefixtures("faulty_kernel")
def test_explicit_backend_with_faulty_kernel_raises(small_local_model):
    with pytest.raises(aris_deploy.BackendError, match="local_decoder"):
        load(small_local_model, backend="triton", precision="fp16")(create_image(9, 9), 2)


@pytest.mark.usefixtures("faulty_kernel")
def test_auto_backend_with_faulty_kernel_falls_back_and_logs(small_local_model, caplog):
    backend_config = BackendConfig("triton", DEVICE, "fp16", allow_backend_fallback=True)
    upscaler, pixels = (
        aris_deploy.Upscaler(TorchBackend(load_network(small_local_model), backend_config)),
        create_image(9, 9),
    )
    expected = load(small_local_model, backend="torch", precision="fp16")(pixels, 2)
    assert compute_max_error(upscaler(pixels, 2), expected) <= FP32_LIMIT
    assert "falling back to torch" in caplog.text
    assert upscaler.backend.name == "torch"


def test_upscaler_ignores_and_restores_torch_settings():
    upscaler, pixels = load(), create_image(12, 12)
    upscaler(pixels, 2)  # on a GPU, later calls are tuned, and so round differently
    expected, before = upscaler(pixels, 2), torch.backends.cudnn.conv.fp32_precision
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert np.array_equal(upscaler(pixels, 2), expected)
    assert torch.backends.cudnn.conv.fp32_precision == before
    assert torch.is_grad_enabled()


# For each combination of settings, compare inheritance before and after an execution context.
PRECISION_INHERITANCE_SCRIPT = """
from itertools import product

import torch

import aris_deploy

backends, cudnn = torch.backends, torch.backends.cudnn
backend = aris_deploy.load(device="cpu").backend
PRECISIONS = ("none", "ieee", "tf32")


def read_effective_precisions():
    original, effective = backends.fp32_precision, []
    for backends.fp32_precision in PRECISIONS:
        effective.append((cudnn.fp32_precision, cudnn.conv.fp32_precision))
    backends.fp32_precision = original
    return original, effective


for settings in product((None, *PRECISIONS), PRECISIONS, PRECISIONS):
    conv_precision, cudnn.fp32_precision, backends.fp32_precision = settings
    if conv_precision:
        cudnn.conv.fp32_precision = conv_precision
    expected = read_effective_precisions()
    with backend.execution_context():
        assert cudnn.conv.fp32_precision == "ieee", settings
    assert read_effective_precisions() == expected, settings
"""


def test_execution_context_preserves_fp32_precision_inheritance():
    # In a subprocess, since torch's initial convolution setting cannot be restored once assigned.
    command = [sys.executable, "-c", PRECISION_INHERITANCE_SCRIPT]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_threads_can_share_an_upscaler(small_global_model):
    upscaler, pixels = load(small_global_model, direct=True), create_image(20, 20)
    scales = [1.25, 1.5, 1.75] * 2
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda scale: upscaler(pixels, scale), scales))
    for scale, result in zip(scales, results, strict=True):
        assert compute_max_error(result, upscaler(pixels, scale)) <= FP32_LIMIT
