"""The PyTorch reference for layer normalization."""

import torch
import torch.nn.functional as F
from torch import Tensor

EPSILON = 1e-5


def norm(hidden_states: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Normalize the last dimension of `hidden_states`.

    Args:
        hidden_states: (..., padded width). Channels from `len(weight)` on are padding.
        weight: (width,).
        bias: (width,).

    Returns:
        A tensor shaped like `hidden_states`. Padding is excluded from the statistics, and is zero.
    """
    width = weight.shape[0]
    if padding := hidden_states.shape[-1] - width:
        return F.pad(norm(hidden_states[..., :width], weight, bias), (0, padding))
    return F.layer_norm(hidden_states, (width,), weight, bias, EPSILON)


def add_norm(
    hidden_states: Tensor, branch: Tensor, gate: Tensor | None, weight: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    """Return `hidden_states + branch * gate`, and the `norm` of that sum.

    `branch` is shaped like `hidden_states`. `gate` is (batch, 1, ..., 1, padded width), or None.
    """
    total = hidden_states + branch if gate is None else torch.addcmul(hidden_states, branch, gate)
    return total, norm(total, weight, bias)
