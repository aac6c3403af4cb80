"""Upscaling the pages of a file: any sample type, data bands, nodata values and metadata."""

from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace

import numpy as np

from aris_deploy.batch.options import UpscaleOptions
from aris_deploy.core.geometry import Shape
from aris_deploy.core.resampling import Array
from aris_deploy.images.decoded import Page
from aris_deploy.images.metadata.mapping import PixelMapping
from aris_deploy.images.metadata.record import Metadata, resize_metadata
from aris_deploy.images.nodata import fill_missing
from aris_deploy.runtime.renderer import ProgressCallback
from aris_deploy.runtime.upscaler import Upscaler


def upscale_page(
    page: Page,
    options: UpscaleOptions,
    upscaler: Upscaler,
    notes: set[str],
    progress: ProgressCallback | None = None,
) -> Page:
    pixels, is_missing = page.pixels, page.find_missing_samples()
    if is_missing is not None:
        pixels = fill_missing(pixels, is_missing)
    if page.data_bands:
        shape = options.resolve_target(pixels.shape[:2]).shape
        result = np.empty((*shape, pixels.shape[2]), pixels.dtype)
        for bands in (page.image_bands, *([band] for band in page.data_bands)):
            result[..., bands] = _upscale_samples(pixels[..., bands], options, upscaler, progress)
    else:
        result = _upscale_samples(pixels, options, upscaler, progress)
    if page.nodata is not None:
        result[result == page.nodata] = _get_adjacent_value(page.nodata, result.dtype)
    if is_missing is not None:
        nearest = _get_nearest_indices(pixels.shape[:2], options)
        np.copyto(result, page.pixels[nearest], where=is_missing[nearest])
    return replace(page, pixels=result, metadata=_resize_page_metadata(page, options, notes))


def upscale_frames(
    frames: Iterator[Page],
    shape: Shape,
    options: UpscaleOptions,
    upscaler: Upscaler,
    notes: set[str],
) -> Generator[Page]:
    """Stream an animation's frames through a session."""
    pending: deque[Page] = deque()

    def iterate_pixels() -> Iterator[Array]:
        for frame in frames:
            pending.append(frame)
            yield frame.pixels

    session, metadata = upscaler.create_session(shape[::-1], **options.request), None
    with closing(session.run_frames(iterate_pixels())) as results:
        for pixels in results:
            frame = pending.popleft()
            metadata = metadata or _resize_page_metadata(frame, options, notes)
            yield replace(frame, pixels=pixels, metadata=metadata)


def _resize_page_metadata(page: Page, options: UpscaleOptions, notes: set[str]) -> Metadata:
    if page.metadata == Metadata():
        return page.metadata
    target = options.resolve_target(page.pixels.shape[:2])
    (top, row_step), (left, column_step) = (
        (float(grid.origin + pixels.start * grid.step), float(grid.step))
        for grid, pixels in zip(target.grids, target.region, strict=True)
    )
    mapping = PixelMapping(target.shape[::-1], (left, top), (column_step, row_step))
    return resize_metadata(page.metadata, mapping, options.metadata, notes)


def _upscale_samples(
    pixels: Array, options: UpscaleOptions, upscaler: Upscaler, progress: ProgressCallback | None
) -> Array:
    """Types without a fixed range are normalized to 0..1, and restored afterwards."""
    if pixels.dtype in (np.uint8, np.uint16):
        return upscaler(pixels, progress=progress, **options.request)
    is_float, color_count = pixels.dtype.kind == "f", 3 if pixels.shape[2] > 2 else 1
    low, high = float(pixels[..., :color_count].min()), float(pixels[..., :color_count].max())
    if is_float and low >= 0 and high <= 1:
        low, high = 0, 1
    is_color = np.arange(pixels.shape[2]) < color_count
    offset = np.where(is_color, low, 0)
    opaque = pixels[..., color_count:].max(initial=1) if is_float else np.iinfo(pixels.dtype).max
    gain = np.where(is_color, high - low, float(opaque))
    normalized = ((pixels - offset) / np.where(gain > 0, gain, 1)).astype(np.float32)
    normalized = upscaler(normalized.clip(0, 1), progress=progress, **options.request)
    result = np.empty(normalized.shape, pixels.dtype)
    for row, values in enumerate(normalized):  # a whole image in float64 would triple the memory
        restored = values * gain + offset
        if not is_float:
            limits = np.iinfo(pixels.dtype)
            restored = np.rint(restored).clip(limits.min, np.nextafter(limits.max + 1.0, 0))
        result[row] = restored
    return result


def _get_nearest_indices(source: Shape, options: UpscaleOptions) -> tuple[Array, ...]:
    """Return the index that selects the source pixel under each output pixel's center."""
    target = options.resolve_target(source)
    return np.ix_(
        *(
            np.floor(grid.get_centers(pixels) + 0.5).astype(np.intp).clip(0, length - 1)
            for grid, pixels, length in zip(target.grids, target.region, source, strict=True)
        )
    )


def _get_adjacent_value(nodata: float, dtype: np.dtype) -> float:
    """Return the substitute for a valid result that happens to equal `nodata`."""
    if dtype.kind == "f":
        return np.nextafter(dtype.type(nodata), dtype.type(0 if nodata else 1))
    return nodata - 1 if nodata > 0 else nodata + 1
