"""Selecting the block, batch and chunk sizes that fit a memory budget.

They affect the output only through floating-point rounding.
"""

import math
from dataclasses import replace
from fractions import Fraction
from itertools import product
from typing import NamedTuple

from aris_deploy.core.errors import InputError
from aris_deploy.core.geometry import Region, Shape, format_shape
from aris_deploy.runtime.memory_estimator import MemoryEstimator
from aris_deploy.runtime.stages import Plan, Stage

MIN_CHUNK_SIZE = 64
MIN_BLOCK_SIZE = 32
# Allocators reserve more than is allocated, because of fragmentation.
ALLOCATOR_SLACK = Fraction(5, 4)
# Library code that a first call pages in or generates: 11 to 13 MiB measured on a CPU.
CODE_ALLOWANCE = 16 << 20


class _Sizes(NamedTuple):
    block_size: int  # along the axis with the larger scale
    batch: int
    chunk: int


class Planner:
    def __init__(self, estimator: MemoryEstimator, pipeline: list[Stage], output: Shape) -> None:
        self._estimator, self._pipeline, self._output = estimator, pipeline, output
        # Blocks are square in the source of the last pass, which minimizes the halo overhead.
        final_stages = pipeline
        for index, stage in enumerate(pipeline):
            if stage.runs_network:
                final_stages = pipeline[index:]
        self._scales = [
            math.prod(stage.get_scale(axis) for stage in final_stages) for axis in (0, 1)
        ]
        scale = max(self._scales)

        min_size = math.ceil(MIN_BLOCK_SIZE * min(scale, 1))
        if min_source_size := final_stages[0].get_min_source_size():
            min_size = math.ceil(min_source_size * scale)
        full_size = max(math.ceil(output[axis] * scale / self._scales[axis]) for axis in (0, 1))
        capabilities = estimator.capabilities
        source_size = max(capabilities.tile, final_stages[0].get_preferred_source_size())
        preferred_size = min(max(math.ceil(source_size * scale), min_size), full_size)
        while not self._fits_limits(preferred_size):
            if preferred_size == 1:
                raise InputError(
                    "the exported model's maximum input size of "
                    f"{format_shape(capabilities.limits.max_shape)} is too small for tiling"
                )
            preferred_size = preferred_size * 7 // 8
        min_chunk = capabilities.chunk if capabilities.implementation == "graph" else MIN_CHUNK_SIZE
        self._minimum = _Sizes(min(min_size, preferred_size), 1, min_chunk)
        self._preferred = _Sizes(preferred_size, capabilities.batch, capabilities.chunk)

    def get_minimum_plan(self) -> Plan:
        return self._create_plan(self._minimum)

    def plan_for_budget(self, budget: int) -> Plan:
        """Return the fastest plan within `budget` bytes, or the minimum plan if none fits.

        Starting from the preferred sizes, repeatedly reduce the one that saves the most memory.
        Then increase the chunk again, as far as the smaller block allows.
        """
        sizes = self._preferred
        while (plan := self._create_plan(sizes)).memory > budget and sizes != self._minimum:
            candidates = (
                sizes._replace(batch=max(sizes.batch // 2, self._minimum.batch)),
                sizes._replace(chunk=max(sizes.chunk // 2, self._minimum.chunk)),
                sizes._replace(block_size=max(sizes.block_size * 3 // 4, self._minimum.block_size)),
            )
            sizes = min(
                (candidate for candidate in candidates if candidate != sizes),
                key=lambda candidate: self._create_plan(candidate).memory,
            )
        while sizes.chunk < self._preferred.chunk:
            sizes = sizes._replace(chunk=min(2 * sizes.chunk, self._preferred.chunk))
            if (larger := self._create_plan(sizes)).memory > budget:
                break
            plan = larger
        return plan

    def get_budget_hint(self) -> str:
        """Return what lowers the minimum plan's memory, to append to an error message."""
        if any(stage.has_adjustable_tiles for stage in self._pipeline):
            return " (a smaller --tile-size needs less)"
        is_graph = self._estimator.capabilities.implementation == "graph"
        return " (an exported model runs whole tiles; the torch backend chunks them)" * is_graph

    def split_blocks(self, region: Region, plan: Plan) -> list[Region]:
        stage = self._pipeline[-1]
        rows, columns = (
            stage.split_blocks(axis, region[axis], plan.block[axis]) for axis in (0, 1)
        )
        return list(product(rows, columns))

    def _get_block_shape(self, block_size: int) -> Shape:
        rows, columns = (
            min(math.ceil(block_size * scale / max(self._scales)), length)
            for scale, length in zip(self._scales, self._output, strict=True)
        )
        return rows, columns

    def _fits_limits(self, block_size: int) -> bool:
        shape = self._get_block_shape(block_size)
        for stage in reversed(self._pipeline):
            output, shape = shape, stage.get_max_source_shape(shape)
            if not stage.fits_limits(self._estimator.capabilities.limits, shape, output):
                return False
        return True

    def _create_plan(self, sizes: _Sizes) -> Plan:
        plan = Plan(self._get_block_shape(sizes.block_size), sizes.batch, sizes.chunk)
        allocated_bytes = self._estimator.estimate_block(self._pipeline, plan)
        return replace(plan, memory=math.ceil(allocated_bytes * ALLOCATOR_SLACK) + CODE_ALLOWANCE)
