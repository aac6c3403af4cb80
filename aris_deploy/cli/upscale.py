"""`aris upscale`."""

import argparse
import logging
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import fields
from decimal import Decimal
from functools import cache, partial
from pathlib import Path
from typing import TextIO

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from aris_deploy.api.loading import load
from aris_deploy.batch.cluster import run_on_ray
from aris_deploy.batch.local import run_locally
from aris_deploy.batch.options import UpscaleOptions
from aris_deploy.batch.run import Executor, prepare_run
from aris_deploy.batch.steps import JobResult
from aris_deploy.batch.streams import STREAM_NAME
from aris_deploy.cli.options import (
    add_model_arguments,
    get_load_options,
    parse_numbers,
    parse_positive_int,
)
from aris_deploy.cli.raw_frames import filter_frames
from aris_deploy.core.errors import InputError
from aris_deploy.images.metadata.record import METADATA_MODES
from aris_deploy.models import BUNDLED_MODELS
from aris_deploy.runtime.fingerprint import ModelFingerprint
from aris_deploy.runtime.options import LoadOptions
from aris_deploy.runtime.target import ALPHA_MODES, PADDING_MODES

logger = logging.getLogger("aris_deploy")

SUMMARY = "resize images, animations, videos and directories of them"
TIMES = "[x\N{MULTIPLICATION SIGN}]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="*", metavar="INPUT", help="files or directories, or - for standard input")
    add("-o", "--output", help="a file, a directory, or - for standard output")
    size_group = parser.add_mutually_exclusive_group()
    size_group.add_argument(
        "--scale", type=_parse_scale, help="any factor, as 2.5, 2x or 200%%; below 1 downsamples"
    )
    size_group.add_argument(
        "--size", type=_parse_size, metavar="WxH", help="such as 1024x768, 1920x or x1080"
    )
    size_group.add_argument(
        "--fit", type=_parse_full_size, metavar="WxH", help="the largest size within this one"
    )
    add(
        "--multiple",
        type=parse_positive_int,
        default=1,
        metavar="N",
        help="round both sides to a multiple",
    )
    add("--box", type=parse_numbers, metavar="L,T,R,B", help="render only this region of the input")
    add("--padding", choices=PADDING_MODES, help="wrap: for textures that tile")
    add("--alpha", choices=ALPHA_MODES, help="separate: the alpha channel holds unrelated data")
    add("--format", help="png, jpg, webp, avif, tif, bmp, gif or pnm (default: each input's)")
    add("--quality", type=int, help="1 to 100 (default: lossless for a lossless input, else 95)")
    add("--metadata", choices=METADATA_MODES, help="default: safe, all but GPS and serial numbers")
    add("--overwrite", action="store_true", help="replace existing outputs")
    add(
        "--max-pixels",
        type=parse_positive_int,
        default=UpscaleOptions.max_pixels,
        metavar="N",
        help="default: 4e9",
    )
    add(
        "--max-frames",
        type=parse_positive_int,
        default=UpscaleOptions.max_frames,
        metavar="N",
        help="default: 10000",
    )
    add("--ray", metavar="ADDRESS", help="run on Ray: local, auto or a cluster's address")
    add(
        "--workers",
        type=parse_positive_int,
        metavar="N",
        help="Ray workers (default: one per GPU or node)",
    )
    add_video = parser.add_argument_group("video").add_argument
    add_video("--codec", help="an FFmpeg encoder, such as libx265 or h264_nvenc (default: libx264)")
    add_video("--crf", type=float, help="constant quality; lower is better (default: 18)")
    add_video(
        "--codec-option",
        action="append",
        type=_parse_codec_option,
        default=[],
        metavar="NAME=VALUE",
        help="an option of the encoder, such as preset=slow; may be repeated",
    )
    add_video(
        "--raw",
        type=_parse_full_size,
        metavar="WxH",
        help="filter rgb24 frames of this size from standard input to standard output",
    )
    add_model_arguments(parser)
    parser.set_defaults(report_usage_error=parser.error)


def run_command(options: argparse.Namespace) -> int:
    # Validate the arguments before loading the model, since importing torch takes seconds.
    values = {entry.name: getattr(options, entry.name, None) for entry in fields(UpscaleOptions)}
    values["codec_options"] = dict(options.codec_option) or None
    upscale_options = UpscaleOptions(
        **{name: value for name, value in values.items() if value is not None}
    )
    load_options = get_load_options(options) | {"max_pixels": options.max_pixels}
    get_upscaler = cache(partial(load, **load_options))
    if not upscale_options.has_size:
        if options.model in (None, *BUNDLED_MODELS):
            options.report_usage_error("one of the arguments --scale --size --fit is required")
        upscale_options = get_upscaler().complete_request(upscale_options)
    if options.raw:
        if {*options.inputs, options.output} - {STREAM_NAME, None} or options.ray:
            options.report_usage_error(
                "--raw uses standard input and output: omit INPUT, -o and --ray"
            )
        filter_frames(options.raw, upscale_options, get_upscaler)
        return 0
    if not (options.inputs and options.output):
        options.report_usage_error("the following arguments are required: INPUT, -o/--output")
    executor: Executor
    if options.ray:
        executor = partial(
            run_on_ray, load_options=load_options, address=options.ray, workers=options.workers
        )
    elif options.workers:
        raise InputError(f"--workers {options.workers} requires --ray")
    else:
        executor = partial(run_locally, get_upscaler=get_upscaler, has_progress_bar=True)
    fingerprint = ModelFingerprint(LoadOptions(**load_options))
    with prepare_run(
        options.inputs, options.output, options.format, upscale_options, fingerprint
    ) as run:
        results = (result for _, result in run.execute(executor))
        return _report_results(results, len(run.jobs), options.output == STREAM_NAME)


def _report_results(results: Iterator[JobResult], job_count: int, is_stdout_taken: bool) -> int:
    """Log each result and return the exit code."""
    failed_count = skipped_count = 0
    outputs_by_note: dict[str, list[Path]] = defaultdict(list)
    # disable=None shows the bar only on a terminal.
    progress = tqdm(results, total=job_count, unit="file", disable=job_count == 1 or None)
    try:
        with logging_redirect_tqdm([logger]):
            for result in progress:
                if result.error:
                    logger.error("%s: %s", result.job.source, result.error)
                elif progress.disable and not result.skipped:
                    _print_result(result, sys.stderr if is_stdout_taken else sys.stdout)
                for note in result.notes:
                    outputs_by_note[note].append(result.job.output)
                failed_count += bool(result.error)
                skipped_count += result.skipped
    finally:
        for note, (output, *others) in outputs_by_note.items():
            logger.warning("%s%s: %s", output, f" and {len(others)} more" * bool(others), note)
    if skipped_count:
        logger.warning(
            "%d of %d outputs already exist: --overwrite replaces them", skipped_count, job_count
        )
    if failed_count and job_count > 1:
        logger.error("%d of %d files failed", failed_count, job_count)
    return int(failed_count > 0)


def _print_result(result: JobResult, stream: TextIO) -> None:
    (height, width), frame_count = result.shape, result.frame_count
    line = f"{result.job.output}: {width}x{height}, {result.seconds:.2f} s with {result.backend}"
    if frame_count > 1:
        line += f", {frame_count} frames at {frame_count / result.seconds:.1f} fps"
    encoding = stream.encoding or "utf-8"
    print(line.encode(encoding, "backslashreplace").decode(encoding), file=stream)


def _parse_codec_option(text: str) -> tuple[str, str]:
    name, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, such as preset=slow, got {text!r}")
    return name, value


def _parse_scale(text: str) -> float:
    number = re.sub(rf"^{TIMES}|({TIMES}|%)$", "", text.strip().lower(), count=1)
    if re.fullmatch(r"\d*,\d+", number):
        raise argparse.ArgumentTypeError(
            f"use a decimal point, as in {text.replace(',', '.')}, got {text!r}"
        )
    try:
        return float(Decimal(number) / (100 if text.strip().endswith("%") else 1))
    except ArithmeticError:
        raise argparse.ArgumentTypeError(
            f"expected a factor such as 2.5, 2x or 200%, got {text!r}"
        ) from None


def _parse_size(text: str) -> tuple[int | None, ...]:
    match = re.fullmatch(rf"\s*(\d+)?\s*{TIMES}\s*(\d+)?\s*", text.lower())
    if not match or not match.lastindex:
        raise argparse.ArgumentTypeError(f"expected a size such as 1024x768 or 1920x, got {text!r}")
    return tuple(int(length) if length else None for length in match.groups())


def _parse_full_size(text: str) -> tuple[int | None, ...]:
    if not all(size := _parse_size(text)):
        raise argparse.ArgumentTypeError(f"expected a width and a height above 0, got {text!r}")
    return size
