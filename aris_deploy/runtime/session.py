"""The frame API: many frames of one size, with one plan."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache, cached_property
from itertools import chain, islice
from typing import Any, NamedTuple

from aris_deploy.core.errors import InputError
from aris_deploy.core.resampling import Array
from aris_deploy.images.arrays import ImageBatch, view_as_numpy
from aris_deploy.images.pillow import to_image_batch
from aris_deploy.runtime.job import Geometry, RenderJob
from aris_deploy.runtime.renderer import Renderer, ScheduleCache
from aris_deploy.runtime.staging import Staging, create_staging
from aris_deploy.system.concurrency import map_ordered

# Larger results stay on the host and move block by block.
MAX_STAGED_BYTES = 512 << 20


class _Batch(NamedTuple):
    """Frames in flight."""

    pixels: Array  # the input in NHWC layout, and after rendering the result
    restores: list[Callable[[Array], Any]]  # converts each frame to the type that it came in
    template: ImageBatch  # the first frame, for its array library and dtype
    is_staged: bool  # whether it moves to the GPU and back as a whole


class Session:
    """Resizes frames of one size, created by `Upscaler.create_session`."""

    def __init__(
        self, renderer: Renderer, get_geometry: Callable[[int, int], Geometry], batch_size: int
    ) -> None:
        """`get_geometry` takes the frames' channel count and maximum value."""
        if not isinstance(batch_size, int) or batch_size < 1:
            raise InputError(f"batch_size must be an integer of at least 1, got {batch_size!r}")
        self.batch_size = batch_size
        self._renderer, self._get_geometry = renderer, cache(get_geometry)
        self._schedule = ScheduleCache(self.batch_size)
        geometry = self._get_geometry(3, 255)
        self._input_shape, self._output_shape = geometry.source, geometry.target.shape
        self.input_size, self.size = self._input_shape[::-1], self._output_shape[::-1]
        renderer.get_schedule(geometry, renderer.backend, self._schedule)
        renderer.enable_tuning()

    def run[ImageType](self, frame: ImageType, out: ImageType | None = None) -> ImageType:
        """Resize a frame or a batch, of any type that an `Upscaler` takes, into `out` if given."""
        source = self._to_image_batch(frame)
        if out is None and self._can_stage(source):
            batch = self._gather_frames(source, iter(()), len(source.pixels))
            return source.restore(self._download(self._render(self._upload(batch))).pixels)
        result = source.get_output(self._output_shape, out)
        self._render_into(source, result, source.is_high_bit_depth)
        return result.to_input_type() if out is None else out

    def run_frames[ImageType](self, frames: Iterable[ImageType]) -> Generator[ImageType]:
        """Yield the result of each frame, in order. On a GPU, later frames are already in flight.

        Each frame is copied before the next is requested, so `frames` may reuse one buffer. The
        results belong to the caller.
        """
        batches = self._split_batches(frames)
        if (first := next(batches, None)) is None:
            return
        results: Iterator[_Batch] = chain([first], batches)
        with ExitStack() as stack:
            if first.is_staged:
                for stage in self._upload, self._render, self._download:
                    # Python 3.12.3 keeps a closed generator's locals, and with them the threads.
                    results = stack.enter_context(closing(map_ordered(stage, results)))
            else:
                # There are no copies to overlap. The current CUDA stream is per thread, and on a
                # CPU a second thread would start a second OpenMP team, which costs up to 10%.
                results = map(self._render, results)
            del first
            for batch in results:
                frame_count = len(batch.pixels) // len(batch.restores)
                for index, restore in enumerate(batch.restores):
                    yield restore(batch.pixels[index * frame_count : (index + 1) * frame_count])

    @cached_property
    def _staging(self) -> Staging:
        return create_staging(self._renderer.backend)

    def _can_stage(self, source: ImageBatch) -> bool:
        pixels, renderer = source.pixels, self._renderer
        if not str(renderer.backend.device).startswith("cuda") or renderer.max_memory is not None:
            return False
        pixel_count = max(len(pixels), self.batch_size) * math.prod(self._output_shape)
        result_bytes = pixel_count * source.channels * pixels.dtype.itemsize
        return result_bytes <= MAX_STAGED_BYTES and view_as_numpy(pixels) is not None

    def _to_image_batch(self, frame: object) -> ImageBatch:
        source = to_image_batch(frame)
        if source.shape != self._input_shape:
            raise InputError(
                "frame must have the session's input_size of {}x{}, got {}x{}".format(
                    *self.input_size, *source.shape[::-1]
                )
            )
        return source

    def _split_batches(self, frames: Iterable[object]) -> Iterator[_Batch]:
        sources = _require_one_type(map(self._to_image_batch, frames))
        for first in sources:
            # An item that is already a batch is not joined with others.
            capacity = len(first.pixels) if len(first.pixels) > 1 else self.batch_size
            others = islice(sources, capacity - len(first.pixels))
            yield self._gather_frames(first, others, capacity)

    def _gather_frames(
        self, first: ImageBatch, others: Iterator[ImageBatch], capacity: int
    ) -> _Batch:
        """Copy the frames into one buffer, which is pinned if they will be staged."""
        shape = (capacity, *first.pixels.shape[1:])
        if is_staged := self._can_stage(first):
            buffer = self._staging.allocate_input(shape, first.pixels)
        else:
            buffer = first.allocate(first.shape, capacity).pixels
        restores, frame_count = [], 0
        for source in chain([first], others):
            buffer[frame_count : frame_count + len(source.pixels)] = source.pixels
            frame_count += len(source.pixels)
            restores.append(source.restore)
        return _Batch(buffer[:frame_count], restores, first, is_staged)

    def _upload(self, batch: _Batch) -> _Batch:
        return batch._replace(pixels=self._staging.upload(batch.pixels))

    def _render(self, batch: _Batch) -> _Batch:
        source = replace(batch.template, pixels=batch.pixels)
        if batch.is_staged:
            shape = (len(batch.pixels), *self._output_shape, source.channels)
            result = replace(source, pixels=self._staging.allocate_result(shape, batch.pixels))
        else:
            result = source.allocate(self._output_shape)
        self._render_into(source, result, batch.template.is_high_bit_depth)
        if batch.is_staged:
            self._staging.wait_for_compute()
        return batch._replace(pixels=result.pixels)

    def _download(self, batch: _Batch) -> _Batch:
        return batch._replace(pixels=self._staging.download(batch.pixels, batch.template.pixels))

    def _render_into(self, source: ImageBatch, result: ImageBatch, is_high_bit_depth: bool) -> None:
        job = RenderJob(source, result, self._get_geometry(source.channels, source.max_value))
        self._renderer.render_job(job, self._schedule, is_high_bit_depth)


def _require_one_type(sources: Iterator[ImageBatch]) -> Iterator[ImageBatch]:
    expected = None
    for index, source in enumerate(sources):
        pixels = source.pixels
        actual = type(pixels).__name__, pixels.dtype, len(pixels), source.channels, pixels.device
        if actual != (expected := expected or actual):
            description = "{} of {} with {} image(s) of {} channel(s) on {}".format
            raise InputError(
                f"frame {index} must match the first, {description(*expected)}, "
                f"got {description(*actual)}"
            )
        yield source
