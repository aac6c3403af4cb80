"""Directories of image files: time against the stages' CPU time, reruns, and memory."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import aris_deploy
from aris_deploy.batch import steps
from aris_deploy.batch.jobs import Job, find_jobs
from aris_deploy.batch.ledger import Ledger, describe_source
from aris_deploy.batch.options import UpscaleOptions
from aris_deploy.images.sample import draw_sample
from aris_deploy.system.concurrency import count_cores
from aris_deploy.system.identity import get_file_version
from aris_deploy.system.memory import get_resident_memory, release_host_memory
from benchmarks.bench import Bench
from benchmarks.meters import _read_resident_bytes

SUFFIXES = (".jpg", ".png", ".webp", ".avif", ".tif", ".bmp", ".gif", ".ppm")
SCALE = 2


@contextmanager
def limit_torch_threads(thread_count: int) -> Iterator[None]:
    previous = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


def measure_seconds(call: Callable[[], Any], clock: Callable[[], float]) -> tuple[Any, float]:
    start = clock()
    return call(), clock() - start


def create_photo(size: tuple[int, int]) -> np.ndarray:
    """The test image with sensor noise, without which it would compress unusually fast."""
    noise = np.random.default_rng(0).normal(0, 3, (size[1], size[0], 3))
    return (np.asarray(draw_sample(size)) + noise).clip(0, 255).astype(np.uint8)


def run(bench: Bench) -> None:
    upscaler = aris_deploy.load("fast", device=bench.device)
    _run_memory(bench, upscaler)
    _run_formats(bench, upscaler)
    _run_rerun(bench, upscaler)


def _write_crops(directory: Path, sizes: list[tuple[int, int]]) -> None:
    directory.mkdir()
    photo = create_photo((max(width for width, _ in sizes), max(height for _, height in sizes)))
    for index, (width, height) in enumerate(sizes):
        crop = np.roll(photo, -7 * index, axis=1)[:height, :width]
        Image.fromarray(crop).save(directory / f"{index:06}.jpg", quality=90)


def _upscale_directory(
    source: Path, output: Path, upscaler: aris_deploy.Upscaler, **options: Any
) -> list[steps.JobResult]:
    return aris_deploy.upscale_files(source, output, scale=SCALE, upscaler=upscaler, **options)


def _run_formats(bench: Bench, upscaler: aris_deploy.Upscaler) -> None:
    """The bound is the CPU time of the stages, each run alone, divided by the cores.

    The model's threads also spin while they wait, so the strict bound takes its time on one thread.
    """
    small_count, large_count, large_size = bench.select_size(
        (3, 1, (80, 60)), (1000, 20, (640, 360))
    )
    source, output = bench.scratch / "mixed", bench.scratch / "output"
    _write_crops(source, [(32, 32)] * small_count + [large_size] * large_count)
    jobs = find_jobs([source], f"{output}/", None, False)
    options = UpscaleOptions(scale=SCALE, ledger=Ledger(""))
    upscaler(create_photo(large_size), SCALE)
    decoded, decode_seconds = measure_seconds(
        lambda: [steps.read_input(job, options) for job in jobs], time.process_time
    )

    def upscale_images() -> list[steps.JobState]:
        return [steps.upscale_image(state, options, lambda: upscaler) for state in decoded]

    upscaled, upscale_seconds = measure_seconds(upscale_images, time.process_time)
    with limit_torch_threads(1):
        serial_seconds = measure_seconds(upscale_images, time.process_time)[1]

    def write_outputs(suffix: str) -> None:
        for state in upscaled:
            job = Job(state.result.job.source, state.result.job.output.with_suffix(suffix))
            steps.write_output(replace(state, result=replace(state.result, job=job)), options)

    for suffix in SUFFIXES:
        _, encode_seconds = measure_seconds(partial(write_outputs, suffix), time.process_time)
        shutil.rmtree(output)
        results, seconds = measure_seconds(
            partial(_upscale_directory, source, output, upscaler, format=suffix), time.perf_counter
        )
        shutil.rmtree(output)
        codec_seconds = decode_seconds + encode_seconds
        bench.report.add(
            case="directory",
            format=suffix.removeprefix("."),
            decode_cpu_s=decode_seconds,
            upscale_cpu_s=upscale_seconds,
            serial_upscale_cpu_s=serial_seconds,
            encode_cpu_s=encode_seconds,
            total_s=seconds,
            ratio=seconds * count_cores() / (codec_seconds + upscale_seconds),
            strict_ratio=seconds * count_cores() / (codec_seconds + serial_seconds),
            matches=not any(result.error or result.skipped for result in results),
        )


def _run_memory(bench: Bench, upscaler: aris_deploy.Upscaler) -> None:
    """The peak during each quarter of the images, above the memory before the first."""
    count = bench.select_size(2, 500)
    sizes = map(tuple, np.random.default_rng(0).integers(8, 65, (4 * count, 2)).tolist())
    directories = [bench.scratch / f"random{index}" for index in range(4)]
    for directory in directories:
        _write_crops(directory, list(islice(sizes, count)))
    upscaler(create_photo((64, 64)), SCALE)
    release_host_memory()
    baseline = get_resident_memory()
    for index, directory in enumerate(directories):
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak, and frees nothing
        results = _upscale_directory(directory, directory / "output", upscaler)
        bench.report.add(
            case="memory",
            images=(index + 1) * count,
            peak_mib=(_read_resident_bytes("VmHWM") - baseline) >> 20,
            matches=not any(result.error for result in results),
        )


def _run_rerun(bench: Bench, upscaler: aris_deploy.Upscaler) -> None:
    """The finished outputs are written and recorded directly: upscaling them would take long."""
    count = bench.select_size(10, 100_000)
    source, output = bench.scratch / "finished", bench.scratch / "finished_output"
    _write_crops(source, [(8, 8)])
    output.mkdir()
    content = next(source.iterdir()).read_bytes()
    ledger = Ledger(UpscaleOptions(scale=SCALE).compute_digest(upscaler.fingerprint.digest))
    for name in (f"{index:06}.jpg" for index in range(count)):
        for directory in (source, output):
            (directory / name).write_bytes(content)
        description = describe_source(source / name, get_file_version(source / name))
        ledger.add_record(output / name, output / name, description, (16, 16))
    results, seconds = measure_seconds(
        partial(_upscale_directory, source, output, upscaler), time.perf_counter
    )
    skipped_count = sum(result.skipped for result in results)
    bench.report.add(case="rerun", images=count, total_s=seconds, matches=skipped_count == count)
