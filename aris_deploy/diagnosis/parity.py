"""Backend parity with the reference, on the bundled model and a shallow HAT-ARIS."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import torch

from aris_deploy.api.loading import load
from aris_deploy.core.errors import ArisError, get_first_line
from aris_deploy.core.resampling import Array
from aris_deploy.evaluation.metrics import compute_psnr
from aris_deploy.images.sample import draw_sample_planes
from aris_deploy.models import DEFAULT_MODEL
from aris_deploy.models.checkpoint import save_network
from aris_deploy.models.seeded import SHALLOW_RELEASED, create_seeded_network
from aris_deploy.runtime.backends.base import TORCH_BACKENDS
from aris_deploy.runtime.backends.selection import Hardware

FP32_LIMIT = 0.01  # maximum absolute error, on a 0..255 scale
MIN_PSNR = {"fp16": 66, "bf16": 50}
REFERENCE_CONFIG = ("reference", "cpu", "fp32")  # backend, device type and precision


@dataclass(frozen=True)
class ParityResult:
    subject: str
    passed: bool
    text: str

    def __str__(self) -> str:
        return f"{'ok' if self.passed else 'FAILED':<7} {self.subject}: {self.text}"


def compare_images(actual: Array, expected: Array, precision: str) -> tuple[bool, str]:
    """Return whether two images in 0..1 agree within `precision`'s tolerance, and the error."""
    actual, expected = (np.asarray(image, np.float64) * 255 for image in (actual, expected))
    if precision == "fp32":
        error = np.abs(actual - expected).max()
        return bool(error <= FP32_LIMIT), f"{error:.1e} of 255"
    score = compute_psnr(actual, expected)
    return score >= MIN_PSNR[precision], f"{score:.1f} dB"


def check_parity(backends: list[str], hardware: Hardware) -> Iterator[ParityResult]:
    """Compare backends with the reference backend, which runs on the CPU in fp32.

    Args:
        backends: The names of the backends to check.
        hardware: The device to run them on.

    Yields:
        One result per model, backend and precision, except `REFERENCE_CONFIG`.
    """
    image = torch.from_numpy(draw_sample_planes((47, 40)))
    with tempfile.TemporaryDirectory() as directory:
        shallow = Path(directory, "shallow.safetensors")
        save_network(create_seeded_network(SHALLOW_RELEASED), shallow)
        for name, model in (("bundled", DEFAULT_MODEL), ("shallow HAT-ARIS", shallow)):
            expected = load(model, backend="reference", device="cpu", precision="fp32")(image, 2.7)
            for backend, precision in product(backends, ("fp32", "auto")):
                is_exported = backend not in TORCH_BACKENDS
                # Exporting is slow, so those backends run one model in one precision.
                if backend == "auto" or (
                    is_exported and (model, precision) != (DEFAULT_MODEL, "auto")
                ):
                    continue
                try:
                    upscaler = load(
                        model, backend=backend, device=str(hardware.device), precision=precision
                    )
                    actual_precision = upscaler.backend.precision
                    if (backend, hardware.device.type, actual_precision) == REFERENCE_CONFIG:
                        continue  # a comparison with itself cannot fail
                    if is_exported or precision == "fp32" or actual_precision != "fp32":
                        passed, text = compare_images(
                            upscaler(image, 2.7), expected, actual_precision
                        )
                        if upscaler.latest_backend is not upscaler.backend:
                            passed, text = False, f"fell back to {upscaler.latest_backend}"
                        yield ParityResult(f"{name}, {upscaler.backend}", passed, text)
                except ArisError as error:
                    yield ParityResult(f"{name}, {backend}", False, get_first_line(error))
