"""ArbSR's layers. Each blends its experts' outputs, which equals blending their filters."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aris_deploy.models.families.arbsr.config import ArbSrConfig
from aris_deploy.models.layers import Convolution, Linear, to_channels_first, to_channels_last
from aris_kernels import Operations, Positions

BOTTLENECK_RATIO = 8
# The authors' tolerance, in pixels, when they take the floor of a position.
FLOOR_TOLERANCE = 1e-3


class Adapter(nn.Module):
    """Adds a scale-dependent convolution where a predicted mask selects it."""

    def __init__(self, config: ArbSrConfig, features: int) -> None:
        super().__init__()
        width = config.mask_width
        self.mask = nn.ModuleList(
            Convolution(inputs, width, activation="relu") for inputs in (features, width, width)
        )
        self.to_mask = Convolution(width, 1)
        self.embedding = Linear(2, config.width, activation="relu")
        self.routing = Linear(config.width, config.experts)
        self.experts = Convolution(features, config.experts * features, bias=False)

    def forward(self, features: Tensor, cells: Tensor, ops: Operations) -> Tensor:
        """`cells` is (1, 2): the input pixels per output pixel, along the rows and the columns."""
        first, *others = self.mask
        hidden = to_channels_last(F.avg_pool2d(to_channels_first(first(features, ops)), 2))
        for layer in others:
            hidden = layer(hidden, ops)
        upsampled = F.interpolate(to_channels_first(hidden), scale_factor=2, mode="bilinear")
        mask = self.to_mask(to_channels_last(upsampled), ops).sigmoid()
        routing = self.routing(self.embedding(cells.to(features.dtype), ops), ops).softmax(-1)
        outputs = self.experts(features, ops).unflatten(-1, (routing.shape[1], -1))
        return features.addcmul((outputs * routing.T).sum(-2), mask)


class Upsampler(nn.Module):
    """Samples the features at predicted offsets, and filters them by position and scale."""

    def __init__(self, config: ArbSrConfig, features: int) -> None:
        super().__init__()
        bottleneck = config.experts * (features // BOTTLENECK_RATIO)
        # The first layer's weights of the cell's width and height, and the row and column phases.
        self.position = nn.Parameter(torch.zeros(4, config.width))
        self.position_bias = nn.Parameter(torch.zeros(config.width))
        self.embedding = Linear(config.width, config.width, activation="relu")
        self.routing, self.offset = Linear(config.width, config.experts), Linear(config.width, 2)
        self.compress = Linear(features, bottleneck, bias=False)
        self.expand = Linear(bottleneck, features, bias=False)
        self.to_pixels = Convolution(features, 3)

    def forward(
        self, features: Tensor, rows: Positions, columns: Positions, ops: Operations
    ) -> Tensor:
        """Return (batch, rows, columns, 3)."""
        embedding = self._embed(rows, columns, ops)
        samples = _sample(features, rows, columns, self.offset(embedding, ops).float())
        routing = self.routing(embedding, ops).sigmoid()[..., None]
        compressed = self.compress(samples, ops).unflatten(-1, (routing.shape[-2], -1))
        routed = (compressed * routing).sum(-2, keepdim=True) * routing
        return self.to_pixels(self.expand(routed.flatten(-2), ops, residual=samples), ops)

    def _embed(self, rows: Positions, columns: Positions, ops: Operations) -> Tensor:
        width_weight, height_weight, row_weight, column_weight = self.position.float().unbind()
        row_phase, column_phase = (
            (axis.fraction - (axis.fraction + (0.5 + FLOOR_TOLERANCE)).floor())[:, None]
            for axis in (rows, columns)
        )
        cell_term = width_weight * columns.cell + height_weight * rows.cell + self.position_bias
        hidden = (row_phase * row_weight + cell_term)[:, None] + column_phase * column_weight
        return self.embedding(hidden.relu().to(self.position.dtype), ops)


def _sample(features: Tensor, rows: Positions, columns: Positions, offsets: Tensor) -> Tensor:
    """Interpolate in float32, with zeros outside. `offsets` is (rows, columns, 2), x first."""
    height, width = (torch.scalar_tensor(size, dtype=torch.int64) for size in features.shape[1:3])
    x = (columns.floor_index + columns.fraction + offsets[..., 0]) / (width - 1)
    y = ((rows.floor_index + rows.fraction)[:, None] + offsets[..., 1]) / (height - 1)
    grid = (2 * torch.stack([x, y], -1) - 1).expand(features.shape[0], -1, -1, -1)
    # The model was trained with PyTorch 1.1, whose `grid_sample` aligned the corners.
    samples = F.grid_sample(to_channels_first(features).float(), grid, align_corners=True)
    return to_channels_last(samples).to(features.dtype).contiguous()
