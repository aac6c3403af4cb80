"""The paper's three losses."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aris_deploy.core.geometry import Shape, create_grids
from aris_deploy.evaluation.metrics import LUMA_WEIGHTS
from aris_deploy.models.network import uses_compute_dtype
from aris_deploy.models.network_base import Network
from aris_deploy.training.data import Batch
from aris_deploy.training.scale_sampling import ScaleSample
from aris_kernels import Operations
from aris_kernels.per_sample import with_per_sample_positions

LOSS_NAMES = "pair", "down", "up"
COLOR_WEIGHTS = (LUMA_WEIGHTS / LUMA_WEIGHTS.sum()).tolist()
LUMA_ERROR_WEIGHT = 0.8
# Keeps the gradient of the square root finite at zero error.
SQUARED_ERROR_EPSILON = 1e-6


def _compute_sample_means(values: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return values.mean((1, 2, 3))
    return (values.mean(1, keepdim=True) * mask).sum((1, 2, 3)) / mask.sum((1, 2, 3)).clamp(min=1)


def compute_l1_loss(result: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return the mean absolute error of (N, 3, H, W) batches, where `mask` (N, 1, H, W) is 1."""
    return _compute_sample_means((result - target).abs(), mask).mean()


def compute_rms_loss(result: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return the mean per-sample RMS error, weighted toward luma, which tracks PSNR."""
    errors = result - target
    red, green, blue = map(torch.mul, errors.split(1, 1), COLOR_WEIGHTS)
    squared = errors.square().mean(1, True).lerp((red + green + blue).square(), LUMA_ERROR_WEIGHT)
    return (_compute_sample_means(squared, mask) + SQUARED_ERROR_EPSILON).sqrt().mean()


LOSS_FUNCTIONS: dict[str, Callable[..., Tensor]] = {"l1": compute_l1_loss, "rms": compute_rms_loss}


class _NetworkCall(nn.Module):
    """Lets `functional_call`, which only calls `forward`, run any method of `network`."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, method: Callable[[], Tensor]) -> Tensor:
        return method()


class LossModule:
    """Computes the losses with the weights cast to `dtype`, as they are for inference."""

    def __init__(
        self,
        network: Network,
        ops: Operations,
        dtype: torch.dtype,
        loss_name: str = "l1",
        compiled: bool = False,
    ) -> None:
        self.network, self.ops, self.dtype = network, ops, dtype
        self.loss_function = LOSS_FUNCTIONS[loss_name]
        self._per_sample_ops = with_per_sample_positions(ops, compiled)
        self._network_call = _NetworkCall(network)

    def compute_window_loss(self, batch: Batch) -> Tensor:
        """Return the pair loss of a batch in which each crop has its own scale."""
        inputs, targets, window, mask = batch
        result = self._call_with_cast_weights(
            self.network.render_symbolic, inputs, window.shape, window.locate, self._per_sample_ops
        )
        return self.loss_function(result, targets, mask)

    def __call__(
        self, inputs: Tensor, target: Tensor, scale_sample: ScaleSample
    ) -> dict[str, Tensor]:
        """Return the scalar losses that `scale_sample` enables, by their `LOSS_NAMES`.

        Args:
            inputs: (N, 3, side, side).
            target: (N, 3, *scale_sample.target).
            scale_sample: The output shape and the consistency losses to apply.
        """
        result, losses = self._run_network(inputs, scale_sample.output), {}
        if scale_sample.output == scale_sample.target:
            losses["pair"] = self.loss_function(result, target)
        if scale_sample.down:  # equation 4
            downsampled = F.interpolate(result, scale_sample.target, mode="bicubic", antialias=True)
            losses["down"] = self.loss_function(downsampled, target)
        if scale_sample.up:  # equation 5
            upsampled_target = self._upsample_target(target, inputs.shape[-1], scale_sample.output)
            losses["up"] = self.loss_function(result, upsampled_target)
        return losses

    def _call_with_cast_weights(
        self, method: Callable[..., Tensor], *arguments: Any, **keywords: Any
    ) -> Tensor:
        weights = {
            f"network.{name}": weight.to(self.dtype)
            for name, weight in self.network.named_parameters()
            if uses_compute_dtype(name)
        }
        return torch.func.functional_call(
            self._network_call, weights, (partial(method, *arguments, **keywords),)
        )

    def _run_network(self, images: Tensor, shape: Shape) -> Tensor:
        grids = create_grids(images.shape[2:], shape)
        return self._call_with_cast_weights(self.network, images, grids, ops=self.ops)

    @torch.no_grad()
    def _upsample_target(self, target: Tensor, tile_size: int, shape: Shape) -> Tensor:
        """Upscale `target` to `shape`, tile by tile, at one of the pair scales.

        The gradient is stopped, or both outputs could minimize the loss by becoming blurry.
        """
        tile_count = target.shape[-1] // tile_size
        tile_shape = shape[0] // tile_count, shape[1] // tile_count
        rows = (
            torch.cat(
                [self._run_network(tile, tile_shape) for tile in row.split(tile_size, dim=3)], dim=3
            )
            for row in target.split(tile_size, dim=2)
        )
        return torch.cat(list(rows), dim=2)
