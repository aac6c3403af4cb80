"""Conversion of sampling grids to the positions that operations take."""

import torch
from torch import Tensor

from aris_deploy.core.geometry import AxisGrid, Region, SamplingGrid
from aris_deploy.models.backbones.config import BackboneConfig
from aris_kernels import Axis, Operations, Positions

CUBIC_RADIUS = 2


def get_axis(axis_grid: AxisGrid, pixels: range) -> Axis:
    return Axis(axis_grid.get_center(pixels.start), axis_grid.step, len(pixels))


def get_positions(axis_grid: AxisGrid, pixels: range, device: torch.device) -> Positions:
    axis = get_axis(axis_grid, pixels)
    if device.type == "mps":  # which has no float64
        return axis.to_positions(torch.device("cpu")).to(device)
    return axis.to_positions(device)


def crop_support(
    axis_grid: AxisGrid, pixels: range, radius: int, source: Tensor, axis: int
) -> tuple[Tensor, Positions]:
    """Return the slice of `source` within `radius` of `pixels`, and their positions on it."""
    sources = axis_grid.get_source_range(pixels, radius, source.shape[axis])
    positions = get_positions(axis_grid.crop_source(sources.start), pixels, source.device)
    return source.narrow(axis, sources.start, len(sources)), positions


def add_cubic_skip(
    detail: Tensor,
    images: Tensor,
    grids: SamplingGrid,
    region: Region,
    backbone: BackboneConfig,
    ops: Operations,
) -> Tensor:
    if not backbone.predicts_residual:
        return detail
    images, rows = crop_support(grids[0], region[0], CUBIC_RADIUS, images, 2)
    images, columns = crop_support(grids[1], region[1], CUBIC_RADIUS, images, 3)
    return add_detail(detail, images, rows, columns, backbone, ops)


def add_detail(
    detail: Tensor,
    images: Tensor,
    rows: Positions,
    columns: Positions,
    backbone: BackboneConfig,
    ops: Operations,
) -> Tensor:
    """Add the cubic interpolation of `images`, where the backbone predicts only `detail`."""
    if not backbone.predicts_residual:
        return detail
    if backbone.chroma_limit:
        detail = ops.limit_chroma(detail, images, rows, columns)
    return ops.add_cubic(detail, images, rows, columns)
