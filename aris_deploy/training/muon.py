"""Muon (Jordan et al. 2024): momentum SGD with approximately orthogonalized updates.

`torch.optim.Muon` rejects convolution weights, and computes in bf16, which many CPUs emulate.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Move the singular values of (count, rows, columns) toward 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrices @ matrices.mT
        polynomial = gram.baddbmm(gram, gram, beta=cubic, alpha=quintic)
        matrices = matrices.baddbmm(polynomial, matrices, beta=linear)
    return matrices


class Muon(torch.optim.Optimizer):
    """Updates all weights of one shape together, and never synchronizes."""

    # GradScaler then sets `grad_scale` and `found_inf` for `step`, instead of reading them itself.
    _step_supports_amp_scaling = True

    def __init__(
        self, weights: Iterable[Tensor], lr: Tensor, weight_decay: float, momentum: float = 0.9
    ) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            weights_by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    weights_by_shape[weight.shape].append(weight)
            for weights in weights_by_shape.values():
                self._update_weights(weights, group)

    def _update_weights(self, weights: list[Any], group: dict[str, Any]) -> None:
        for weight in weights:
            if "average" not in self.state[weight]:
                self.state[weight]["average"] = torch.zeros_like(weight)
        buffers = [self.state[weight]["average"] for weight in weights]
        gradients, previous = (
            _stack_matrices([weight.grad for weight in weights]),
            _stack_matrices(buffers),
        )
        learning_rate = group["lr"]
        if (found_inf := getattr(self, "found_inf", None)) is not None:
            # An overflowed step changes neither the momentum nor the weights.
            gradients = torch.where(found_inf > 0, previous, gradients / self.grad_scale)  # type: ignore[attr-defined]
            learning_rate = learning_rate * (found_inf == 0)
        averages = previous.lerp(gradients, 1 - group["momentum"])
        gain = max(1, gradients.shape[1] / gradients.shape[2]) ** 0.5
        updates = orthogonalize(gradients.lerp(averages, group["momentum"])) * gain
        values = _stack_matrices(weights)
        values -= learning_rate * updates.add(values, alpha=group["weight_decay"])
        torch._foreach_copy_(buffers, _unstack_matrices(averages, weights[0].shape))
        torch._foreach_copy_(weights, _unstack_matrices(values, weights[0].shape))


def _stack_matrices(tensors: list[Tensor]) -> Tensor:
    """Return (count, outputs, the rest). Channels-last weights are read in memory order."""
    return torch.stack([tensor.movedim(1, -1) for tensor in tensors]).flatten(2)


def _unstack_matrices(matrices: Tensor, shape: torch.Size) -> list[Tensor]:
    return list(matrices.unflatten(2, (*shape[2:], shape[1])).movedim(-1, 2))
