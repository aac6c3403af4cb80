"""Model properties used by the runtime, export and training. It imports no torch."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from aris_deploy.core.geometry import AxisGrid, Shape, get_query_range

# "reference" operations build score matrices and gather all neighbors, "fused" ones gather one
# neighbor at a time, and "kernel" ones write only their result. A "graph" is exported, and cannot
# be chunked. The last two run whole blocks, through `Backend.run_fused`.
Implementation = Literal["reference", "fused", "kernel", "graph", "fused_triton", "fused_cpu"]
FUSED_PATHS = "fused_triton", "fused_cpu"

PLANE_PIXEL_BYTES = 3 * 4  # RGB in float32


@dataclass(frozen=True)
class ExecutionMode:
    element_size: int  # bytes per activation
    implementation: Implementation
    plane_count: int  # RGB planes per image: 2 with alpha
    strip_count: int = 1  # of an exported graph, which decodes one strip of rows at a time

    def get_chunk_shape(self, output: Shape, chunk: int, tail_scale: int = 1) -> Shape:
        """Return the output pixels that are decoded at once, for `chunk` queries."""
        size = tail_scale * math.isqrt(chunk)
        return min(-(-output[0] // self.strip_count), size), min(output[1], size)

    def get_plane_bytes(self, shape: Shape) -> int:
        return self.plane_count * PLANE_PIXEL_BYTES * math.prod(shape)


class MemoryModel(ABC):
    """Upper bounds on a network's memory. The tests compare them with recorded allocations."""

    @abstractmethod
    def estimate_pass(
        self,
        mode: ExecutionMode,
        source: Shape,
        output: Shape,
        scales: tuple[Fraction, Fraction],
        chunk: int,
    ) -> int:
        """Return the peak bytes of a pass from `source` to `output`, in `chunk`-query chunks."""

    def estimate_constants(self, mode: ExecutionMode, scale: Fraction) -> int:
        """Return the bytes of `Network.compute_constants`, which stay cached between passes."""
        return 0

    @abstractmethod
    def count_max_elements(self, input_shape: Shape, output_shape: Shape) -> int:
        """Return the size of an exported graph's largest tensor, for one image."""


@dataclass(frozen=True)
class FixedScale:
    """The properties of a network that takes any input size, and has one integer scale."""

    scale: int
    min_size: int = 1
    is_square: bool = False  # whether the input must be square
    tile_size: int | None = None  # the default without a halo. None: the whole image
    allows_tiling: bool = True
    has_dynamic_export: bool = False  # whether one traced graph is correct at every size


@dataclass(frozen=True)
class ModelSpec:
    scales: tuple[float, ...]  # the trained scales
    # Whether it decodes any grid in the range of `scales`, each axis on its own. Otherwise it
    # decodes at `scales` alone: square tiles of `fixed_input_size`, or any size if `fixed` is set.
    is_continuous: bool
    input_step: int  # input sizes are multiples of this
    fixed_input_size: int | None
    output_step: int  # output sizes are multiples of this
    tail_scale: int  # output pixels per decoded feature, along an axis
    tail_halo: int  # the decoded features to each side that an output pixel depends on
    halo: int | None  # the encoder's receptive radius; None if it sees its whole input
    fits_fp16: bool
    has_residual_stream: bool  # whose sums need float32 where there is no bf16
    has_external_layers: bool  # which may synchronize, or leave parameters unused
    predicts_residual: bool  # so half precision never rounds the image's own values
    has_fusable_blocks: bool  # for `aris_kernels.with_block_kernels`
    has_fused_path: bool  # whether models of its kind have the `Network.create_fused_*` methods
    fusion_obstacle: str | None  # why this model's sizes are unsupported by that path
    memory: MemoryModel
    fixed: FixedScale | None = None
    unsupported_precisions: tuple[str, ...] = ()
    fits_bf16: bool = True  # whether `auto` may select bf16
    cpu_chunk: int | None = None  # replaces the backend's preferred chunk, for a wider decoder

    @property
    def is_fusable(self) -> bool:
        return self.has_fused_path and not self.fusion_obstacle

    @property
    def has_square_grids(self) -> bool:
        """Whether it decodes square tiles to square grids, as the global plugin does."""
        return not (self.is_continuous or self.fixed)

    @property
    def tile_size(self) -> int:
        """`fixed_input_size`, for a model that has one."""
        assert self.fixed_input_size is not None
        return self.fixed_input_size

    def count_queries(self, pixel_count: int) -> int:
        """Return a bound on the decoded features needed for `pixel_count` consecutive pixels."""
        return pixel_count // self.tail_scale + 1 + 2 * self.tail_halo

    def get_query_range(self, grid: AxisGrid, pixels: range) -> tuple[AxisGrid, range]:
        return get_query_range(grid, pixels, self.tail_scale, self.tail_halo)
