"""Local attention for exported graphs: each tensor has at most four axes and one neighbor."""

from collections.abc import Iterator
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from aris_kernels.local_attention.reference import (
    MIN_WEIGHT,
    OffsetWeights,
    build_head_matrices,
    compute_axis_terms,
)
from aris_kernels.positions import Positions


def local_attention(
    features: Tensor,
    keys: Tensor,
    values: Tensor,
    rows: Positions,
    columns: Positions,
    weights: OffsetWeights,
) -> Tensor:
    """`reference.local_attention`."""
    dtype, corners = features.dtype, list(product(range(2), repeat=2))
    (row_indices, row_weights, row_hidden), (column_indices, column_weights, column_hidden) = (
        compute_axis_terms(features, rows, columns, weights)
    )
    to_channels, to_heads = build_head_matrices(features, weights)

    def gather_corners(source: Tensor) -> Iterator[Tensor]:
        """Lazily, so that the graph's order keeps one neighbor in memory at a time."""
        for column in range(2):
            gathered_columns = source.index_select(2, column_indices[column])
            for row in range(2):
                yield gathered_columns.index_select(1, row_indices[row])

    def interpolate(source: Tensor, axis: int, indices: Tensor, factors: Tensor) -> Tensor:
        lower, upper = (source.index_select(axis, indices[side]) for side in range(2))
        return lower + (upper - lower) * factors.to(dtype)

    # Separable, so only the second pass runs at the queries' resolution.
    query = interpolate(features, 2, column_indices, column_weights[1][:, None])
    query = interpolate(query, 1, row_indices, row_weights[1][:, None, None])
    hidden, logits = [], []
    for (column, row), key in zip(corners, gather_corners(keys), strict=True):
        hidden.append((row_hidden[row][:, None] + column_hidden[column]).relu())
        prior = (row_weights[row][:, None] * column_weights[column])[..., None]
        bias = F.linear(hidden[-1], weights.logit_weight)
        bias = bias + prior.clamp(min=MIN_WEIGHT).log().to(dtype)
        logits.append(F.linear(query * key, to_heads) + bias)
    row_max = torch.maximum(torch.maximum(*logits[:2]), torch.maximum(*logits[2:]))
    exponentials = [(logit - row_max).exp() for logit in logits]
    row_sum, result = sum(exponentials[1:], exponentials[0]), query
    for value, corner_hidden, exponential in zip(
        gather_corners(values), hidden, exponentials, strict=True
    ):
        gains = F.linear(corner_hidden, weights.gain_weight, weights.gain_bias)
        result = result + value * gains * ((exponential / row_sum) @ to_channels)
    return result
