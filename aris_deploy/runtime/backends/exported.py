"""The base class of the backends that run exported graphs. It imports no torch."""

import re
import sys
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
from numpy.typing import NDArray

from aris_deploy.core.errors import BackendError, InputError, OutOfMemoryError
from aris_deploy.core.geometry import (
    AxisGrid,
    Region,
    SamplingGrid,
    Shape,
    reflect_indices,
    split_range,
    to_slice,
)
from aris_deploy.core.resampling import Array
from aris_deploy.images.arrays import get_array_library
from aris_deploy.models.manifest import UNLIMITED, Manifest
from aris_deploy.runtime.backends.base import Backend, BackendCapabilities
from aris_deploy.system.imports import import_optional
from aris_deploy.system.memory import get_free_host_memory

# (tile, batch), keyed by whether the device is a GPU.
PREFERRED_SIZES = {False: (192, 1), True: (512, 16)}


def parse_gpu_index(device: str) -> int | None:
    if not (match := re.fullmatch(r"cpu|cuda(?::(\d+))?", device)):
        raise BackendError(f"device must be cpu, cuda or cuda:N, got {device!r}")
    return None if device == "cpu" else int(match[1] or 0)


def import_cupy(index: int) -> Array:
    cupy = import_optional("cupy", "cupy", "running an exported model on a GPU")
    count = cupy.cuda.runtime.getDeviceCount() if cupy.cuda.is_available() else 0
    if index >= count:
        raise BackendError(f"device cuda:{index} is not available: CuPy finds {count} CUDA devices")
    return cupy


class ExportedBackend(Backend):
    def __init__(self, manifest: Manifest, gpu: int | None) -> None:
        self.manifest, self.config, self.precision = manifest, manifest.config, manifest.precision
        self.gpu, self.device = gpu, "cpu" if gpu is None else f"cuda:{gpu}"
        self.xp = np if gpu is None else import_cupy(gpu)
        tile, batch = PREFERRED_SIZES[gpu is not None]
        # ONNX Runtime computes fp16 graphs in float32 on a CPU.
        element_size = 4 if gpu is None or self.precision == "fp32" else 2
        limits = manifest.limits
        # A block fills a static shape, and on a GPU an engine's whole profile.
        is_bounded = gpu is not None and max(limits.max_shape) < UNLIMITED
        tile = max(tile, *(limits.max_shape if is_bounded else limits.min_shape))
        batch = min(batch, manifest.limits.largest_batch)
        self.capabilities = BackendCapabilities(
            element_size, "graph", tile, batch, UNLIMITED, manifest.limits
        )

    @abstractmethod
    def execute(self, inputs: dict[str, Array], output: Array) -> None:
        """Run the graph into `output`. The `size` input is on the host, all else on the device."""

    def get_free_memory(self) -> int:
        if self.gpu is None:
            return get_free_host_memory()
        with self.xp.cuda.Device(self.gpu) as device:
            return device.mem_info[0] + self.xp.get_default_memory_pool().free_bytes()

    @contextmanager
    def execution_context(self, stream: int | None = None) -> Iterator[None]:
        with ExitStack() as stack:
            # `check_finite` reports non-finite values.
            stack.enter_context(np.errstate(invalid="ignore", over="ignore"))
            if self.gpu is not None:
                stack.enter_context(self.xp.cuda.Device(self.gpu))
                if stream is not None:
                    handle = SimpleNamespace(__cuda_stream__=lambda: (0, stream))
                    stack.enter_context(self.xp.cuda.Stream.from_external(handle))
            try:
                yield
            except MemoryError as error:
                raise OutOfMemoryError(f"{self.device} ran out of memory") from error

    def upload(self, pixels: Array) -> Array:
        if get_array_library(pixels) == "torch":
            pixels = pixels.float()  # NumPy has no bf16
            on_gpu = pixels.is_cuda and self.gpu is not None
            pixels = self.xp.from_dlpack(pixels) if on_gpu else pixels.cpu().numpy()
        elif self.gpu is None:
            pixels = _to_host(pixels)
        return self.xp.asarray(pixels).astype(np.float32)

    def store(self, block: Array, destination: Array) -> None:
        if get_array_library(destination) == "torch":
            destination.copy_(sys.modules["torch"].from_dlpack(block))
        elif isinstance(destination, np.ndarray):
            destination[...] = _to_host(block.astype(destination.dtype))
        else:
            destination[...] = sys.modules["cupy"].asarray(block)

    def get_high_precision_backend(self) -> Backend:
        if self.manifest.uint8:
            raise InputError("this model takes 8-bit images only: export it without --uint8")
        return self

    def run_local(self, planes: Array, grids: SamplingGrid, region: Region, chunk: int) -> Array:
        if self.manifest.limits.whole_image:
            pixels = self.run_graph(planes, (grids[0].length, grids[1].length))
            return pixels[..., to_slice(region[0]), to_slice(region[1])]
        starts, ends, size, output_slices = [], [], [], []
        for axis, grid, pixels in zip((2, 3), grids, region, strict=True):
            planes, grid = self._pad_to_min_size(planes, axis, grid, pixels)
            queries, span = self.config.spec.get_query_range(grid, pixels)
            starts.append(float(queries.origin + span.start * queries.step))
            ends.append(float(queries.origin + span.stop * queries.step))
            size.append(len(span) * self.config.spec.tail_scale)
            output_slices.append(to_slice(pixels, span.start * self.config.spec.tail_scale))
        box = np.array([*reversed(starts), *reversed(ends)], np.float32)
        return self.run_graph(planes, (size[0], size[1]), box)[
            ..., output_slices[0], output_slices[1]
        ]

    def run_tiles(self, tiles: Array, scale: Fraction, region: Region, chunk: int) -> Array:
        size = int(tiles.shape[2] * scale), int(tiles.shape[3] * scale)
        return self.run_graph(tiles, size)[..., to_slice(region[0]), to_slice(region[1])]

    def run_graph(
        self, planes: Array, size: Shape, box: NDArray[np.float32] | None = None
    ) -> Array:
        """Run the graph, in batches within its limit.

        Args:
            planes: (count, 3, height, width) in float32 and 0..1, on the device.
            size: The output's (height, width).
            box: (left, top, right, bottom) in input pixels, for graphs that take it.

        Returns:
            (count, 3, *size) in float32.
        """
        xp, uint8 = self.xp, self.manifest.uint8
        if uint8:
            planes = xp.rint(xp.clip(xp.moveaxis(planes, 1, -1), 0, 1) * 255).astype(np.uint8)
        result = xp.empty((len(planes), *((*size, 3) if uint8 else (3, *size))), planes.dtype)
        inputs = {"size": np.array(size, np.int64), "box": None if box is None else xp.asarray(box)}
        for batch in map(
            to_slice, split_range(range(len(planes)), self.manifest.limits.largest_batch)
        ):
            inputs["image"] = xp.ascontiguousarray(planes[batch])
            self.execute({name: inputs[name] for name in self.manifest.inputs}, result[batch])
        return xp.moveaxis(result, -1, 1) / np.float32(255) if uint8 else result

    def _pad_to_min_size(
        self, planes: Array, axis: int, grid: AxisGrid, pixels: range
    ) -> tuple[Array, AxisGrid]:
        """Pad by reflection at the end farther from `pixels`, where it affects them least."""
        length = planes.shape[axis]
        if (padding := self.manifest.limits.min_shape[axis - 2] - length) <= 0:
            return planes, grid
        before, after = (
            grid.get_center(pixels.start),
            length - 1 - grid.get_center(pixels.stop - 1),
        )
        first = -padding if before > after else 0
        indices = reflect_indices(np.arange(first, first + length + padding), length)
        return planes.take(self.xp.asarray(indices), axis), grid.crop_source(first)


def _to_host(array: Array) -> Array:
    return array if isinstance(array, np.ndarray) else array.get()
