"""Local attention in PyTorch, optimized for memory traffic.

It processes one neighbor at a time and in place, so its tensors fit a CPU's cache.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from aris_kernels.local_attention.reference import (
    MIN_WEIGHT,
    OffsetWeights,
    build_head_matrices,
    find_neighbors,
    gather_pixels,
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
    """`reference.local_attention`. Each image may have its own positions, as in `per_sample`."""
    neighbors = find_neighbors(features, rows, columns, weights)
    shape, dtype = neighbors.pixels.shape[2:], features.dtype
    heads, channels = len(weights.logit_weight), features.shape[-1]
    batch = len(features) // neighbors.bilinear.shape[2]  # the images that share positions
    pixels, bilinear = neighbors.pixels.view(4, -1), neighbors.bilinear.reshape(4, 1, -1)
    # CUDA has no bf16 gradient for `embedding_bag` with `per_sample_weights`.
    embeddings = features.float() if features.requires_grad else features
    sample_weights = bilinear.to(embeddings.dtype).expand(-1, batch, -1).flatten(1).T
    query = F.embedding_bag(
        pixels.T, embeddings.flatten(0, 2), per_sample_weights=sample_weights, mode="sum"
    )
    query = query.to(dtype)

    # Autograd would copy any tensor that an in-place multiplication overwrites.
    multiply = Tensor.mul if torch.is_grad_enabled() else Tensor.mul_
    to_channels, to_heads = build_head_matrices(features, weights)
    hidden = (neighbors.row_hidden + neighbors.column_hidden).relu_().flatten(0, 1).flatten(1, 3)
    scores = [F.linear(multiply(gather_pixels(keys, index), query), to_heads) for index in pixels]
    priors = F.linear(hidden, weights.logit_weight) + bilinear.clamp(min=MIN_WEIGHT).log_().mT
    logits = torch.stack(scores).view(4, batch, -1, heads) + priors[:, None]

    result = query.clone() if torch.is_grad_enabled() else query
    head_shape = len(result), heads, -1
    corners = zip(pixels, hidden, logits.softmax(0).to(dtype).flatten(1, 2), strict=True)
    for index, corner_hidden, probabilities in corners:
        gains = F.linear(corner_hidden, weights.gain_weight, weights.gain_bias)
        scaled_values = multiply(
            gather_pixels(values, index).view(batch, -1, channels), gains
        ).flatten(0, 1)
        if dtype == torch.float32 and not torch.is_grad_enabled():
            result.view(head_shape).addcmul_(
                scaled_values.view(head_shape), probabilities[..., None]
            )
        else:  # a head is too short to vectorize in half precision, or for the gradient's reduction
            result.addcmul_(scaled_values, probabilities @ to_channels)
    return result.unflatten(0, shape)
