"""Weight tying that makes the conv backbone equivariant to rotations and flips.

Channels form groups of `poses`, one channel per group element (Cohen and Welling 2016): 4
rotations, or 8 with flips. Each training crop then updates every orientation of a filter. The
weights remain those of ordinary convolutions.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from aris_deploy.core.errors import InputError
from aris_deploy.models.backbones.conv import ConvBackbone, ResidualBlock

# Optimizer rounding makes tied weights diverge, by far less than this fraction of their norm.
MAX_RELATIVE_DRIFT = 0.01


def transform_maps(maps: Tensor, transform: int) -> Tensor:
    """Apply `transform` to the last two axes: 0..3 are rotations, and 4..7 flip first."""
    return (maps.flip(-1) if transform >= 4 else maps).rot90(transform, (-2, -1))


def get_channel_permutation(channels: int, transform: int, poses: int) -> Tensor:
    """Return, for each feature channel of a transformed image, the original channel index."""
    corners = torch.arange(4).view(2, 2)
    elements = [transform_maps(corners, element).tolist() for element in range(poses)]
    permutation = torch.tensor(
        [
            elements.index(transform_maps(torch.tensor(element), transform).tolist())
            for element in elements
        ]
    )
    return torch.arange(channels).view(-1, poses)[:, permutation.argsort()].flatten()


def _transform_hidden_weight(weight: Tensor, transform: int, order: Tensor) -> Tensor:
    return transform_maps(weight, transform)[order][:, order]


def _transform_stem_weight(weight: Tensor, transform: int, order: Tensor) -> Tensor:
    """Transform the stem, whose inputs lie between pixels and change sign when reversed.

    Only the 12 differences inside the 3x3 kernel map onto each other. Other weights become zero.
    """
    vertical, horizontal = weight.chunk(2, dim=1)
    staggered = weight.new_zeros(*vertical.shape[:2], 5, 5)
    staggered[..., 1::2, ::2], staggered[..., ::2, 1::2] = vertical[..., :2, :], horizontal[..., :2]
    staggered = transform_maps(staggered, transform)
    corners = transform_maps(torch.arange(4).view(2, 2), transform)
    result = torch.zeros_like(weight)
    vertical, horizontal = result.chunk(2, dim=1)
    vertical[..., :2, :] = staggered[..., 1::2, ::2] * (corners[1, 0] - corners[0, 0]).sign()
    horizontal[..., :2] = staggered[..., ::2, 1::2] * (corners[0, 1] - corners[0, 0]).sign()
    return result[order]


class WeightTying:
    """The orbits of a weight's elements, which must be equal up to sign."""

    def __init__(self, weight: Tensor, transform_weight: Callable[..., Tensor], poses: int) -> None:
        self.weight, self.poses = weight, poses
        labels = torch.arange(1, weight.numel() + 1).view(weight.shape)
        orders = {
            transform: get_channel_permutation(len(weight), transform, poses)
            for transform in range(poses)
        }
        orbits = torch.stack([transform_weight(labels, *pair).flatten() for pair in orders.items()])
        representatives = orbits.gather(0, orbits.abs().argmin(0, keepdim=True))[0]
        self._representatives = representatives.abs().to(weight.device)
        self._signs = representatives.sign().to(weight.device, weight.dtype)

    def project(self, values: Tensor) -> Tensor:
        sums = values.new_zeros(values.numel() + 1)
        sums.index_add_(0, self._representatives, values.flatten() * self._signs)
        means = sums.index_select(0, self._representatives) * self._signs / self.poses
        return means.view(values.shape)


def _create_tyings(module: nn.Module, poses: int) -> list[WeightTying]:
    """Return the tyings of a conv backbone or of one residual block."""
    if poses == 1:
        return []
    if not isinstance(module, ConvBackbone | ResidualBlock):
        raise InputError(f"poses={poses} requires the conv backbone, got {type(module).__name__}")
    if (features := len(next(module.parameters()))) % poses:
        raise InputError(f"poses={poses} requires features in {poses}s, got features={features}")
    if isinstance(module, ResidualBlock):
        return [
            WeightTying(weight, _transform_hidden_weight, poses) for weight in module.parameters()
        ]
    hidden = (tying for block in module.blocks for tying in _create_tyings(block, poses))
    return [WeightTying(module.stem.weight, _transform_stem_weight, poses), *hidden]


@torch.no_grad()
def tie_initial_weights(module: nn.Module, poses: int) -> None:
    """Project newly initialized weights onto the equivariant subspace, in place."""
    for tying in _create_tyings(module, poses):
        tying.weight.copy_(tying.project(tying.weight) * poses**0.5)  # preserves the variance


class EquivarianceConstraint:
    """Keeps a backbone's weights tied during training."""

    @torch.no_grad()
    def __init__(self, backbone: nn.Module, poses: int) -> None:
        self._tyings = _create_tyings(backbone, poses)
        for tying in self._tyings:
            drift = tying.weight.dist(tying.project(tying.weight))
            if drift > MAX_RELATIVE_DRIFT * tying.weight.norm():
                raise InputError(f"this model isn't tied in {poses} poses: lower `poses`")

    def tie_gradients(self) -> None:
        """Project the gradients. Adam and Muon both map tied gradients to tied updates."""
        for tying in self._tyings:
            if tying.weight.grad is not None:
                tying.weight.grad.copy_(tying.project(tying.weight.grad))
