"""Random numbers for a process's share of a batch."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class BatchRandom:
    """Draws for the whole batch and keeps this rank's rows, so no crop depends on `world_size`.

    It uses torch's default generator, which a CUDA graph reads at each replay.
    """

    batch_size: int
    device: torch.device
    rank: int = 0
    world_size: int = 1

    def draw_uniform(self, *shape: int) -> Tensor:
        """Return (crops, *shape) in [0, 1)."""
        return torch.rand(self.batch_size, *shape, device=self.device)[self.rank :: self.world_size]

    def draw_normal(self, *shape: int) -> Tensor:
        values = torch.randn(self.batch_size, *shape, device=self.device)
        return values[self.rank :: self.world_size]

    def choose(self, fraction: float, chosen: Tensor, others: Tensor) -> Tensor:
        """Return `chosen` for a random `fraction` of the crops, and `others` for the rest."""
        shape = (1,) * (max(chosen.ndim, others.ndim) - 1)
        return torch.where(self.draw_uniform(*shape) < fraction, chosen, others)
