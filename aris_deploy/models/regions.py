"""Rendering an output region piece by piece, to bound a decoder's memory."""

import math
from collections.abc import Callable
from itertools import product

from torch import Tensor

from aris_deploy.core.geometry import Region, SamplingGrid, split_range, to_slice


def split_region(region: Region, chunk: int | None, tail_scale: int = 2) -> list[Region]:
    """Split into regions of about `chunk` queries. Squares minimize the tail's halo overhead."""
    size = tail_scale * math.isqrt(chunk) if chunk else max(map(len, region))
    return list(product(split_range(region[0], size), split_range(region[1], size)))


def render_in_chunks(
    render: Callable[[Region], Tensor],
    images: Tensor,
    grids: SamplingGrid,
    region: Region | None,
    chunk: int | None,
    tail_scale: int = 1,
) -> Tensor:
    """Join the results of `render` for the pieces of `region`, as `Network.forward` returns it."""
    region = region or (range(grids[0].length), range(grids[1].length))
    if len(subregions := split_region(region, chunk, tail_scale)) == 1:
        return render(region)
    result = images.new_empty(*images.shape[:2], *map(len, region))
    for subregion in subregions:
        row_slice, column_slice = map(to_slice, subregion, (axis.start for axis in region))
        result[..., row_slice, column_slice] = render(subregion)
    return result
