"""`aris upscale --raw`: a filter from rgb24 frames on standard input to standard output."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from aris_deploy.batch import streams
from aris_deploy.batch.options import UpscaleOptions
from aris_deploy.batch.progress import show_progress
from aris_deploy.core.errors import InputError
from aris_deploy.core.resampling import Array
from aris_deploy.runtime.upscaler import Upscaler
from aris_deploy.system.concurrency import map_ordered

logger = logging.getLogger("aris_deploy")

GPU_THREAD_COUNT = 3  # one uploads, one computes and one downloads


def filter_frames(
    size: tuple[int, int], options: UpscaleOptions, get_upscaler: Callable[[], Upscaler]
) -> None:
    """Each result is written without waiting for more input, so a client may run in lockstep."""
    streams.check_standard_input()
    streams.check_standard_output()
    options.resolve_target(size[::-1])
    upscaler = get_upscaler()
    session = upscaler.create_session(size, **options.request)
    logger.info("writing rgb24 frames of %dx%d with %s", *session.size, upscaler.backend)

    def write_result(result: Array | Future[Array]) -> None:
        pixels = result.result() if isinstance(result, Future) else result
        streams.write_standard_output(np.ascontiguousarray(pixels).data)

    frame_count, start_time = 0, time.perf_counter()
    with ThreadPoolExecutor(GPU_THREAD_COUNT) as executor, show_progress("frame", True) as progress:
        is_cpu = str(upscaler.backend.device) == "cpu"
        results = (
            session.run(frame) if is_cpu else executor.submit(session.run, frame)
            for frame in _read_frames(size)
        )
        for _ in map_ordered(write_result, results, max_pending=GPU_THREAD_COUNT + 1):
            frame_count += 1
            if progress:
                progress(frame_count, 0)
    if frame_count == 0:
        raise InputError("standard input has no frames")
    logger.info(
        "%d frames at %.1f fps", frame_count, frame_count / (time.perf_counter() - start_time)
    )


def _read_frames(size: tuple[int, int]) -> Iterator[Array]:
    width, height = size
    while content := sys.stdin.buffer.read(frame_bytes := width * height * 3):
        if len(content) < frame_bytes:
            raise InputError(
                f"standard input ends {len(content):,} bytes into a frame of {frame_bytes:,}: "
                f"it is truncated, or is not rgb24 at {width}x{height}"
            )
        yield np.frombuffer(content, np.uint8).reshape(height, width, 3)
