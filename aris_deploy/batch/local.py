"""Job execution in this process, with decoding and encoding on thread pools."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial

from aris_deploy.batch import steps
from aris_deploy.batch.jobs import Job
from aris_deploy.batch.options import UpscaleOptions
from aris_deploy.batch.steps import JobResult, JobState
from aris_deploy.runtime.upscaler import Upscaler
from aris_deploy.system.concurrency import count_cores, map_ordered

MAX_CODEC_THREADS = 16


def run_locally(
    jobs: list[Job],
    options: UpscaleOptions,
    get_upscaler: Callable[[], Upscaler],
    has_progress_bar: bool = False,
) -> Iterator[JobResult]:
    """Run `jobs` and yield their results in order.

    `get_upscaler` is called for each image that needs upscaling, and must cache its result.
    """
    thread_count = min(count_cores(), MAX_CODEC_THREADS)
    map_step = partial(map_ordered, thread_count=thread_count, max_pending=2 * thread_count)
    opened = map_step(
        partial(steps.open_input, options=options), (JobState(JobResult(job)) for job in jobs)
    )
    decoded = map_step(
        partial(steps.decode_input, options=options), opened, get_bytes=JobState.count_bytes
    )
    upscaled = (
        steps.upscale_image(state, options, get_upscaler, has_progress_bar) for state in decoded
    )
    with closing(opened), closing(decoded):
        yield from map_step(
            lambda state: steps.write_output(state, options),
            upscaled,
            get_bytes=JobState.count_bytes,
        )
