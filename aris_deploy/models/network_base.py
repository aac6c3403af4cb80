"""The interface of every model family's network."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from aris_deploy.core.geometry import Region, SamplingGrid
from aris_deploy.models.backbones.base import Backbone
from aris_deploy.models.config import ModelConfig
from aris_deploy.models.spec import Implementation
from aris_kernels import REFERENCE_OPS, Autotuner, Operations, Positions

# Maps a cell size, in output pixels, to the cells' row and column positions on the input.
Locate = Callable[[int], tuple[Positions, Positions]]


class FusedNetwork(Protocol):
    @property
    def implementation(self) -> Implementation: ...

    @property
    def float_image_dtype(self) -> torch.dtype | None:
        """The only float type that its kernels read and write, or None if they take all."""

    @property
    def network(self) -> "Network":
        """The layers, whose weights only the fused kernels can read."""

    def render(
        self,
        images: Tensor,
        output: Tensor,
        grids: SamplingGrid,
        region: Region,
        chunk: int,
        clamp: bool,
    ) -> Tensor: ...

    def pop_non_finite(self) -> bool: ...


class Network(nn.Module, ABC):
    def __init__(self, config: ModelConfig, backbone: Backbone) -> None:
        super().__init__()
        self.config, self.backbone = config, backbone

    @abstractmethod
    def forward(
        self,
        images: Tensor,
        grids: SamplingGrid,
        region: Region | None = None,
        *,
        ops: Operations = REFERENCE_OPS,
        chunk: int | None = None,
        constants: Any = None,
    ) -> Tensor:
        """Upscale images.

        Args:
            images: (batch, 3, height, width) in float32 and 0..1.
            grids: Where the output's rows and columns lie on the images. `config.spec` says which
                grids the network takes.
            region: The rows and columns to render. Default: all.
            ops: The implementation of each operation.
            chunk: The maximum number of queries to decode at once, per image. Default: all.
            constants: The result of `compute_constants` for these grids, if the caller has it.

        Returns:
            (batch, 3, rows, columns) in float32, not clamped.
        """

    def compute_constants(
        self, grids: SamplingGrid, ops: Operations, chunk: int | None = None
    ) -> Any:
        """Return what `forward` computes from the grids alone, or None."""
        return None

    @abstractmethod
    def render_symbolic(
        self, images: Tensor, size: tuple[int, int], locate: Locate, ops: Operations
    ) -> Tensor:
        """`forward` for export, where the output's (height, width) is symbolic."""

    def prepare_export(self, ops: Operations, max_output_size: int) -> Operations:
        """Register the buffers that export needs, and return the operations that read them."""
        return ops

    def create_fused_triton(
        self, device: torch.device, dtype: torch.dtype, autotuner: Autotuner | None
    ) -> FusedNetwork:
        """Import Triton, and return the fused path of a model whose spec has one."""
        raise NotImplementedError

    def create_fused_cpu(self) -> FusedNetwork:
        """Return the same path for x86, in float32."""
        raise NotImplementedError
