"""The local decoder as a composition of the smaller operations."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from aris_kernels.axis import Axis
from aris_kernels.local_attention.reference import OffsetWeights, get_weight_shapes, local_attention
from aris_kernels.selfcheck import create_noise_source


class DecoderWeights(NamedTuple):
    key: Tensor  # (channels, channels)
    value: Tensor  # (channels, channels)
    expand: Tensor  # (feed-forward width, channels)
    contract: Tensor  # (channels, feed-forward width)


def decode_local(
    features: Tensor, axes: tuple[Axis, Axis], offset: OffsetWeights, weights: DecoderWeights
) -> Tensor:
    """Resample (batch, height, width, channels) features to the rows and columns of `axes`."""
    rows, columns = (axis.to_positions(features.device) for axis in axes)
    keys, values = F.linear(features, weights.key), F.linear(features, weights.value)
    queries = local_attention(features, keys, values, rows, columns, offset)
    return queries + F.linear(F.linear(queries, weights.expand).relu(), weights.contract)


def create_test_weights(
    dtype: torch.dtype, channels: int, heads: int, hidden: int, feed_forward: int
) -> tuple[OffsetWeights, DecoderWeights]:
    """Return random float32 weights on the CPU that `dtype` holds exactly."""
    noise = create_noise_source(dtype, seed=1)
    shapes = [
        *get_weight_shapes(channels, heads, hidden),
        *[(channels, channels)] * 2,
        (feed_forward, channels),
        (channels, feed_forward),
    ]
    weights = [noise(*shape, gain=shape[-1] ** -0.5) for shape in shapes]
    return OffsetWeights(*weights[:5]), DecoderWeights(*weights[5:])
