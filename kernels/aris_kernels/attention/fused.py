"""Attention through PyTorch's fused kernels, which store no score matrix."""

import torch.nn.functional as F
from torch import Tensor

# CUDA's fused kernels reject other head sizes, and PyTorch then builds the score matrix.
HEAD_ALIGNMENT = 8


def attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
    """`reference.attention`, through SDPA."""
    head_size = query.shape[-1]
    if padding := -head_size % HEAD_ALIGNMENT:
        query, key, value = (F.pad(tensor, (0, padding)) for tensor in (query, key, value))
    attended = F.scaled_dot_product_attention(query, key, value, bias, scale=head_size**-0.5)
    return attended[..., :head_size]
