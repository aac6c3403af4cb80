"""Comparing an export with the reference, at sizes other than the traced ones."""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import torch

from aris_deploy.core.errors import BackendError
from aris_deploy.core.geometry import AxisGrid, Shape, round_half_up
from aris_deploy.images.sample import draw_sample_planes
from aris_deploy.models.manifest import Manifest
from aris_deploy.models.network_base import Network
from aris_deploy.runtime.backends.exported import ExportedBackend
from aris_kernels import FUSED_OPS

FP32_LIMIT = 0.05  # maximum absolute error, on a 0..255 scale
MIN_PSNR = {"fp16": 60, "bf16": 50}
MAX_CHECKED_SCALE = 8
MAX_ADDED_PIXELS = 256
REFERENCE_CHUNK = 256**2


class CheckCase(NamedTuple):
    images: Any  # (batch, 3, height, width) in 0..1
    size: Shape
    box: tuple[float, float, float, float]


def check_export(backend: ExportedBackend, network: Network) -> str:
    """Run `backend` and `network` on the same images, and return a summary of the error.

    Raises:
        BackendError: The error exceeds the precision's tolerance, or fp16 would overflow.
    """
    manifest, max_error, max_mse = backend.manifest, 0.0, 0.0
    for case in _generate_cases(manifest):
        expected, max_activation = _run_reference(network, case)
        # A CPU computes fp16 graphs in float32, and so would not overflow where a GPU will.
        if manifest.precision == "fp16" and max_activation > torch.finfo(torch.float16).max:
            raise BackendError(
                f"activations reach {max_activation:.3g}, past fp16: export in bf16 or fp32"
            )
        actual = np.empty_like(expected)
        with backend.execution_context():
            box = np.array(case.box, np.float32)
            backend.store(backend.run_graph(backend.upload(case.images), case.size, box), actual)
        error = np.abs(actual - (expected.clip(0, 1) if manifest.uint8 else expected)) * 255
        error = np.maximum(error - 0.5 * manifest.uint8, 0)  # excludes uint8 rounding
        max_error = np.maximum(max_error, error.max())
        max_mse = np.maximum(max_mse, np.mean(error**2))
    if manifest.precision == "fp32":
        passed = bool(max_error <= FP32_LIMIT)
        summary = f"{max_error:.2g} of 255 (the limit is {FP32_LIMIT})"
    else:
        psnr, min_psnr = 10 * np.log10(255**2 / (max_mse + 1e-12)), MIN_PSNR[manifest.precision]
        passed, summary = bool(psnr >= min_psnr), f"{psnr:.1f} dB (the limit is {min_psnr})"
    if not passed:
        raise BackendError(f"the export differs from the reference: {summary}")
    return f"matches the reference with {backend}: {summary}"


def _generate_cases(manifest: Manifest) -> Iterator[CheckCase]:
    config, limits, step = manifest.config, manifest.limits, manifest.config.spec.input_step
    max_scale = min(limits.largest_scale, max(config.scales), MAX_CHECKED_SCALE)
    for batch, sizes, scales in ((2, (23, 31), (1.7, 2.3)), (1, (32, 17), (max_scale, 1.2))):
        height, width = (
            min(max(-(-length // step) * step, min_length), max_length)
            for length, min_length, max_length in zip(
                sizes, limits.min_shape, limits.max_shape, strict=True
            )
        )
        box = (0.0, 0.0, float(width), float(height))
        if limits.fixed_scale:
            scale = Fraction(str(limits.fixed_scale))
            size = round_half_up(height * scale), round_half_up(width * scale)
        elif not (spec := config.spec).is_continuous:
            query_count = int(spec.tile_size * min(scales[0], max_scale, 3) // spec.output_step)
            size = (query_count * spec.output_step,) * 2
        else:
            # A large static input is checked at a low scale, since the reference holds it whole.
            size = (
                math.floor(height * min(scales[0], max_scale, 1 + MAX_ADDED_PIXELS / height)),
                math.floor(width * min(scales[1], max_scale, 1 + MAX_ADDED_PIXELS / width)),
            )
            if batch > 1 and not limits.whole_image:
                box = 1.25, 0.5, width - 0.75, height - 2.0
        yield CheckCase(_create_images(height, width)[-batch:], size, box)
        if (
            limits.fixed_scale
            and limits.min_shape == limits.max_shape
            and limits.largest_batch == 1
        ):
            return  # the graph has no other shape


def _create_images(height: int, width: int) -> Any:
    """Return a batch of the sample image and of binary noise, which has maximum contrast."""
    sample = draw_sample_planes((width, height))
    noise = np.random.default_rng(0).integers(0, 2, sample.shape)
    return np.stack([sample, noise]).astype(np.float32)


@torch.no_grad()
def _run_reference(network: Network, case: CheckCase) -> tuple[Any, float]:
    """Return the reference output, and the maximum absolute activation of any layer."""
    max_activations = [0.0]

    def record_max(module: object, inputs: object, output: object) -> None:
        if isinstance(output, torch.Tensor):
            max_activations.append(float(output.abs().max()))

    left, top, right, bottom = map(Fraction, case.box)
    height, width = case.size
    grids = (
        AxisGrid(height, (bottom - top) / height, top),
        AxisGrid(width, (right - left) / width, left),
    )
    hooks = [module.register_forward_hook(record_max) for module in network.modules()]
    try:
        output = network(torch.from_numpy(case.images), grids, ops=FUSED_OPS, chunk=REFERENCE_CHUNK)
        return output.numpy(), max(max_activations)
    finally:
        for hook in hooks:
            hook.remove()
