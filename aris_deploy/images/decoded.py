"""The decoded contents of an image file."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from aris_deploy.core.geometry import Shape
from aris_deploy.core.resampling import Array
from aris_deploy.images.metadata.color import ColorTags
from aris_deploy.images.metadata.record import Metadata

TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)  # EXIF orientations that swap height and width
GAIN_MAP_NOTE = "the HDR gain map is dropped, so the result is SDR"


@dataclass(frozen=True)
class Header:
    """The properties that are available without decoding."""

    format_name: str
    shapes: list[Shape]  # (height, width) of each page or frame, after EXIF orientation
    bytes_per_pixel: int
    is_lossless: bool = True
    is_animation: bool = False
    loop_count: int = 0  # number of times an animation plays; 0 is infinite
    notes: tuple[str, ...] = ()  # contents of the file that are not read
    is_premultiplied: bool = False  # as stored; `open_image` converts to straight alpha

    def get_page_bytes(self) -> list[int]:
        return [math.prod(shape) * self.bytes_per_pixel for shape in self.shapes]


@dataclass(frozen=True)
class Page:
    # (height, width, channels) after EXIF orientation. Besides the data bands, the channels are
    # gray or RGB, and optionally alpha.
    pixels: Array
    icc_profile: bytes | None = None
    duration_ms: float | None = None  # None unless the page is an animation frame
    color_tags: ColorTags = field(default_factory=ColorTags)
    metadata: Metadata = field(default_factory=Metadata)
    data_bands: tuple[int, ...] = ()  # channels that are neither color nor transparency
    nodata: float | None = None  # the declared value of missing samples

    @property
    def image_bands(self) -> list[int]:
        return [band for band in range(self.pixels.shape[2]) if band not in self.data_bands]

    def find_missing_samples(self) -> Array | None:
        """Return a mask of the samples that are NaN or `nodata`, or None if there are none."""
        is_float = self.pixels.dtype.kind == "f"
        if not is_float and self.nodata is None:
            return None
        mask = np.isnan(self.pixels)
        if self.nodata is not None:
            mask |= self.pixels == self.nodata
        return mask if mask.any() else None


class ImageFile(NamedTuple):
    header: Header
    read_pages: Callable[[], Iterator[Page]]  # decodes one page per iteration


@dataclass(frozen=True)
class DecodedImage:
    pages: list[Page]
    loop_count: int = 0


def get_oriented_shape(height: int, width: int, orientation: int) -> Shape:
    return (width, height) if orientation in TRANSPOSED_ORIENTATIONS else (height, width)


def orient_page(page: Page, orientation: int) -> Page:
    """Return the page upright, given the EXIF `orientation` of its stored pixels."""
    if orientation == 1:
        return page
    row_step = -1 if orientation in (3, 4, 6, 7) else 1
    column_step = -1 if orientation in (2, 3, 7, 8) else 1
    pixels, metadata = page.pixels[::row_step, ::column_step], page.metadata
    if orientation in TRANSPOSED_ORIENTATIONS:
        pixels, metadata = pixels.swapaxes(0, 1), metadata.swap_axes()
    return replace(page, pixels=pixels, metadata=metadata)


def expand_bit_depth(pixels: Array, max_value: int) -> Array:
    """Rescale samples in 0..max_value to the full range of uint8, or of uint16 if they need it."""
    dtype = np.uint8 if max_value <= 255 else np.uint16
    if max_value == (full_scale := np.iinfo(dtype).max):
        return pixels.astype(dtype, copy=False)
    table = np.rint(np.arange(max_value + 1) * (full_scale / max_value)).astype(dtype)
    return table.take(pixels, mode="clip")


def unpremultiply_colors(colors: Array, alpha: Array) -> Array:
    """Divide (height, width, channels) `colors` by (height, width) `alpha`, where it is not 0."""
    is_float = colors.dtype.kind == "f"
    max_value = 1 if is_float else np.iinfo(colors.dtype).max
    opacity = alpha[..., None] / np.float32(max_value)
    result = colors / np.where(opacity > 0, opacity, 1)
    return (result if is_float else np.rint(result).clip(0, max_value)).astype(colors.dtype)


def unpremultiply_page(page: Page) -> Page:
    if page.pixels.shape[2] not in (2, 4):
        return page
    colors, alpha = page.pixels[..., :-1], page.pixels[..., -1]
    return replace(page, pixels=np.dstack([unpremultiply_colors(colors, alpha), alpha]))
