"""A block's output as a composition of the smaller operations."""

from typing import NamedTuple

from torch import Tensor

from aris_kernels.affine import Affine
from aris_kernels.linear.reference import linear
from aris_kernels.norm.reference import norm


class BlockWeights(NamedTuple):
    projection: Affine
    norm: Affine
    expand: Affine
    contract: Affine


def compute_block_output(
    hidden_states: Tensor,
    attended: Tensor,
    branch: Tensor | None,
    gate: Tensor | None,
    weights: BlockWeights,
) -> Tensor:
    """Add the attention's projection and the gated branch, then the MLP of that sum's norm.

    Args:
        hidden_states: (batch, height, width, channels).
        attended: (batch, height, width, attention channels).
        branch: Shaped like `hidden_states`, or None.
        gate: (batch, 1, 1, channels), where there is a branch.
        weights: The layers. The MLP's activation is GELU.
    """
    total = linear(attended, *weights.projection, "none", hidden_states)
    if branch is not None and gate is not None:
        total = total + branch * gate
    hidden = linear(norm(total, *weights.norm), *weights.expand, "gelu", None)
    return linear(hidden, *weights.contract, "none", total)
