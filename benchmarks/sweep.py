"""Times launch configurations on the launches of real calls, to choose those for autotuning."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch

import aris_deploy
from aris_deploy.images.sample import draw_sample
from aris_deploy.models.backbones.config import ConvConfig
from aris_deploy.models.config import ModelConfig
from aris_deploy.models.families.local.config import LocalConfig
from aris_deploy.models.seeded import SHALLOW_RELEASED, create_seeded_network
from aris_deploy.runtime.backends.pytorch import TorchBackend
from aris_deploy.runtime.backends.selection import select_backend
from aris_kernels import triton_operations
from aris_kernels.launch import MIN_AUTOTUNED_ELEMENTS, Config, Launch, get_architecture
from aris_kernels.selfcheck import ERROR_LIMITS, compute_error_ratio
from aris_kernels.tuning import measure_seconds
from benchmarks.bench import Bench
from benchmarks.liif import LIIF


def create_candidates(launch: Launch) -> list[Config]:
    """Return the launch's own configurations, and then the others to try."""
    from aris_kernels.attention import kernel as attention
    from aris_kernels.fragments import create_strip_config
    from aris_kernels.linear import kernel as linear
    from aris_kernels.local_ensemble import kernel as ensemble
    from aris_kernels.norm_linear import kernel as norm_linear
    from aris_kernels.reconstruction import kernel as reconstruction
    from aris_kernels.window_attention import kernel as windows

    blocks = [(128, 64, 8, 3), (128, 64, 8, 2), (128, 32, 8, 3), (64, 64, 4, 2), (64, 32, 4, 3)]
    strips = create_strip_config, [(64, 2), (64, 3), (64, 4), (128, 1), (128, 2)]
    by_kernel: dict[str, tuple[Any, list[Any]]] = {
        "conv3x3": strips,
        "local_decoder": strips,
        "reconstruction": (reconstruction.create_config, [(128, 4, 4), (256, 8, 8), (64, 16, 2)]),
        "linear": (
            linear.create_config,
            [(128, 64, 4, 3), (256, 64, 8, 3), (256, 64, 4, 4), (128, 128, 4, 3), (128, 256, 8, 3)],
        ),
        "local_ensemble": (ensemble.create_config, [(32, 8, 2), (16, 4, 2), (32, 8, 4)]),
        "norm_linear": (norm_linear.create_config, blocks),
        "block_output": (norm_linear.create_config, blocks),
        "attention": (attention.create_config, [(64, 64, 4, 3), (128, 64, 4, 3), (128, 128, 8, 2)]),
        "window_attention": (
            windows.create_config,
            [(64, 64, 4, 3, 12, False), (128, 64, 8, 2, 6, False), (128, 64, 4, 2, 8, False)],
        ),
    }
    create, sizes = by_kernel.get(get_kernel_name(launch), (None, []))
    own = launch.configs[get_architecture(launch.output.device)]
    return list({str(config): config for config in (*own, *(create(*s) for s in sizes))}.values())


def get_kernel_name(launch: Launch) -> str:
    return launch.kernel.fn.__name__.removesuffix("_kernel")


def record_launches(bench: Bench) -> list[Launch]:
    """Return one tunable launch for each kernel and its settings."""
    launches: dict[str, Launch] = {}
    run_launch, min_size = Launch.run, bench.select_size(1, MIN_AUTOTUNED_ELEMENTS)

    def record_and_run(launch: Launch) -> torch.Tensor:
        if launch.configs and launch.output.numel() >= min_size:
            is_missing = [argument is None for argument in launch.arguments]
            launches.setdefault(f"{get_kernel_name(launch)} {launch.settings} {is_missing}", launch)
        return run_launch(launch)

    tiny = [(ModelConfig(ConvConfig(16, 1), LocalConfig(2, 16, 16)), (5, 2), 2)]
    full = [
        (ModelConfig(ConvConfig(64, 1, chroma_limit=True)), (1920, 1080), 2),
        (
            ModelConfig(ConvConfig(32, 1, chroma_limit=True), LocalConfig(2, 32, 64)),
            (1920, 1080),
            2,
        ),
        (SHALLOW_RELEASED, (216, 144), 4),
        (LIIF, (480, 270), 4),
    ]
    for config, size, scale in bench.select_size(tiny, full):
        choice = select_backend("triton", "auto", bench.hardware, config)
        backend = TorchBackend(create_seeded_network(config), choice)
        # Before tuning, cuDNN runs the other convolutions.
        backend.ops = replace(backend.ops, convolve=triton_operations().convolve)
        with mock.patch.object(Launch, "run", record_and_run):
            aris_deploy.Upscaler(backend)(np.asarray(draw_sample(size)), scale)
    return list(launches.values())


def _compile_launch(launch: Launch) -> None:
    with suppress(Exception):  # the timed run reports it
        launch.run()


def _time_launch(bench: Bench, launch: Launch, expected: torch.Tensor) -> dict[str, Any]:
    launch.output.zero_()
    seconds, error = (
        measure_seconds(launch.run, bench.device),
        compute_error_ratio(launch.output, expected),
    )
    # 8-bit results may round differently, by one level.
    limit = ERROR_LIMITS.get(launch.output.dtype, ERROR_LIMITS[torch.bfloat16])
    return {"mean_s": seconds, "matches": error <= limit, "error": f"{error:.1e} of the maximum"}


@torch.inference_mode()
def run(bench: Bench) -> None:
    if bench.on_gpu and bench.hardware.triton_unavailable_reason:
        return bench.report.add(skipped=bench.hardware.triton_unavailable_reason)
    cases = [(launch, create_candidates(launch)) for launch in record_launches(bench)]
    if bench.on_gpu:
        with ThreadPoolExecutor(os.cpu_count()) as pool:  # compiling takes most of the time
            pool.map(
                _compile_launch,
                [launch.with_config(config) for launch, configs in cases for config in configs],
            )
    for launch, configs in cases:
        expected = launch.run().clone()
        for config in configs[: bench.select_size(2, None)]:
            labels = {
                "case": get_kernel_name(launch),
                "shape": list(expected.shape),
                "settings": launch.settings,
                "method": str(config),
            }
            measure = partial(_time_launch, bench, launch.with_config(config), expected)
            if figures := bench.attempt(labels, measure):
                bench.report.add(**labels, **figures)
        launch.output.copy_(expected)  # a later launch reads it
