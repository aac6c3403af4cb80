"""The operations that take positions, where each image of the batch has its own.

`floor_index` and `fraction` are (batch, length), and `cell` is (batch, 1). No shape depends on the
positions, so training can give each crop its own scale inside one CUDA graph.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from aris_kernels.chroma.reference import limit_chroma
from aris_kernels.cubic.reference import compute_cubic_taps
from aris_kernels.local_attention import fused
from aris_kernels.local_attention.reference import MIN_WEIGHT, OffsetWeights, compute_axis_terms
from aris_kernels.operations import Operations
from aris_kernels.positions import Positions


def _to_one_hot(index: Tensor, length: int, dtype: torch.dtype) -> Tensor:
    return (index[..., None] == torch.arange(length, device=index.device)).to(dtype)


def local_attention(
    features: Tensor,
    keys: Tensor,
    values: Tensor,
    rows: Positions,
    columns: Positions,
    weights: OffsetWeights,
) -> Tensor:
    """`local_attention.reference.local_attention`."""
    (batch, height, width, channels), dtype = features.shape, features.dtype
    heads, (row_count, column_count) = (
        len(weights.logit_weight),
        (positions.fraction.shape[1] for positions in (rows, columns)),
    )
    (row, row_weight, row_hidden), (column, column_weight, column_hidden) = (
        [term.transpose(0, 1) for term in terms]
        for terms in compute_axis_terms(features, rows, columns, weights)
    )
    # One-hot matmuls gather the neighbors, since their gradient needs no atomic additions.
    source = torch.cat([features, keys, values], -1)
    source = _to_one_hot(column.flatten(1), width, dtype)[:, None] @ source
    source = _to_one_hot(row.flatten(1), height, dtype) @ source.flatten(2)
    features, keys, values = source.view(batch, 2, row_count, 2, column_count, 3, -1).unbind(-2)

    neighbor_axes = 1, 3
    bilinear = (row_weight[..., None, None] * column_weight[:, None, None])[..., None]
    hidden = (row_hidden[:, :, :, None, None] + column_hidden[:, None, None]).relu()
    gain = F.linear(hidden, weights.gain_weight, weights.gain_bias)
    # cuBLAS's tensor-core kernels need multiples of 8.
    bias = F.linear(hidden, F.pad(weights.logit_weight, (0, 0, 0, -heads % 8)))[..., :heads]
    query = (features * bilinear).sum(neighbor_axes, keepdim=True)
    logits = (query * keys).unflatten(-1, (heads, -1)).sum(-1) * (channels // heads) ** -0.5
    logits = logits + bias + bilinear.clamp(min=MIN_WEIGHT).log()
    exponentials = (logits - logits.detach().amax(neighbor_axes, keepdim=True)).exp()
    probabilities = exponentials / exponentials.sum(neighbor_axes, keepdim=True)
    attended = (values * gain).unflatten(-1, (heads, -1)) * probabilities[..., None]
    return (query[:, 0, :, 0] + attended.flatten(-2).sum(neighbor_axes)).to(dtype)


def add_cubic(detail: Tensor, images: Tensor, rows: Positions, columns: Positions) -> Tensor:
    """`cubic.reference.add_cubic`."""

    def create_matrix(positions: Positions, length: int) -> Tensor:
        taps, weights = compute_cubic_taps(positions, length)
        return (_to_one_hot(taps, length, images.dtype) * torch.stack(weights)[..., None]).sum(0)

    row_matrix, column_matrix = map(create_matrix, (rows, columns), images.shape[2:])
    return detail + row_matrix[:, None] @ images @ column_matrix[:, None].mT


def _limit_chroma(detail: Tensor, images: Tensor, rows: Positions, columns: Positions) -> Tensor:
    return torch.vmap(limit_chroma)(detail[:, None], images[:, None], rows, columns)[:, 0]


def with_per_sample_positions(ops: Operations, compiled: bool = False) -> Operations:
    """Return `ops` with these implementations, and if `compiled`, with the attention fused."""
    gpu_attention = torch.compile(local_attention, dynamic=False) if compiled else local_attention

    def attend(features: Tensor, *arguments: Any) -> Tensor:
        # A CPU gathers faster than it multiplies by one-hot matrices.
        return (fused.local_attention if features.is_cpu else gpu_attention)(features, *arguments)

    return replace(
        ops,
        local_attention=attend,
        add_cubic=add_cubic,
        limit_chroma=_limit_chroma,
    )
