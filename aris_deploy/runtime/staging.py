"""Moving whole frames between pinned host memory and a GPU, on streams other than the compute's.

Each method waits for its own copy, so a session overlaps them by calling them from three threads.
The buffers come from the array library's memory pools, which reuse them.
"""

import sys
import threading
import weakref
from abc import ABC, abstractmethod
from importlib import import_module
from typing import Any

import numpy as np

from aris_deploy.core.resampling import Array
from aris_deploy.images.arrays import view_as_numpy
from aris_deploy.runtime.backends.base import Backend

# Pinned memory cannot be swapped out, so a caller that retains more results gets pageable ones.
MAX_PINNED_RESULTS = 8


class Staging(ABC):
    """`template` is one of the caller's host arrays, whose library and dtype are used."""

    def __init__(self) -> None:
        self._pinned_results = threading.Semaphore(MAX_PINNED_RESULTS)

    def allocate_input(self, shape: tuple[int, ...], template: Array) -> Array:
        return _to_library(self._allocate_pinned(shape, _get_dtype(template)), template)

    def download(self, pixels: Array, template: Array) -> Array:
        shape, dtype = tuple(pixels.shape), _get_dtype(template)
        if self._pinned_results.acquire(blocking=False):
            result = self._allocate_pinned(shape, dtype)
            weakref.finalize(result, self._pinned_results.release)
        else:
            result = np.empty(shape, dtype)
        self._copy_to_host(pixels, result)
        return _to_library(result, template)

    @abstractmethod
    def upload(self, pixels: Array) -> Array:
        """Return a copy of contiguous host `pixels` on the device."""

    @abstractmethod
    def allocate_result(self, shape: tuple[int, ...], source: Array) -> Array:
        """Return a contiguous device array with the dtype of the uploaded `source`."""

    @abstractmethod
    def wait_for_compute(self) -> None:
        """Wait for this thread's current stream."""

    @abstractmethod
    def _allocate_pinned(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        """Return a NumPy array that is the base of all its views."""

    @abstractmethod
    def _copy_to_host(self, pixels: Array, destination: Array) -> None: ...


class TorchStaging(Staging):
    def __init__(self, torch: Any, device: object) -> None:
        super().__init__()
        self._torch, self._device = torch, device
        # Streams come from a pool per priority. These must never be the one that captures graphs.
        self._upload_stream = torch.cuda.Stream(device, priority=-1)
        self._download_stream = torch.cuda.Stream(device, priority=-1)

    def upload(self, pixels: Array) -> Array:
        with self._torch.cuda.stream(self._upload_stream):
            return self._torch.as_tensor(pixels).to(self._device)

    def allocate_result(self, shape: tuple[int, ...], source: Array) -> Array:
        return source.new_empty(shape)

    def wait_for_compute(self) -> None:
        self._torch.cuda.current_stream(self._device).synchronize()

    def _allocate_pinned(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        torch_dtype = getattr(self._torch, dtype.name)
        return self._torch.empty(shape, dtype=torch_dtype, device="cpu", pin_memory=True).numpy()

    def _copy_to_host(self, pixels: Array, destination: Array) -> None:
        with self._torch.cuda.stream(self._download_stream):
            self._torch.from_numpy(destination).copy_(pixels)


class CupyStaging(Staging):
    def __init__(self, cupy: Any, device: object) -> None:
        super().__init__()
        self._cupy, self._index = cupy, int(str(device).removeprefix("cuda:"))
        with cupy.cuda.Device(self._index):
            self._upload_stream = cupy.cuda.Stream(non_blocking=True)
            self._download_stream = cupy.cuda.Stream(non_blocking=True)

    def upload(self, pixels: Array) -> Array:
        with self._cupy.cuda.Device(self._index), self._upload_stream:
            result = self._cupy.empty(tuple(pixels.shape), _get_dtype(pixels))
            result.set(view_as_numpy(pixels), self._upload_stream)
            self._upload_stream.synchronize()
        return result

    def allocate_result(self, shape: tuple[int, ...], source: Array) -> Array:
        with self._cupy.cuda.Device(self._index):
            return self._cupy.empty(shape, source.dtype)

    def wait_for_compute(self) -> None:
        with self._cupy.cuda.Device(self._index):
            self._cupy.cuda.get_current_stream().synchronize()

    def _allocate_pinned(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        return import_module("cupyx").empty_pinned(shape, dtype)

    def _copy_to_host(self, pixels: Array, destination: Array) -> None:
        with self._cupy.cuda.Device(self._index):
            pixels.get(self._download_stream, out=destination, blocking=True)


def create_staging(backend: Backend) -> Staging:
    staging_class = TorchStaging if backend.xp.__name__ == "torch" else CupyStaging
    return staging_class(backend.xp, backend.device)


def _get_dtype(template: Array) -> np.dtype:
    return np.asarray(template).dtype.newbyteorder("=")


def _to_library(pixels: Array, template: Array) -> Array:
    return pixels if isinstance(template, np.ndarray) else sys.modules["torch"].from_numpy(pixels)
