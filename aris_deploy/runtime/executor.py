"""Rendering a region of the output through a pipeline's stages, in any array library."""

from aris_deploy.core.geometry import Region
from aris_deploy.core.resampling import Array
from aris_deploy.runtime.stages import ExecutionContext, Stage


def execute_stages(stages: list[Stage], region: Region, context: ExecutionContext) -> Array:
    """Return the unclamped planes of `region`, shaped (planes, 3, rows, columns)."""
    if not stages:
        return context.read_input(region)
    *earlier, stage = stages
    source = stage.get_source_region(region)
    return stage.execute(context, execute_stages(earlier, source, context), source, region)
