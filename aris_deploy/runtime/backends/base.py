"""The interface that the planner and the stages require of a backend."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from fractions import Fraction

from aris_deploy.core.errors import ArisError, NonFiniteError
from aris_deploy.core.geometry import Region, SamplingGrid
from aris_deploy.core.resampling import Array, Namespace
from aris_deploy.models.config import ModelConfig
from aris_deploy.models.manifest import NO_LIMITS, Limits
from aris_deploy.models.spec import FUSED_PATHS, Implementation

TORCH_BACKENDS = ("reference", "torch", "triton")
BACKENDS = ("auto", *TORCH_BACKENDS, "onnx", "tensorrt")
PRECISIONS = ("auto", "fp32", "bf16", "fp16")


@dataclass(frozen=True)
class BackendCapabilities:
    """The backend properties that a plan depends on."""

    element_size: int  # bytes per activation
    implementation: Implementation
    # The preferred sizes, above which throughput stops improving.
    tile: int  # the block size, in pixels of the last pass's source
    batch: int  # fixed-size tiles per network call
    chunk: int  # queries decoded at once, per image or tile
    limits: Limits = NO_LIMITS

    @property
    def has_fused_path(self) -> bool:
        return self.implementation in FUSED_PATHS


class Backend(ABC):
    """Planes are float32 arrays of `xp`, shaped (count, 3, height, width), in 0..1."""

    xp: Namespace
    config: ModelConfig
    capabilities: BackendCapabilities
    name: str
    device: object
    precision: str

    def __str__(self) -> str:
        return f"{self.name} on {self.device} in {self.precision}"

    @abstractmethod
    def get_free_memory(self) -> int:
        """Return the bytes available for allocation on the device."""

    @abstractmethod
    def execution_context(self, stream: int | None = None) -> AbstractContextManager[None]:
        """Return the context for the methods below, on the CUDA `stream` handle if not None.

        It translates the library's allocation and kernel errors to `ArisError` subclasses.
        """

    @abstractmethod
    def upload(self, pixels: Array) -> Array:
        """Convert a NumPy, CuPy or torch array to a float32 array on the device."""

    @abstractmethod
    def store(self, block: Array, destination: Array) -> None:
        """Copy `block` to `destination`, converting the dtype. It may be pending until `finish`."""

    @abstractmethod
    def run_local(self, planes: Array, grids: SamplingGrid, region: Region, chunk: int) -> Array:
        """Upscale `planes` to `grids`, `chunk` queries at a time, and return `region`."""

    @abstractmethod
    def run_tiles(self, tiles: Array, scale: Fraction, region: Region, chunk: int) -> Array:
        """Upscale each of `tiles` by `scale`, `chunk` queries at a time, and return `region`."""

    def run_fused(
        self, pixels: Array, destination: Array, grids: SamplingGrid, region: Region, chunk: int
    ) -> None:
        """Combine `run_local` and `store`, without float planes.

        `pixels` and `destination` are (count, height, width, 1 or 3) in the caller's library.
        """
        raise NotImplementedError

    def check_finite(self, planes: Array) -> Array:
        """Return `planes`, or raise `NonFiniteError`. Call it before clamping hides infinities."""
        self._require_finite(self.xp.isfinite(planes.sum()))
        return planes

    def check_results(self, stream: int | None) -> None:  # noqa: B027
        """Raise `NonFiniteError` for results whose check `check_finite` deferred."""

    def _require_finite(self, is_finite: bool) -> None:
        if not is_finite:
            raise NonFiniteError(f"the model's result is not finite in {self.precision}")

    def limit_memory(self, budget: int | None) -> AbstractContextManager[None]:
        """Return a context that keeps the allocator's unused memory from exceeding `budget`."""
        return nullcontext()

    def finish(self) -> None:  # noqa: B027
        """Wait for every pending `store`."""

    def tune(self) -> None:  # noqa: B027
        """Enable autotuning and graph capture for subsequent calls."""

    def get_fallback(self, error: ArisError) -> "Backend | None":
        """Return a backend that avoids `error`, or None if the options allow none."""
        return None

    def get_high_precision_backend(self) -> "Backend":
        """Return the backend for images of more than 8 bits per channel."""
        return self
