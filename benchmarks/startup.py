"""New processes: importing, loading, and the command line from PNG to PNG."""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

import aris_deploy
from aris_deploy.images.sample import draw_sample
from benchmarks.bench import Bench, Method
from benchmarks.images import compare_bytes, get_checked_region


def create_python_call(*arguments: object) -> Callable[[], Any]:
    command = [sys.executable, *map(str, arguments)]
    return partial(subprocess.run, command, capture_output=True)


def create_methods(
    bench: Bench, model: str, size: tuple[int, int], scale: float
) -> dict[str, Method]:
    source, output, path = bench.scratch / "in.png", bench.scratch / "out.png", bench.models[model]
    draw_sample(size).save(source)
    options = "--scale", scale, "--model", path, "--device", bench.device, "--overwrite"

    def check_exit_code(process: Any) -> tuple[bool, str]:
        return process.returncode == 0, f"exit code {process.returncode}"

    def check(process: Any) -> tuple[bool, str]:
        if process.returncode:
            return check_exit_code(process)
        precision = aris_deploy.load(path, device=str(bench.device)).backend.precision
        upscaler = aris_deploy.load(path, backend="reference", device=str(bench.device))
        box, region = get_checked_region(size, scale)
        expected = upscaler(np.asarray(Image.open(source), np.float32) / 255, scale, box=box)
        return compare_bytes(np.asarray(Image.open(output))[region], expected, precision)

    def create_exit_method(*arguments: object) -> Method:
        return Method(partial(create_python_call, *arguments), check_exit_code)

    loading = "import sys, aris_deploy; aris_deploy.load(sys.argv[1], device=sys.argv[2])"
    return {
        "import torch": create_exit_method("-c", "import torch"),
        "load": create_exit_method("-c", loading, path, bench.device),
        "aris upscale": Method(
            partial(
                create_python_call, "-m", "aris_deploy", "upscale", source, "-o", output, *options
            ),
            check,
        ),
    }


def run(bench: Bench) -> None:
    cases = [("default", (240, 160), 2.7), ("released", (48, 48), 4), ("default", (1920, 1080), 2)]
    for model, size, scale in bench.select_size([("default", (20, 20), 2)], cases, cases[:1]):
        labels = {"case": model, "input": "{}x{}".format(*size), "scale": scale}
        bench.run_case(
            labels,
            partial(create_methods, bench, model, size, scale),
            0,
            3 if size == (240, 160) else 1,
        )
