"""Upscaling a video: its output geometry, and the pipeline from the decoder to the encoder."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

from aris_deploy.batch.jobs import Job
from aris_deploy.batch.options import UpscaleOptions
from aris_deploy.core.geometry import Shape
from aris_deploy.core.resampling import Array
from aris_deploy.images.limits import check_pixels
from aris_deploy.runtime.renderer import ProgressCallback
from aris_deploy.runtime.upscaler import Upscaler
from aris_deploy.system.concurrency import map_ordered, prefetch
from aris_deploy.video.color import FrameConverter
from aris_deploy.video.containers import MUXERS
from aris_deploy.video.copying import check_streams
from aris_deploy.video.encoders import EncoderConfig, configure_encoder
from aris_deploy.video.reading import Timing, VideoInfo, decode_frames, probe_video
from aris_deploy.video.writing import create_video

# Absorbs the varying time per frame of decoders and encoders.
QUEUE_LENGTH = 4
# A DVD's nominal ratio is 2.3% from 16:9. Nearly square samples only make players resample.
SQUARE_TOLERANCE = 0.025
MAX_RATIO_TERM = 10_000


@dataclass(frozen=True)
class VideoPlan:
    info: VideoInfo
    encoder: EncoderConfig
    request: dict[str, Any]  # the arguments of `create_session`
    shape: Shape
    sample_aspect_ratio: Fraction
    notes: tuple[str, ...]


def plan_video(job: Job, options: UpscaleOptions) -> VideoPlan:
    """Check everything that can be known before the model is loaded."""
    info, muxer = probe_video(job.source), MUXERS[job.output.suffix.lower()]
    encoder = configure_encoder(info, muxer, options.codec, options.crf, options.codec_options)
    notes = [*info.notes, *encoder.notes, *check_streams(info, muxer, encoder.codec)]
    multiple = math.lcm(options.multiple, *encoder.layout.subsampling)
    shape, ratio = _resolve_geometry(info, replace(options, multiple=multiple))
    if shape != _resolve_geometry(info, options)[0]:
        notes.append(f"{encoder.pixel_format} needs even sizes, so the size is rounded")
    for name, checked_shape in (("input", info.shape), ("output", shape)):
        check_pixels(name, [checked_shape], options.max_pixels)
    request = options.request | {"scale": None, "fit": None, "size": shape[::-1], "multiple": 1}
    return VideoPlan(info, encoder, request, shape, ratio, tuple(notes))


def upscale_video(
    plan: VideoPlan,
    path: Path,
    upscaler: Upscaler,
    metadata_mode: str,
    notes: set[str],
    progress: ProgressCallback | None = None,
) -> int:
    """Write the video to `path` and return its frame count. Each stage has its own thread."""
    info, encoder, timings = plan.info, plan.encoder, deque[Timing]()
    session = upscaler.create_session(info.shape[::-1], **plan.request)
    layout = encoder.layout._replace(bit_depth=min(info.layout.bit_depth, encoder.layout.bit_depth))
    layout = layout._replace(has_alpha=layout.has_alpha and info.layout.has_alpha)
    converter, frame_count = FrameConverter(info.color_space, layout), 0

    def iterate_pixels(frames: Iterator[tuple[Timing, Array]]) -> Iterator[Array]:
        for timing, pixels in frames:
            timings.append(timing)
            yield pixels

    with ExitStack() as stack:

        def add_stage(generator: Any) -> Any:
            """The stages stop in reverse order, before the files are closed."""
            return stack.enter_context(closing(generator))

        writer = stack.enter_context(
            create_video(path, info, encoder, plan.shape, plan.sample_aspect_ratio, metadata_mode)
        )
        decoded = add_stage(prefetch(add_stage(decode_frames(info, layout, notes)), QUEUE_LENGTH))
        upscaled = add_stage(session.run_frames(iterate_pixels(decoded)))
        converted = add_stage(
            map_ordered(lambda pixels: converter.from_rgb(pixels, encoder.pixel_format), upscaled)
        )
        written = map_ordered(
            lambda frame: writer.write_frame(frame, timings.popleft()), converted, 1, QUEUE_LENGTH
        )
        for _ in add_stage(written):
            frame_count += 1
            if progress:
                progress(frame_count, info.estimated_frame_count)
    return frame_count


def _resolve_geometry(info: VideoInfo, options: UpscaleOptions) -> tuple[Shape, Fraction]:
    """Return the output's shape and its sample aspect ratio, which keeps the displayed shape."""
    target, ratio = options.resolve_target(info.shape), info.sample_aspect_ratio
    if ratio == 1 or options.scale is not None:
        return target.shape, ratio
    # The free dimension of `size`, and `fit`, follow the displayed shape, with square samples.
    rows, columns = (
        len(pixels) * grid.step for grid, pixels in zip(target.grids, target.region, strict=True)
    )
    displayed = columns * ratio / rows
    displayed_shape = displayed.denominator, displayed.numerator
    height, width = replace(options, box=None).resolve_target(displayed_shape).shape
    ratio = (displayed * height / width).limit_denominator(MAX_RATIO_TERM)
    return (height, width), Fraction(1) if abs(ratio - 1) <= SQUARE_TOLERANCE else ratio
