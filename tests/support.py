"""Models, images and metrics shared by several test modules."""

import importlib.util

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import aris_deploy
from aris_deploy.cli import main
from aris_deploy.core.geometry import create_grids
from aris_deploy.images.sample import draw_sample
from aris_deploy.models.backbones.config import ConvConfig, HatConfig
from aris_deploy.models.config import ModelConfig
from aris_deploy.models.families.global_.config import GlobalConfig
from aris_deploy.runtime.backends.pytorch import TorchBackend
from aris_deploy.runtime.backends.selection import inspect_hardware, select_backend
from aris_deploy.runtime.options import RuntimeOptions

# The documented limits, stated here so that the product cannot loosen its own tests.
FP32_LIMIT = 0.01
MIN_PSNR = {"fp16": 66, "bf16": 50}
KERNEL_ERROR_LIMITS = {torch.float32: 1e-4, torch.float16: 2.0**-8, torch.bfloat16: 2.0**-5}

CPU = torch.device("cpu")
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else CPU
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
needs_x86 = pytest.mark.skipif(
    not torch.cpu.get_capabilities().get("avx2"), reason="needs an x86 processor"
)
needs_cuda = pytest.mark.skipif(DEVICE == CPU, reason="needs a CUDA device")

# Triton's interpreter computes bf16 matmuls incorrectly.
KERNEL_DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=needs_cuda)]

# The released model's structure and tile size. Its head sizes, 18 and 6, are not powers of two.
SMALL_HAT = HatConfig(4, 12, 1, 2, 2, 8, 16, overlapping_window=12, conv_width=4, gate_width=2)
SMALL_PLUGIN = GlobalConfig(heads=2, encoder_layers=1, decoder_layers=2, feed_forward=24)
SMALL_GLOBAL = ModelConfig(SMALL_HAT, SMALL_PLUGIN, (2, 3, 4, 6, 8))
CUBIC_GLOBAL = ModelConfig(ConvConfig(4, 1), GlobalConfig(48, 3, 1, 1, 1, 4), (2, 3, 4))


def create_upscaler(network, backend="torch", precision="fp32", device=None, **options):
    backend_config = select_backend(backend, precision, inspect_hardware(device), network.config)
    return aris_deploy.Upscaler(TorchBackend(network, backend_config), RuntimeOptions(**options))


def load(model=None, **options):
    """Call `aris_deploy.load`, with the precision defaulting to fp32 on every device."""
    return aris_deploy.load(model, **{"precision": "fp32", **options})


def run_cli(command_line, *extra_arguments):
    """Run the CLI in this process and return its exit code."""
    try:
        return main([*command_line.split(), *map(str, extra_arguments)])
    except SystemExit as exit_error:
        return exit_error.code


def create_image(height, width):
    """Return float32 RGB in 0..1, with edges and noise."""
    sample = np.asarray(draw_sample((width, height)), np.float32) / 255
    return (0.05 + 0.85 * sample + 0.05 * np.random.default_rng(0).random(sample.shape)).astype(
        "f4"
    )


def draw_line_art():
    """One-pixel black lines on white as float RGB, with a red band from column 30 on."""
    image = Image.new("RGB", (36, 20), "white")
    draw = ImageDraw.Draw(image)
    draw.ellipse((2, 2, 17, 17), None, "black")
    draw.line((0, 3, 29, 15), "black")
    draw.rectangle((30, 0, 35, 19), "red")
    return np.asarray(image, np.float32) / 255


def draw_dots():
    """Isolated black pixels on white as float RGB, which saturate the local attention."""
    return (np.random.default_rng(0).random((40, 44, 1)) > 0.03).repeat(3, 2).astype(np.float32)


def write_training_images(directory):
    directory.mkdir()
    for index in range(3):
        draw_sample((130, 110 + index)).rotate(20 * index).save(directory / f"{index}.png")


def get_tile_grids(grid_size, tile_size=48):
    """The grids on which a global model decodes `grid_size` queries along each axis."""
    return create_grids((tile_size,) * 2, (6 * grid_size,) * 2)


def to_batch(pixels):
    return torch.tensor(pixels).permute(2, 0, 1)[None]


def compute_max_error(first, second):
    """Return the maximum absolute difference of two images in 0..1, in 8-bit levels."""
    first, second = np.asarray(first, np.float64), np.asarray(second, np.float64)
    assert first.shape == second.shape
    return np.abs(first - second).max() * 255


def compute_psnr(first, second):
    error = np.asarray(first, np.float64) - np.asarray(second, np.float64)
    return -10 * np.log10(np.mean(error**2))


def find_min_budget(upscaler, *arguments, **request):
    budget, upscaler.max_memory = upscaler.max_memory, 1
    with pytest.raises(aris_deploy.BudgetError) as error_info:
        upscaler(*arguments, **request)
    upscaler.max_memory = budget
    return error_info.value.least_bytes


def record_calls(monkeypatch, owner, name):
    """Wrap a method, and return the list that collects each call's positional arguments."""
    calls, method = [], getattr(owner, name)

    def record_and_call(*arguments):
        calls.append(arguments)
        return method(*arguments)

    monkeypatch.setattr(owner, name, record_and_call)
    return calls
