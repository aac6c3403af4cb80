"""The parameters of a layer, as the fused operations take them."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Affine(NamedTuple):
    weight: Tensor
    bias: Tensor

    @classmethod
    def create_random(cls, noise: Callable[..., Tensor], *shape: int) -> "Affine":
        """Return a layer whose weight has `shape`, and whose outputs have a variance near 1."""
        weight = noise(*shape)
        gain = 2.0 ** -(weight[0].numel().bit_length() // 2)  # a power of two rounds nothing
        return cls(weight * gain, noise(shape[0]))
