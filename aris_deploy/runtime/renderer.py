"""Planning a job for a backend and rendering its blocks, with error recovery."""

import logging
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from aris_deploy.core.errors import BudgetError, KernelFaultError, NonFiniteError, OutOfMemoryError
from aris_deploy.core.geometry import Region, split_range
from aris_deploy.runtime.backends.base import Backend
from aris_deploy.runtime.job import Geometry, RenderJob
from aris_deploy.runtime.plan import Planner
from aris_deploy.runtime.stages import Plan
from aris_deploy.system.memory import format_bytes, release_host_memory

logger = logging.getLogger(__name__)


ProgressCallback = Callable[[int, int], object]  # receives the finished and the total pixel count


class Schedule(NamedTuple):
    planner: Planner
    plan: Plan
    batch_size: int  # the maximum number of frames that are rendered at once


@dataclass
class ScheduleCache:
    """The latest schedule. If it no longer fits, out-of-memory recovery replaces it."""

    batch_size: int | None = None  # None: the frames whose total area is a preferred block's
    key: tuple[Geometry, Backend, int | None] | None = None
    schedule: Schedule | None = None


class Renderer:
    """A backend and its memory budget. Concurrent calls are serialized."""

    def __init__(self, backend: Backend, max_memory: int | None) -> None:
        self.backend = backend
        self.latest_backend = backend  # the fallback, if the latest call used one
        self.max_memory = max_memory
        self._lock = threading.Lock()

    def render_job(
        self,
        job: RenderJob,
        cache: ScheduleCache,
        is_high_bit_depth: bool,
        progress: ProgressCallback | None = None,
    ) -> None:
        """Fill `job.result`."""
        with self._lock:
            backend = self.backend
            if is_high_bit_depth:
                backend = backend.get_high_precision_backend()
            self._render_blocks(job, backend, cache, progress)
            # Tuning starts after the first call, so that a single image never incurs its cost.
            backend.tune()

    def enable_tuning(self) -> None:
        with self._lock:
            self.backend.tune()

    def get_schedule(self, geometry: Geometry, backend: Backend, cache: ScheduleCache) -> Schedule:
        key = geometry, backend, self.max_memory
        if cache.schedule is None or cache.key != key:
            cache.schedule = self._create_schedule(geometry, backend, cache.batch_size)
            cache.key = key
        return cache.schedule

    def _render_blocks(
        self,
        job: RenderJob,
        backend: Backend,
        cache: ScheduleCache,
        progress: ProgressCallback | None,
    ) -> None:
        """Render every block. After a recoverable error, resume from the failed block."""
        geometry = job.geometry
        planner, plan, batch_size = self.get_schedule(geometry, backend, cache)
        all_work = range(len(job.source.pixels)), geometry.target.region
        pending: list[tuple[range, Region]] = [all_work]
        while pending:
            frames, region = pending.pop()
            if len(frames) > batch_size:
                pending += [(batch, region) for batch in reversed(split_range(frames, batch_size))]
                continue
            blocks = planner.split_blocks(region, plan)
            if len(blocks) > 1:
                pending += [(frames, block) for block in reversed(blocks)]
                continue
            try:
                with backend.limit_memory(self.max_memory):
                    job.render(frames, region, backend, plan)
                if not pending:
                    backend.check_results(job.source.stream)
            except OutOfMemoryError as error:
                cache.schedule = None
                if len(frames) > 1:
                    batch_size = len(frames) // 2
                elif plan.memory > planner.get_minimum_plan().memory:
                    plan, batch_size = planner.plan_for_budget(plan.memory // 2), 1
                else:
                    raise OutOfMemoryError(f"the minimum plan failed: {error}") from None
                budget = format_bytes(batch_size * plan.memory)
                logger.warning("out of memory: continuing with a budget of %s", budget)
                pending.append((frames, region))
            except (KernelFaultError, NonFiniteError) as error:
                if (fallback := backend.get_fallback(error)) is None:
                    raise
                logger.warning("%s: falling back to %s", str(error), fallback)
                backend.finish()
                # The fused kernels' non-finite flag does not identify the block.
                is_fused = backend.capabilities.has_fused_path
                pending = [all_work] if is_fused else [*pending, (frames, region)]
                backend = fallback
                # A kernel fault is permanent. An overflow is specific to this image.
                if isinstance(error, KernelFaultError):
                    self.backend = self.backend.get_fallback(error) or self.backend
                planner, plan, batch_size = self.get_schedule(geometry, backend, cache)
            else:
                if progress:
                    total = _count_pixels([all_work])
                    progress(total - _count_pixels(pending), total)
                continue
            release_host_memory()  # the traceback held the failed block's arrays until here
        backend.finish()
        self.latest_backend = backend

    def _create_schedule(
        self, geometry: Geometry, backend: Backend, batch_size: int | None
    ) -> Schedule:
        planner = geometry.create_planner(backend)
        min_bytes, free_bytes = planner.get_minimum_plan().memory, backend.get_free_memory()
        hint = planner.get_budget_hint()
        if self.max_memory is not None and self.max_memory < min_bytes:
            raise BudgetError(
                f"max_memory of {format_bytes(self.max_memory)} is too small: "
                f"the minimum is {format_bytes(min_bytes)}{hint}",
                min_bytes,
            )
        if free_bytes < min_bytes:
            raise OutOfMemoryError(
                f"the minimum plan needs {format_bytes(min_bytes)} of working memory, "
                f"and only {format_bytes(free_bytes)} is free{hint}"
            )
        budget = free_bytes // 2 if self.max_memory is None else min(self.max_memory, free_bytes)
        plan = planner.plan_for_budget(budget)
        logger.debug("%s", plan)
        if batch_size is None:
            is_one_block = plan.block == geometry.target.shape
            batch_size = is_one_block * backend.capabilities.tile**2 // math.prod(geometry.source)
        return Schedule(planner, plan, max(min(batch_size, budget // plan.memory), 1))


def _count_pixels(work: list[tuple[range, Region]]) -> int:
    return sum(len(frames) * len(rows) * len(columns) for frames, (rows, columns) in work)
