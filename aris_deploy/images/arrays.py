"""A common NHWC view of NumPy, CuPy and torch arrays."""

import logging
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from aris_deploy.core.errors import InputError
from aris_deploy.core.geometry import Shape
from aris_deploy.core.resampling import Array
from aris_deploy.system.memory import require_host_memory

logger = logging.getLogger(__name__)

MAX_VALUE = {"uint8": 255, "uint16": 65535, "float16": 1, "bfloat16": 1, "float32": 1, "float64": 1}
# Admits the overshoot of resampled 0..1 images, and rejects images in 0..255 or -1..1.
FLOAT_RANGE = (-0.5, 1.5)


@dataclass(frozen=True)
class ImageBatch:
    """Pixels in NHWC layout, and the conversion back to the caller's image type."""

    pixels: Array  # (frames, height, width, channels), a view of the caller's data or the result
    restore: Callable[[Array], Any]  # converts such an array to the input's type and layout

    @property
    def shape(self) -> Shape:
        return self.pixels.shape[1], self.pixels.shape[2]

    @property
    def channels(self) -> int:
        return self.pixels.shape[3]

    @property
    def max_value(self) -> int:
        return MAX_VALUE[_get_dtype_name(self.pixels)]

    @property
    def is_high_bit_depth(self) -> bool:
        """Whether precision above 8 bits matters. Float torch and CuPy arrays count as 8-bit."""
        return self.max_value > 255 or (
            self.max_value == 1 and get_array_library(self.pixels) == "numpy"
        )

    @property
    def stream(self) -> int | None:
        """The handle of the caller's current CUDA stream, or None for pixels on the host."""
        if get_array_library(self.pixels) == "cupy":
            return sys.modules["cupy"].cuda.get_current_stream().ptr
        if getattr(self.pixels, "is_cuda", False):
            return sys.modules["torch"].cuda.current_stream(self.pixels.device).cuda_stream
        return None

    def get_output(self, shape: Shape, out: Any) -> "ImageBatch":
        """Return the batch for a result of (height, width): `out`, or a new one if that is None."""
        return self.allocate(shape) if out is None else self.use_output_buffer(out, shape)

    def use_output_buffer(self, out: Any, shape: Shape) -> "ImageBatch":
        """Return a batch that views `out`, the caller's buffer for a result of (height, width)."""
        library, out_library = get_array_library(self.pixels), get_array_library(out)
        if out_library != library:
            raise InputError(
                f"`out` must be a {library} array like the input, got {type(out).__name__}"
            )
        if out.dtype != self.pixels.dtype:
            raise InputError(f"`out` must have dtype {self.pixels.dtype}, got {out.dtype}")
        pixels = _view_as_nhwc(out)
        if tuple(pixels.shape) != (len(self.pixels), *shape, self.channels):
            raise InputError(
                f"`out` must fit {len(self.pixels)} image(s) of {shape[1]}x{shape[0]} pixels "
                f"and {self.channels} channel(s), got shape {tuple(out.shape)}"
            )
        if library == "torch":
            aliased = out.untyped_storage().data_ptr() == self.pixels.untyped_storage().data_ptr()
        else:
            aliased = sys.modules[str(library)].may_share_memory(out, self.pixels)
            if not getattr(out.flags, "writeable", True):
                raise InputError("`out` must be writable, got a read-only array")
            if min(out.strides) <= 0:
                raise InputError(f"`out` must have positive strides, got {out.strides}")
        if aliased:
            raise InputError("`out` must not share memory with the input")
        return replace(self, pixels=pixels)

    def to_input_type(self) -> Any:
        """Return the pixels in the type and layout of the caller's image."""
        return self.restore(self.pixels)

    def allocate(self, shape: Shape, frame_count: int | None = None) -> "ImageBatch":
        """Return an uninitialized batch of `shape` (height, width) with this dtype.

        A tensor is allocated on the input's device, or on the host if the device is out of memory.
        """
        template, frame_count = self.pixels, frame_count or len(self.pixels)
        if get_array_library(template) == "cupy":
            with template.device:
                empty = sys.modules["cupy"].empty(
                    (frame_count, *shape, self.channels), template.dtype
                )
            return ImageBatch(empty, self.restore)
        if not isinstance(template, np.ndarray) and template.device.type != "cpu":
            try:
                return self._allocate_tensor(frame_count, shape, template.device)
            except RuntimeError:
                logger.warning("the result does not fit on %s: using host memory", template.device)
        byte_count = frame_count * math.prod(shape) * self.channels * template.dtype.itemsize
        require_host_memory(byte_count, f"a {shape[1]}x{shape[0]} result")
        if isinstance(template, np.ndarray):
            native = template.dtype.newbyteorder("=")
            return ImageBatch(np.empty((frame_count, *shape, self.channels), native), self.restore)
        return self._allocate_tensor(frame_count, shape, "cpu")

    def _allocate_tensor(self, frame_count: int, shape: Shape, device: object) -> "ImageBatch":
        channels_first = self.pixels.new_empty(frame_count, self.channels, *shape, device=device)
        return ImageBatch(channels_first.permute(0, 2, 3, 1), self.restore)


def get_array_library(array: object) -> str | None:
    """Return "numpy", "torch", "cupy" or None, without importing any of these libraries."""
    for library, class_name in (("numpy", "ndarray"), ("torch", "Tensor"), ("cupy", "ndarray")):
        if library in sys.modules and isinstance(
            array, getattr(sys.modules[library], class_name, ())
        ):
            return library
    return None


def view_as_numpy(pixels: Array) -> Array | None:
    """Return a NumPy view of `pixels`, or None if they are on a GPU or in bfloat16."""
    if isinstance(pixels, np.ndarray):
        return pixels
    is_viewable = getattr(pixels, "is_cpu", False) and _get_dtype_name(pixels) != "bfloat16"
    return pixels.numpy() if is_viewable else None


def from_array(array: Array) -> ImageBatch:
    """Return an NHWC view of `array`, with 1 to 4 channels.

    Args:
        array: A NumPy or CuPy array in HW, HWC or NHWC layout, or a tensor in HW, CHW or NCHW
            layout. Its dtype is uint8, uint16, or a float type with values in 0..1.

    Raises:
        InputError: If the shape, dtype or value range is unsupported.
    """
    pixels, rank = _view_as_nhwc(array), array.ndim
    if (dtype_name := _get_dtype_name(array)) not in MAX_VALUE:
        raise InputError(f"image dtype must be uint8, uint16 or a float type, got {dtype_name}")
    if MAX_VALUE[dtype_name] == 1:
        min_value, max_value = float(pixels.min()), float(pixels.max())
        if not FLOAT_RANGE[0] <= min_value <= max_value <= FLOAT_RANGE[1]:
            raise InputError(
                f"float image values must be in 0..1, got {min_value:g}..{max_value:g}"
            )
    if get_array_library(array) == "torch":
        return ImageBatch(
            pixels, lambda result: result.permute(0, 3, 1, 2)[_get_axis_index(rank, -3)]
        )
    return ImageBatch(pixels, lambda result: result[_get_axis_index(rank, -1)])


def _get_axis_index(rank: int, channel_axis: int, entry: int | None = 0) -> tuple[Any, ...]:
    """Return the index that drops the axes missing at `rank`, or adds them if `entry` is None."""
    if rank == 2:
        return (entry, ..., entry) if channel_axis == -1 else (entry, entry)
    return (entry,) if rank == 3 else (...,)


def _view_as_nhwc(array: Array) -> Array:
    channels_first, shape = get_array_library(array) == "torch", tuple(array.shape)
    axis = -3 if channels_first else -1
    layout = "(channels, height, width)" if channels_first else "(height, width, channels)"
    if not 2 <= len(shape) <= 4:
        raise InputError(
            f"image shape must be (height, width), {layout} or a batch of the latter, got {shape}"
        )
    if 0 in shape:
        raise InputError(f"image must not be empty, got shape {shape}")
    if len(shape) > 2 and shape[axis] > 4:
        raise InputError(f"image must have 1 to 4 channels in layout {layout}, got shape {shape}")
    frames = array[_get_axis_index(len(shape), axis, None)]
    return frames.detach().permute(0, 2, 3, 1) if channels_first else frames


def _get_dtype_name(array: Array) -> str:
    return getattr(array.dtype, "name", None) or str(array.dtype).removeprefix("torch.")
