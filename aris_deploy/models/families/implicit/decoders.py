"""The decoders. Each moves what depends on the features alone into one 3x3 convolution."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from aris_deploy.models.families.implicit.config import ImplicitConfig
from aris_deploy.models.layers import Convolution, Linear, get_affine
from aris_kernels import Operations, Positions
from aris_kernels.local_ensemble.reference import EnsembleWeights, blend_neighbors

# LTE's authors clip the cell to the smallest that it was trained on, that of x4.
LTE_MIN_CELL = 1 / 4
# A pixel's edge this close below a feature's belongs to that feature. It exceeds float32's error.
EDGE_TOLERANCE = 2.0**-11


class Decoder(nn.Module, ABC):
    has_bilinear_skip = False

    def __init__(self, config: ImplicitConfig, features: int) -> None:
        super().__init__()
        self.projection = Convolution(features, config.projected_width)

    @abstractmethod
    def forward(
        self, projected: Tensor, rows: Positions, columns: Positions, ops: Operations
    ) -> Tensor:
        """Decode the result of `projection` to (batch, rows, columns, 3) in float32."""


def _create_layers(width: int, count: int) -> nn.ModuleList:
    return nn.ModuleList(Linear(width, width, activation="relu") for _ in range(count))


class LiifDecoder(Decoder):
    """Chen et al. 2021. `projection` is the first layer's product with the unfolded features."""

    def __init__(self, config: ImplicitConfig, features: int) -> None:
        super().__init__(config, features)
        self.position = nn.Parameter(torch.zeros(4, config.width))
        self.hidden = _create_layers(config.width, config.layers - 1)
        self.output = Linear(config.width, 3)

    def forward(
        self, projected: Tensor, rows: Positions, columns: Positions, ops: Operations
    ) -> Tensor:
        hidden = tuple(map(get_affine, self.hidden))  # type: ignore[arg-type]
        weights = EnsembleWeights(self.position, hidden, get_affine(self.output))
        return ops.local_ensemble(projected, rows, columns, weights)


class LteDecoder(Decoder):
    """Lee and Jin 2022. `projection` gives the amplitudes, then the row and column frequencies."""

    has_bilinear_skip = True

    def __init__(self, config: ImplicitConfig, features: int) -> None:
        super().__init__(config, features)
        self.phase = nn.Parameter(torch.zeros(2, config.width // 2))
        self.hidden = _create_layers(config.width, config.layers)
        self.output = Linear(config.width, 3)

    def forward(
        self, projected: Tensor, rows: Positions, columns: Positions, ops: Operations
    ) -> Tensor:
        height_weight, width_weight = self.phase.float().unbind()
        phase = height_weight * (2 * rows.cell) + width_weight * (2 * columns.cell)
        phase = phase * (LTE_MIN_CELL / (torch.ones_like(phase) * rows.cell)).clamp(min=1)
        bands = len(phase)

        def predict(gathered: Tensor, row_offset: Tensor, column_offset: Tensor) -> Tensor:
            angles = gathered[..., 2 * bands : 3 * bands] * (math.pi * row_offset) + math.pi * phase
            angles += gathered[..., 3 * bands :] * (math.pi * column_offset)
            waves = [function(angles).to(gathered.dtype) for function in (torch.cos, torch.sin)]
            hidden = gathered[..., : 2 * bands] * torch.cat(waves, -1)
            del angles, waves
            for layer in self.hidden:
                hidden = layer(hidden, ops)
            return self.output(hidden, ops)

        return blend_neighbors(projected, rows, columns, predict)


class MetaSrDecoder(Decoder):
    """Hu et al. 2019. A predicted filter is linear in the hidden layer of its predictor.

    `projection` applies the filter of each hidden unit and color, and then that of the bias.
    """

    def __init__(self, config: ImplicitConfig, features: int) -> None:
        super().__init__(config, features)
        # The hidden layer's weights of the two offsets and of the cell, then its bias.
        self.position = nn.Parameter(torch.zeros(4, config.width))

    def forward(
        self, projected: Tensor, rows: Positions, columns: Positions, ops: Operations
    ) -> Tensor:
        row_weight, column_weight, cell_weight, bias = self.position.float().unbind()
        row_indices, row_offset = _locate_edges(rows, projected.shape[1])
        column_indices, column_offset = _locate_edges(columns, projected.shape[2])
        row_term = row_offset[:, None] * row_weight + (cell_weight * rows.cell + bias)
        column_term = column_offset[:, None] * column_weight
        hidden = (row_term.to(projected.dtype)[:, None] + column_term.to(projected.dtype)).relu()
        gathered = projected.index_select(2, column_indices).index_select(1, row_indices)
        responses = gathered[..., :-3].unflatten(-1, (3, -1))
        return (responses * hidden[:, :, None]).sum(-1).float() + gathered[..., -3:].float()


def _locate_edges(positions: Positions, length: int) -> tuple[Tensor, Tensor]:
    """Return the feature under each output pixel's first edge, and the edge's offset in it."""
    floor_index, edge = positions.floor_index.long(), positions.fraction + (1 - positions.cell) / 2
    indices = (floor_index + (edge + EDGE_TOLERANCE).floor().long()).clamp(0, length - 1)
    return indices, (floor_index - indices) + edge


DECODERS: dict[str, type[Decoder]] = {
    "liif": LiifDecoder,
    "lte": LteDecoder,
    "metasr": MetaSrDecoder,
}
