"""The PyTorch reference for local attention."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from aris_kernels.positions import Positions

OFFSET_BANDS = 3
AXIS_ENCODING_WIDTH = 2 * (OFFSET_BANDS + 1)
# Keeps the logarithm of a bilinear weight finite.
MIN_WEIGHT = 1e-12


class OffsetWeights(NamedTuple):
    """The MLP from a neighbor's offset encoding to its logit biases and value gains."""

    hidden_weight: Tensor  # (hidden, 2 * AXIS_ENCODING_WIDTH): rows first, then columns
    hidden_bias: Tensor  # (hidden,)
    logit_weight: Tensor  # (heads, hidden)
    gain_weight: Tensor  # (channels, hidden)
    gain_bias: Tensor  # (channels,)


def get_weight_shapes(channels: int, heads: int, hidden: int) -> list[tuple[int, ...]]:
    """Return the shapes of the fields of `OffsetWeights`."""
    encoding_width = 2 * AXIS_ENCODING_WIDTH
    return [(hidden, encoding_width), (hidden,), (heads, hidden), (channels, hidden), (channels,)]


def encode_offset(offset: Tensor, cell: float | Tensor) -> Tensor:
    """Return the sine and cosine of each band of the offset, then of the cell size."""
    angles = [offset * (math.pi / 2 * 2**band) for band in range(OFFSET_BANDS)]
    angles.append(torch.ones_like(offset) * (cell * (math.pi / 4)))
    return torch.stack(
        [function(angle) for angle in angles for function in (torch.sin, torch.cos)], -1
    )


class Neighbors(NamedTuple):
    """Every query's four neighbors. Each field broadcasts to (2, 2, batch, rows, columns, ...)."""

    pixels: Tensor  # indices into the flattened batch of features
    bilinear: Tensor
    # The MLP's first layer is linear, so each axis's half is computed once per row or column.
    row_hidden: Tensor
    column_hidden: Tensor


def compute_axis_terms(
    features: Tensor, rows: Positions, columns: Positions, weights: OffsetWeights
) -> tuple[list[Tensor], list[Tensor]]:
    """Return per axis the lower and upper neighbors' indices, bilinear weights and hidden terms."""

    def compute_terms(
        positions: Positions, length: int, layer: Tensor, bias: Tensor | None
    ) -> list[Tensor]:
        floor_index, fraction, cell = positions
        index = torch.stack([floor_index, floor_index + 1]).long().clamp(0, length - 1)
        encoding = encode_offset(torch.stack([fraction, fraction - 1]), cell).to(layer.dtype)
        return [index, torch.stack([1 - fraction, fraction]), F.linear(encoding, layer, bias)]

    layer = weights.hidden_weight
    return (
        compute_terms(rows, features.shape[1], layer[:, :AXIS_ENCODING_WIDTH], weights.hidden_bias),
        compute_terms(columns, features.shape[2], layer[:, AXIS_ENCODING_WIDTH:], None),
    )


def build_head_matrices(features: Tensor, weights: OffsetWeights) -> tuple[Tensor, Tensor]:
    """Return matrices that broadcast a head's value to its channels, and take their scaled sum.

    These matmuls are much faster than a broadcast and a reduction over a short axis.
    """
    heads, channels, device = weights.logit_weight.shape[0], features.shape[-1], features.device
    head_indices = torch.arange(channels, device=device) // (channels // heads)
    to_channels = (head_indices == torch.arange(heads, device=device)[:, None]).to(features.dtype)
    return to_channels, to_channels * (channels // heads) ** -0.5


def find_neighbors(
    features: Tensor, rows: Positions, columns: Positions, weights: OffsetWeights
) -> Neighbors:
    batch, height, width, _ = features.shape
    row_terms, column_terms = compute_axis_terms(features, rows, columns, weights)
    if rows.fraction.ndim == 1:  # the images share their positions
        row_terms = [term[:, None] for term in row_terms]
        column_terms = [term[:, None] for term in column_terms]
    row, row_weight, row_hidden = (term[:, None, :, :, None] for term in row_terms)
    column, column_weight, column_hidden = (term[None, :, :, None, :] for term in column_terms)
    image = torch.arange(batch, device=features.device)[:, None, None]
    return Neighbors(
        (image * height + row) * width + column,
        row_weight * column_weight,
        row_hidden,
        column_hidden,
    )


def gather_pixels(source: Tensor, pixels: Tensor) -> Tensor:
    return source.flatten(0, 2).index_select(0, pixels.flatten()).unflatten(0, pixels.shape)


def local_attention(
    features: Tensor,
    keys: Tensor,
    values: Tensor,
    rows: Positions,
    columns: Positions,
    weights: OffsetWeights,
) -> Tensor:
    """Resample `features` by attending from each query to its four nearest pixels.

    A query is the bilinear interpolation of `features`, and the attention's output is added to it.
    The bilinear weights are also the attention's prior, so the result is continuous where a query's
    neighbors change.

    Args:
        features: (batch, height, width, channels).
        keys: Shaped like `features`.
        values: Shaped like `features`.
        rows: The queries' vertical positions on `features`.
        columns: The horizontal positions.
        weights: The offset MLP.

    Returns:
        (batch, rows, columns, channels).
    """
    heads, dtype = weights.logit_weight.shape[0], features.dtype
    neighbors = find_neighbors(features, rows, columns, weights)
    pixels, bilinear = neighbors.pixels.flatten(0, 1), neighbors.bilinear.flatten(0, 1)[..., None]
    hidden = (neighbors.row_hidden + neighbors.column_hidden).flatten(0, 1).relu()
    gain = F.linear(hidden, weights.gain_weight, weights.gain_bias)
    bias = F.linear(hidden, weights.logit_weight) + bilinear.clamp(min=MIN_WEIGHT).log()

    query = (gather_pixels(features, pixels) * bilinear.to(dtype)).sum(0)
    products = (query * gather_pixels(keys, pixels)).unflatten(-1, (heads, -1))
    logits = products.sum(-1) * products.shape[-1] ** -0.5 + bias
    scaled_values = (gather_pixels(values, pixels) * gain).unflatten(-1, (heads, -1))
    return query + (logits.softmax(0).to(dtype)[..., None] * scaled_values).sum(0).flatten(-2)
