"""Working memory against the budget, on a Linux CPU, each case in a new process.

It is the peak resident size during the first call, less the size before it and the result's bytes.
So it includes the allocator's gaps and the library code that the call pages in.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch

import aris_deploy
from aris_deploy.images.sample import draw_sample
from benchmarks.meters import measure_peak_memory
from benchmarks.report import Report

CPU = torch.device("cpu")

# (width, height), scale, budget
BUNDLED_CASES = [
    ((700, 500), 2.7, "40MiB"),
    ((510, 339), 4, "64MiB"),
    ((1920, 1080), 2, "128MiB"),
    ((128, 128), 30, "128MiB"),
]
RELEASED_CASES = [((48, 48), 16, "256MiB"), ((48, 48), 30, "1GiB")]


def measure_working_memory(
    model: Path | None, size: tuple[int, int], scale: float, budget: str
) -> int:
    upscaler = aris_deploy.load(
        model, device="cpu", precision="fp32", max_memory=budget, direct=model is not None
    )
    pixels = np.asarray(draw_sample(size))
    result, peak = measure_peak_memory(partial(upscaler, pixels, scale), CPU)
    return peak - result.nbytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--released", type=Path, help="measure this HAT_ARIS.pt, with --direct")
    model = parser.parse_args().released
    report = Report("memory_released" if model else "memory_bundled", CPU)
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for size, scale, budget in RELEASED_CASES if model else BUNDLED_CASES:
            used = pool.submit(measure_working_memory, model, size, scale, budget).result()
            report.add(input=size, scale=scale, budget=budget, used_mib=round(used / 2**20))


if __name__ == "__main__":
    main()
