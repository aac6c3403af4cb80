"""Conversion of pages to what an output format supports, with a note for each loss."""

from dataclasses import replace

import numpy as np

from aris_deploy.core.errors import InputError
from aris_deploy.core.resampling import Array
from aris_deploy.images.arrays import FLOAT_RANGE, MAX_VALUE
from aris_deploy.images.decoded import Header, Page
from aris_deploy.images.formats import AVIF, PNG, TIFF, Format
from aris_deploy.images.libvips import convert_to_srgb
from aris_deploy.images.metadata.color import ColorTags, create_profile
from aris_deploy.images.metadata.exif import RESOLUTION_TAGS
from aris_deploy.images.metadata.record import Metadata

METADATA_NAMES = {
    "exif": "EXIF",
    "xmp": "XMP",
    "iptc": "IPTC",
    "text": "text or comments",
    "resolution": "the resolution",
    "geotiff": "GeoTIFF tags",
}
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


def select_pages(header: Header, output_format: Format) -> Header:
    """Return the header of the pages that `output_format` can store, with a note for the rest."""
    if output_format is TIFF:
        notes = ("TIFF stores no frame durations, so frames become pages",) * header.is_animation
        return replace(header, notes=header.notes + notes)
    if len(header.shapes) == 1 or (header.is_animation and output_format.has_animation):
        return header
    unit = "frames" if header.is_animation else "pages"
    note = f"{output_format.name} stores only the first of the {len(header.shapes)} {unit}"
    return replace(
        header, shapes=header.shapes[:1], is_animation=False, notes=(*header.notes, note)
    )


def select_samples(
    page: Page, output_format: Format, is_alpha_separate: bool, notes: set[str]
) -> Page:
    """Return the samples that `output_format` can store. The others then cost no compute.

    Raises:
        InputError: If a sample is infinite, or has a dtype or a range that only TIFF stores.
    """
    name = output_format.name
    if output_format is not TIFF:
        bands = page.image_bands
        if is_alpha_separate and len(bands) % 2 == 0 and not output_format.has_alpha:
            bands.pop()
        if len(bands) < page.pixels.shape[2]:
            notes.add(f"{name} cannot store extra bands, so they are dropped")
            page = replace(page, pixels=page.pixels[..., bands], data_bands=())
        if page.pixels.dtype.name not in MAX_VALUE:
            raise InputError(f"{name} cannot store {page.pixels.dtype} values: use TIFF")
    is_missing = page.find_missing_samples()
    if page.pixels.dtype.kind == "f":
        valid = page.pixels if is_missing is None else page.pixels[~is_missing]
        low, high = (valid.min(), valid.max()) if valid.size else (0, 0)
        if not np.isfinite([low, high]).all():
            raise InputError("contains values that are not finite")
        if output_format is not TIFF and not FLOAT_RANGE[0] <= low <= high <= FLOAT_RANGE[1]:
            raise InputError(f"values must be in 0..1 for {name}, got {low:g}..{high:g}: use TIFF")
    return page


def convert_for_format(page: Page, output_format: Format, is_frame: bool, notes: set[str]) -> Page:
    """Return the page as `output_format` can store it, and add a note to `notes` for each loss."""
    name = output_format.name
    page = replace(page, metadata=_select_metadata(page.metadata, output_format, notes))
    has_code_points = output_format is AVIF and page.color_tags.cicp.endswith(b"\1")
    if has_code_points:
        page = replace(page, icc_profile=None)  # it would override them in AVIF, unlike in PNG
    elif output_format is not PNG:
        page = convert_color_tags(page, name, notes)
    if output_format is TIFF:
        return page

    pixels, profile = page.pixels, page.icc_profile
    if (is_missing := page.find_missing_samples()) is not None:
        notes.add(f"{name} cannot store nodata values, so they become transparent")
        pixels = _make_transparent(pixels, is_missing)
    if pixels.shape[2] in (2, 4) and not output_format.has_alpha:
        notes.add(f"{name} has no transparency, so the image is composited over white")
        pixels = _flatten_alpha(pixels)
    dtypes = ("uint8",) if is_frame else output_format.dtypes
    if pixels.dtype.name not in dtypes:
        notes.add(f"{name} stores only {dtypes[-1]} values")
        pixels = convert_dtype(pixels, dtypes[-1])
    stored_count = color_count = 3 if pixels.shape[2] > 2 else 1
    # The AVIF encoders convert gray to RGB where there is alpha, and always do for animations.
    if output_format is AVIF and (is_frame or pixels.shape[2] == 2 or profile):
        stored_count = 3
    stored_count = output_format.color_count or stored_count
    if profile and (not output_format.has_profile or stored_count != color_count):
        notes.add(f"{name} cannot store the ICC profile, so colors are converted to sRGB")
        pixels, profile = convert_to_srgb(pixels, profile), None
    if stored_count == 3 and pixels.shape[2] < 3:
        pixels = pixels[..., [0, 0, *range(pixels.shape[2])]]
    elif output_format.color_count == 1 and pixels.shape[2] == 3:
        notes.add(f"{name} stores only gray, so colors are converted to luma")
        pixels = np.rint(pixels @ LUMA_WEIGHTS)[..., None].astype(pixels.dtype)
    return replace(page, pixels=pixels, icc_profile=profile, nodata=None)


def convert_color_tags(page: Page, destination: str, notes: set[str]) -> Page:
    """Replace the page's color tags by an ICC profile, for a `destination` that lacks them."""
    tags, profile = page.color_tags, page.icc_profile
    if not (profile or tags.is_srgb):
        profile = create_profile(tags, len(page.image_bands) < 3)
        if not profile:
            notes.add(f"{destination} cannot store the color space, so colors will display wrongly")
        elif tags.cicp:
            notes.add(f"{destination} cannot store cICP, so an ICC profile approximates it")
    return replace(page, icc_profile=profile, color_tags=ColorTags())


def convert_dtype(pixels: Array, dtype_name: str) -> Array:
    """Return `pixels` rescaled to the range of the integer dtype, rounded and clipped."""
    gain = np.float32(MAX_VALUE[dtype_name] / MAX_VALUE[pixels.dtype.name])
    return np.rint(pixels * gain).clip(0, MAX_VALUE[dtype_name]).astype(dtype_name)


def _select_metadata(metadata: Metadata, output_format: Format, notes: set[str]) -> Metadata:
    if not metadata.exif.without(*RESOLUTION_TAGS):  # `resolution` holds the same values
        metadata = replace(metadata, exif=Metadata().exif)
    for field, description in METADATA_NAMES.items():
        if getattr(metadata, field) and field not in output_format.metadata:
            notes.add(f"{output_format.name} cannot store {description}")
    return Metadata(**{field: getattr(metadata, field) for field in output_format.metadata})


def _make_transparent(pixels: Array, is_missing: Array) -> Array:
    """Hide the pixels whose colors are all missing. In RGB, a single channel may just be 0."""
    color_count = 3 if pixels.shape[2] > 2 else 1
    opaque = np.full_like(pixels[..., :1], MAX_VALUE[pixels.dtype.name])
    result = np.dstack([pixels, opaque])[..., : color_count + 1]
    if pixels.dtype.kind == "f":
        result[..., : pixels.shape[2]][is_missing] = 0
    result[is_missing[..., :color_count].all(axis=2), -1] = 0
    return result


def _flatten_alpha(pixels: Array) -> Array:
    """Composite `pixels` over white and drop the alpha channel."""
    max_value = np.float32(MAX_VALUE[pixels.dtype.name])
    composite = max_value - (max_value - pixels[..., :-1]) * (pixels[..., -1:] / max_value)
    return (composite if max_value == 1 else np.rint(composite)).astype(pixels.dtype)
