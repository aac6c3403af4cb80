"""Moving blocks between the caller's arrays and a torch device."""

from threading import Thread
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from aris_deploy.core.resampling import Array

MAX_COPY_THREADS = 8
# Starting a thread costs about half as much as copying this much.
MIN_BYTES_PER_THREAD = 2 << 20


class TransferQueue:
    """On CUDA, blocks use pinned buffers, and download while the next one is computed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._pending: list[tuple[Tensor, Tensor]] = []

    def upload(self, pixels: Array) -> Tensor:
        """Return `pixels` on the device, in their own dtype. The result may share their memory."""
        tensor = _to_tensor(pixels)
        if self._stream and tensor.is_cpu:
            staged = torch.empty_like(tensor, pin_memory=True)
            copy_on_host(tensor, staged)
            return staged.to(self._device, non_blocking=True)
        return tensor.to(self._device)

    def store(self, block: Tensor, destination: Array) -> None:
        if not isinstance(destination, Tensor):
            destination = torch.from_dlpack(destination)
        if not (self._stream and destination.is_cpu):
            destination.copy_(block.to(destination.dtype))
            return
        self.finish()
        # In the destination's axis order, so that the host only copies rows.
        staged = torch.empty_like(destination, pin_memory=True)
        if (block.dtype, block.stride()) != (staged.dtype, staged.stride()):
            block = torch.empty_like(staged, device=self._device, pin_memory=False).copy_(block)
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            staged.copy_(block, non_blocking=True)
        block.record_stream(self._stream)
        self._pending.append((staged, destination))

    def finish(self) -> None:
        while self._stream and self._pending:
            staged, destination = self._pending.pop()
            self._stream.synchronize()
            copy_on_host(staged, destination)


def copy_on_host(source: Tensor, destination: Tensor) -> None:
    """Copy between host tensors of one dtype and shape, in parallel along axis 1.

    `Tensor.copy_` uses OpenMP, whose barrier waits for milliseconds if any core is busy.
    """
    dtype = torch.int16 if source.dtype == torch.bfloat16 else source.dtype  # NumPy has no bf16
    arrays = destination.view(dtype).numpy(), source.view(dtype).numpy()
    count = min(source.nbytes // MIN_BYTES_PER_THREAD, torch.get_num_threads(), MAX_COPY_THREADS)
    if count <= 1:
        np.copyto(*arrays)
        return
    first, *others = zip(*(np.array_split(array, count, 1) for array in arrays), strict=True)
    threads = [Thread(target=np.copyto, args=parts) for parts in others]
    for thread in threads:
        thread.start()
    np.copyto(*first)
    for thread in threads:
        thread.join()


def _to_tensor(pixels: Array) -> Tensor:
    """Wrap `pixels`, copying reversed, unaligned or byte-swapped arrays, which torch rejects."""
    if isinstance(pixels, Tensor):
        return pixels
    if not isinstance(pixels, np.ndarray):
        return torch.from_dlpack(pixels.copy() if min(pixels.strides) < 0 else pixels)
    has_usable_strides = all(
        stride >= 0 and stride % pixels.itemsize == 0 for stride in pixels.strides
    )
    if not (has_usable_strides and pixels.dtype.isnative and pixels.flags.aligned):
        pixels = np.array(pixels, pixels.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(_get_writable_view(pixels))


def _get_writable_view(pixels: Array) -> Array:
    """Avoid torch's warning about read-only arrays, such as Pillow's. The view is only read."""
    if pixels.flags.writeable:
        return pixels
    interface = pixels.__array_interface__ | {"data": (pixels.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=pixels))
