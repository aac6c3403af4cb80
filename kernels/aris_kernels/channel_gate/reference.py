"""The channel gate as a composition of the smaller operations."""

from typing import NamedTuple

from torch import Tensor

from aris_kernels.affine import Affine
from aris_kernels.linear.reference import convolve, linear


class GateWeights(NamedTuple):
    convolution: Affine
    expand: Affine
    contract: Affine


def compute_channel_gate(features: Tensor, weights: GateWeights, gain: float) -> Tensor:
    """Return `gain` times the sigmoid of an MLP of the convolution's mean over each image.

    Args:
        features: (batch, height, width, inputs), the convolution's input.
        weights: The layers. The MLP's activation is ReLU.
        gain: Multiplies the gate.

    Returns:
        (batch, 1, 1, the convolution's outputs).
    """
    mean = convolve(features, *weights.convolution, "none", None).mean(dim=(1, 2), keepdim=True)
    hidden = linear(mean, *weights.expand, "relu", None)
    return linear(hidden, *weights.contract, "none", None).sigmoid() * gain
