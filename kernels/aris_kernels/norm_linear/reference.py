"""The normalized projection as a composition of the smaller operations."""

from torch import Tensor

from aris_kernels.affine import Affine
from aris_kernels.linear.reference import linear
from aris_kernels.norm.reference import norm


def norm_linear(hidden_states: Tensor, layer_norm: Affine, layer: Affine) -> tuple[Tensor, Tensor]:
    """Return the norm of (..., width) `hidden_states`, and `layer` of that norm."""
    normalized = norm(hidden_states, *layer_norm)
    return normalized, linear(normalized, *layer, "none", None)
