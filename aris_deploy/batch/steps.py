"""The steps of a job: open, decode, upscale and write."""

import errno
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import wraps
from itertools import islice
from pathlib import Path
from typing import Concatenate

from aris_deploy.batch.jobs import Job
from aris_deploy.batch.ledger import Source, describe_source
from aris_deploy.batch.options import UpscaleOptions
from aris_deploy.batch.pages import upscale_frames, upscale_page
from aris_deploy.batch.progress import show_progress
from aris_deploy.batch.videos import VideoPlan, plan_video, upscale_video
from aris_deploy.core.errors import (
    ArisError,
    BackendError,
    CheckpointError,
    InputError,
    get_first_line,
)
from aris_deploy.core.geometry import Shape
from aris_deploy.images.conversion import select_pages, select_samples
from aris_deploy.images.decoded import Header, ImageFile, Page
from aris_deploy.images.formats import get_output_format
from aris_deploy.images.limits import check_pixels
from aris_deploy.images.reading import open_image
from aris_deploy.images.writing import encode_pages
from aris_deploy.runtime.upscaler import Upscaler
from aris_deploy.system.atomic import write_atomically
from aris_deploy.system.concurrency import prefetch
from aris_deploy.system.identity import get_file_version


@dataclass(frozen=True, slots=True)
class JobResult:
    """The result of one job. `shape` is the (height, width) of the output's first page."""

    job: Job
    shape: Shape = (0, 0)
    seconds: float = 0  # of upscaling; for several frames, with the decoding and encoding
    backend: str = ""
    notes: tuple[str, ...] = ()  # properties of the input that the output does not have
    skipped: bool = False  # an earlier run made the output from the same input and settings
    error: str | None = None
    frame_count: int = 0  # the frames or pages that were written


@dataclass(frozen=True)
class JobState:
    """A partial result. A single page is passed from step to step, and several are streamed."""

    result: JobResult
    source: Source | None = None
    # Both are None once the job has finished or failed.
    file: ImageFile | None = None
    video: VideoPlan | None = None
    page: Page | None = None

    def count_bytes(self) -> int:
        if self.page:
            return self.page.pixels.nbytes
        return self.file.header.get_page_bytes()[0] if self.file else 0


def _capture_errors[**Arguments](
    step: Callable[Concatenate[JobState, Arguments], JobState],
) -> Callable[Concatenate[JobState, Arguments], JobState]:
    """Store a step's error in the result. Errors that affect every job propagate."""

    @wraps(step)
    def run_step(state: JobState, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> JobState:
        try:
            return step(state, *args, **kwargs)
        except (BackendError, CheckpointError):
            raise
        except (ArisError, MemoryError, OSError) as error:
            if getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                raise
            return JobState(JobResult(state.result.job, error=get_first_line(error)))

    return run_step


def read_input(job: Job, options: UpscaleOptions) -> JobState:
    return decode_input(open_input(JobState(JobResult(job)), options), options)


@_capture_errors
def open_input(state: JobState, options: UpscaleOptions) -> JobState:
    """Validate the job against the limits, and finish it if its output is up to date."""
    job, ledger = state.result.job, options.ledger
    version = get_file_version(job.source)
    if job.is_video:
        plan = plan_video(job, options)
        state = JobState(JobResult(job, plan.shape, notes=plan.notes), video=plan)
    else:
        state = _open_image(job, options)
    if ledger is None:
        return state
    source = describe_source(job.source, version)
    if not options.overwrite and (record := ledger.find_finished(job, source)):
        return JobState(JobResult(job, record.shape, skipped=True))
    return replace(state, source=source)


@_capture_errors
def decode_input(state: JobState, options: UpscaleOptions) -> JobState:
    if state.file is None or state.result.frame_count > 1:
        return state
    notes = set(state.result.notes)
    (page,) = _read_pages(state.file, state.result.job, options, notes)
    return replace(state, result=replace(state.result, notes=tuple(notes)), page=page)


def upscale_image(
    state: JobState,
    options: UpscaleOptions,
    get_upscaler: Callable[[], Upscaler],
    has_progress_bar: bool = False,
) -> JobState:
    """Upscale `state.page`, or stream all pages or frames from the input to the output."""
    if state.file is None and state.video is None:
        return state
    upscaler = get_upscaler()  # a load failure aborts the run, not just this job
    start_time = time.perf_counter()
    step = _upscale_single_page if state.page else _stream_pages if state.file else _stream_video
    state = step(state, options, upscaler, has_progress_bar)
    seconds, backend = time.perf_counter() - start_time, str(upscaler.latest_backend)
    return replace(state, result=replace(state.result, seconds=seconds, backend=backend))


def write_output(state: JobState, options: UpscaleOptions) -> JobResult:
    """Encode `state.page`, if there is one, and return the job's final result."""
    if state.page is None:
        return state.result
    return _write_pages(state, options, iter([state.page]), set(state.result.notes)).result


def _open_image(job: Job, options: UpscaleOptions) -> JobState:
    header, read_pages = open_image(job.source, options.max_pixels, options.max_frames)
    header = select_pages(header, get_output_format(job.output))
    shapes = _get_output_header(header, options).shapes
    check_pixels("output", shapes, options.max_pixels)
    get_output_format(job.output, shapes[0])
    result = JobResult(job, shapes[0], notes=header.notes, frame_count=len(shapes))
    return JobState(result, file=ImageFile(header, read_pages))


@_capture_errors
def _upscale_single_page(
    state: JobState, options: UpscaleOptions, upscaler: Upscaler, has_progress_bar: bool
) -> JobState:
    assert state.page
    notes = set(state.result.notes)
    with show_progress("pixel", has_progress_bar) as progress:
        page = upscale_page(state.page, options, upscaler, notes, progress)
    return replace(state, result=replace(state.result, notes=tuple(notes)), page=page)


def _stream_pages(
    state: JobState, options: UpscaleOptions, upscaler: Upscaler, has_progress_bar: bool
) -> JobState:
    assert state.file
    header, notes = state.file.header, set(state.result.notes)
    pages = prefetch(_read_pages(state.file, state.result.job, options, notes), 2)
    if header.is_animation:
        results = upscale_frames(pages, header.shapes[0], options, upscaler, notes)
    else:
        results = (upscale_page(page, options, upscaler, notes) for page in pages)

    def count_pages() -> Generator[Page]:
        with closing(pages), closing(results), show_progress("frame", has_progress_bar) as progress:
            for index, page in enumerate(results):
                if progress:
                    progress(index + 1, len(header.shapes))
                yield page

    with closing(count_pages()) as counted_pages:
        return _write_pages(state, options, counted_pages, notes)


@_capture_errors
def _stream_video(
    state: JobState, options: UpscaleOptions, upscaler: Upscaler, has_progress_bar: bool
) -> JobState:
    assert state.video
    notes = set(state.result.notes)
    with _create_output(state, options) as path, show_progress("frame", has_progress_bar) as bar:
        frame_count = upscale_video(state.video, path, upscaler, options.metadata, notes, bar)
    return JobState(replace(state.result, notes=tuple(sorted(notes)), frame_count=frame_count))


def _read_pages(
    file: ImageFile, job: Job, options: UpscaleOptions, notes: set[str]
) -> Iterator[Page]:
    output_format = get_output_format(job.output)
    for page in islice(file.read_pages(), len(file.header.shapes)):
        yield select_samples(page, output_format, options.alpha == "separate", notes)


@_capture_errors
def _write_pages(
    state: JobState, options: UpscaleOptions, pages: Iterator[Page], notes: set[str]
) -> JobState:
    assert state.file
    header = _get_output_header(state.file.header, options)
    with _create_output(state, options) as path:
        encode_pages(path, header, pages, options.quality, notes)
    return JobState(replace(state.result, notes=tuple(sorted(notes))))


@contextmanager
def _create_output(state: JobState, options: UpscaleOptions) -> Iterator[Path]:
    """Yield a temporary path, which becomes the job's recorded output if no error occurs."""
    output, ledger = state.result.job.output, options.ledger
    try:
        with write_atomically(output, options.overwrite or ledger is not None) as path:
            yield path
            if ledger and state.source:
                ledger.add_record(output, path, state.source, state.result.shape)
                if not options.overwrite:
                    ledger.check_replaceable(output)  # it may have appeared or changed meanwhile
    except OSError as error:
        cause = error.strerror or get_first_line(error)
        raise InputError(f"cannot write {output}: {cause}") from error


def _get_output_header(header: Header, options: UpscaleOptions) -> Header:
    output_shapes = {shape: options.resolve_target(shape).shape for shape in set(header.shapes)}
    return replace(header, shapes=[output_shapes[shape] for shape in header.shapes])
