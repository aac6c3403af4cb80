"""Job execution on Ray, with one model per worker. All nodes must share the same file paths."""

import logging
import math
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from aris_deploy.api.loading import load
from aris_deploy.batch import steps
from aris_deploy.batch.jobs import Job
from aris_deploy.batch.steps import JobResult, UpscaleOptions
from aris_deploy.core.errors import ArisError, BackendError, get_first_line
from aris_deploy.models import BUNDLED_MODELS
from aris_deploy.system.imports import import_optional

# Retries of a job whose worker crashes. The job then fails, and the other jobs continue.
MAX_TASK_RETRIES = 2
# With no worker alive, the seconds to wait for the cluster to provide a machine.
WORKER_TIMEOUT = 600
# On a TPU host, Ray would ask the cloud's metadata address for the TPU's type.
LOCAL_OPTIONS = {
    "include_dashboard": False,
    "_node_ip_address": "127.0.0.1",
    "resources": {"TPU": 0},
}


class Worker:
    def __init__(self, options: UpscaleOptions, load_options: dict[str, Any]) -> None:
        self._options, self._get_upscaler = options, cache(partial(load, **load_options))

    def signal_ready(self) -> None:
        pass

    def run(self, job: Job) -> JobResult | ArisError:
        """Run one job. Errors are returned, since Ray wraps raised ones in a traceback."""
        try:
            state = steps.upscale_image(
                steps.read_input(job, self._options), self._options, self._get_upscaler
            )
            return steps.write_output(state, self._options)
        except ArisError as error:
            return error


def run_on_ray(
    jobs: list[Job],
    options: UpscaleOptions,
    load_options: dict[str, Any],
    address: str,
    workers: int | None,
) -> Iterator[JobResult]:
    """Run `jobs` on Ray actors and yield their results in order of completion.

    Args:
        jobs: The input and output paths.
        options: The output geometry, encoding options and limits.
        load_options: Keyword arguments of `load`.
        address: `local`, `auto` or the address of a cluster.
        workers: The number of actors. None means one per GPU, or one per node without GPUs.
    """
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    # Under `uv run`, Ray would upload the working directory and install it again for each worker.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    ray = import_optional("ray", "ray", "running on a cluster")
    if (model := load_options.get("model")) and str(model) not in BUNDLED_MODELS:
        load_options = load_options | {"model": Path(model).absolute()}
    owns_connection = not ray.is_initialized()
    if owns_connection:
        init_options = LOCAL_OPTIONS if address == "local" else {}
        try:
            # Without the dashboard, a local API server runs only Ray's usage statistics, which
            # query cloud metadata addresses even when they are disabled. No option skips it.
            with patch("ray._private.node.Node.start_api_server"):
                ray.init(address, logging_level=logging.ERROR, **init_options)
        except (ConnectionError, ValueError) as error:
            raise BackendError(f"Ray cannot reach {address}: {get_first_line(error)}") from error
    actors = []
    try:
        worker_count, resources = _get_worker_resources(ray, workers, load_options.get("device"))
        # Ray does not restart the actors: a restarting actor's tasks would queue without limit.
        actor_class = ray.remote(**resources)(Worker)

        def create_actor() -> Any:
            actors.append(actor_class.remote(options, load_options))
            return actors[-1]

        yield from distribute_jobs(ray, create_actor, min(worker_count, len(jobs)), jobs)
    finally:
        for actor in actors:
            ray.kill(actor)
        if owns_connection:
            ray.shutdown()


def _get_worker_resources(
    ray: Any, workers: int | None, device: str | None
) -> tuple[int, dict[str, Any]]:
    """Return the worker count and the Ray resources that each worker reserves."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    core_counts = [int(node["CPU"]) for node in nodes if node.get("CPU")] or [1]
    gpu_count = 0 if device == "cpu" else int(sum(node.get("GPU", 0) for node in nodes))
    worker_count = workers or gpu_count or len(core_counts)
    if gpu_count:
        return worker_count, {"num_cpus": 0, "num_gpus": 1 / math.ceil(worker_count / gpu_count)}
    workers_per_node = math.ceil(worker_count / len(core_counts))
    return worker_count, {"num_cpus": max(min(core_counts) // workers_per_node, 1)}


def distribute_jobs(
    ray: Any, create_actor: Callable[[], Any], worker_count: int, jobs: list[Job]
) -> Iterator[JobResult]:
    """Assign jobs only to started actors. Replace a lost actor, and requeue its job.

    Raises:
        BackendError: Workers fail to start, or none is available for `WORKER_TIMEOUT` seconds.
    """
    pending_jobs, idle_actors = jobs[::-1], list[Any]()
    running_tasks: dict[Any, tuple[Any, Job | None]] = {}
    failure_counts = Counter[Job | None]()  # None counts consecutive failures to start

    def start_actor() -> None:
        actor = create_actor()
        running_tasks[actor.signal_ready.remote()] = actor, None

    for _ in range(worker_count):
        start_actor()
    while True:
        while pending_jobs and idle_actors:
            actor, next_job = idle_actors.pop(), pending_jobs.pop()
            absolute_job = Job(next_job.source.absolute(), next_job.output.absolute())
            running_tasks[actor.run.remote(absolute_job)] = actor, next_job
        is_working = any(job for _, job in running_tasks.values())
        if not (is_working or pending_jobs):
            return
        finished, _ = ray.wait(list(running_tasks), timeout=None if is_working else WORKER_TIMEOUT)
        if not finished:
            raise BackendError(
                f"the Ray cluster has had no machine for a worker for {WORKER_TIMEOUT} s: "
                f"{len(pending_jobs)} of {len(jobs)} files remain"
            )
        actor, job = running_tasks.pop(finished[0])
        try:
            result = ray.get(finished[0])
        except ray.exceptions.RayError as error:
            ray.kill(actor)  # one that is only unreachable must not write the job's output later
            failure_counts[job] += 1
            cause = get_first_line(error)
            if job is None and failure_counts[None] > MAX_TASK_RETRIES * worker_count:
                raise BackendError(f"a Ray worker cannot start: {cause}") from error
            start_actor()
            if job and failure_counts[job] > MAX_TASK_RETRIES:
                yield JobResult(job, error=f"the Ray worker failed: {cause}")
            elif job:
                pending_jobs.append(job)
            continue
        if isinstance(result, ArisError):
            raise result
        idle_actors.append(actor)
        if job:
            yield replace(result, job=job)
        else:
            failure_counts[None] = 0
