"""The local ensemble as a composition of the smaller operations. It also exports to ONNX."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from aris_kernels.affine import Affine
from aris_kernels.linear.reference import linear
from aris_kernels.positions import Positions


class EnsembleWeights(NamedTuple):
    # (4, width): the first layer's weights of the row and column offsets, then of the cell's sizes.
    position: Tensor
    hidden: tuple[Affine, ...]  # each (width, width), followed by ReLU
    output: Affine  # (3, width)


class Neighbor(NamedTuple):
    """The nearest pixel on one side of each query, along one axis."""

    indices: Tensor
    offset: Tensor  # from the pixel to the query, in half pixels
    weight: Tensor


def find_neighbors(positions: Positions, length: int) -> list[Neighbor]:
    floor_index, fraction = positions.floor_index.long(), positions.fraction
    neighbors = []
    for side, weight in enumerate((1 - fraction, fraction)):
        indices = (floor_index + side).clamp(0, length - 1)
        neighbors.append(Neighbor(indices, 2 * ((floor_index - indices) + fraction), weight))
    return neighbors


def blend_neighbors(
    features: Tensor,
    rows: Positions,
    columns: Positions,
    predict: Callable[[Tensor, Tensor, Tensor], Tensor],
) -> Tensor:
    """Interpolate bilinearly between the predictions from each query's four neighbors.

    Args:
        features: (batch, height, width, channels).
        rows: The queries' vertical positions on `features`.
        columns: The horizontal positions.
        predict: Maps one neighbor's features, which it may overwrite, and its row offsets
            (rows, 1, 1) and column offsets (columns, 1) to (batch, rows, columns, outputs).

    Returns:
        (batch, rows, columns, outputs) in float32.
    """
    row_neighbors, terms = find_neighbors(rows, features.shape[1]), []
    for column in find_neighbors(columns, features.shape[2]):
        gathered = features.index_select(2, column.indices)
        for row in row_neighbors:
            offsets = row.offset[:, None, None], column.offset[:, None]
            prediction = predict(gathered.index_select(1, row.indices), *offsets)
            terms.append(prediction.float() * (row.weight[:, None] * column.weight)[..., None])
    return sum(terms[1:], terms[0])


def local_ensemble(
    projected: Tensor,
    rows: Positions,
    columns: Positions,
    weights: EnsembleWeights,
    linear_function: Callable[..., Tensor] = linear,
) -> Tensor:
    """Decode LIIF's queries (Chen et al. 2021).

    Args:
        projected: (batch, height, width, channels): the first layer's bias and feature term.
        rows: The queries' vertical positions on `projected`.
        columns: The horizontal positions.
        weights: The rest of the MLP.
        linear_function: An implementation of `linear.reference.linear`.

    Returns:
        (batch, rows, columns, 3) in float32.
    """
    row_weight, column_weight, height_weight, width_weight = weights.position.float().unbind()
    cell_term = height_weight * (2 * rows.cell) + width_weight * (2 * columns.cell)

    def predict(hidden: Tensor, row_offset: Tensor, column_offset: Tensor) -> Tensor:
        hidden += (row_offset * row_weight + cell_term).to(hidden.dtype)
        hidden += (column_offset * column_weight).to(hidden.dtype)
        hidden = torch.relu_(hidden)
        for layer in weights.hidden:
            hidden = linear_function(hidden, *layer, "relu", None)
        return linear_function(hidden, *weights.output, "none", None)

    return blend_neighbors(projected, rows, columns, predict)
