"""Reading TIFF with tifffile, and with libvips for the color models that only it converts."""

import math
import struct
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from PIL.ExifTags import Base

from aris_deploy.core.errors import InputError
from aris_deploy.core.geometry import Shape
from aris_deploy.core.resampling import Array
from aris_deploy.images import libvips
from aris_deploy.images.decoded import (
    Header,
    ImageFile,
    Page,
    expand_bit_depth,
    get_oriented_shape,
    orient_page,
    unpremultiply_colors,
)
from aris_deploy.images.limits import check_frames
from aris_deploy.images.metadata.exif import (
    RESOLUTION_TAGS,
    read_directory,
    select_descriptive_tags,
)
from aris_deploy.images.metadata.geotiff import select_geotiff_tags
from aris_deploy.images.metadata.iptc import unwrap_iptc
from aris_deploy.images.metadata.record import Metadata, Resolution, get_exif_resolution

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
GDAL_NODATA_TAG = 42113
COLOR_COUNTS = {"MINISWHITE": 1, "MINISBLACK": 1, "PALETTE": 1, "RGB": 3, "SEPARATED": 4}
LIBVIPS_COLOR_MODELS = ("CIELAB", "YCBCR")
LOSSY_COMPRESSIONS = ("JPEG", "OJPEG", "JPEG_LOSSY", "ALT_JPEG")
UNSPECIFIED_SAMPLE, ASSOCIATED_ALPHA = 0, 1


class _Entry(NamedTuple):
    """A stored image, which is several planes in a volume or in a stack with one directory."""

    page_index: int
    subifd_index: int | None
    plane_count: int
    orientation: int
    metadata: Metadata


def is_tiff(prefix: bytes) -> bool:
    return prefix.startswith(SIGNATURES)


def open_tiff(path: Path, max_frames: int) -> ImageFile:
    import tifffile

    entries, shapes, notes = [], list[Shape](), set[str]()
    with path.open("rb") as stream, tifffile.TiffFile(stream) as file:
        check_frames(len(file.pages), max_frames)
        _check_structure(stream, file)
        images = _select_images(file, notes)
        for page_index, subifd_index, page in images:
            _check_layout(page, file.filehandle.size)
            if _get_name(page.photometric) == "MINISWHITE" and page.dtype.kind in "if":
                notes.add(
                    "signed or float MINISWHITE samples keep their values, so 0 becomes black"
                )
            metadata = _read_metadata(stream, page, file.pages[page_index], notes)
            # Programs that read GeoTIFF ignore the orientation.
            orientation = 1 if metadata.geotiff else metadata.get_orientation()
            plane_count = _count_planes(file, page)
            check_frames(len(shapes) + plane_count, max_frames)
            entries.append(_Entry(page_index, subifd_index, plane_count, orientation, metadata))
            shape = get_oriented_shape(page.imagelength, page.imagewidth, orientation)
            shapes += [shape] * plane_count
        pages = [page for *_, page in images]
        header = Header(
            "TIFF",
            shapes,
            max(page.samplesperpixel * page.dtype.itemsize for page in pages),
            not any(_get_name(page.compression) in LOSSY_COMPRESSIONS for page in pages),
            notes=tuple(sorted(notes)),
        )
    return ImageFile(header, partial(_read_pages, path, entries))


def _get_name(value: object) -> str:
    """tifffile returns unknown codes as plain integers."""
    return getattr(value, "name", str(value))


def _check_structure(stream: IO[bytes], file: Any) -> None:
    """tifffile only logs a broken chain of directories."""
    stream.seek(8)
    if stream.read(3) == b"CR\x02":
        raise InputError("camera raw files (CR2) are not supported")
    if not file.pages:
        raise InputError("is truncated: the TIFF has no directory")
    stream.seek(file.pages.next_page_offset)
    (offset,) = struct.unpack(file.tiff.offsetformat, stream.read(file.tiff.offsetsize))
    if offset:
        raise InputError(f"is truncated or corrupt after TIFF page {len(file.pages)}")


def _select_images(file: Any, notes: set[str]) -> list[tuple[int, int | None, Any]]:
    """Return (page index, SubIFD index, page) of the images that are not thumbnails or masks."""
    images = []
    for page_index, page in enumerate(file.pages):
        group: list[tuple[int | None, Any]] = [(None, page), *enumerate(page.pages or ())]
        max_area = max(member.imagelength * member.imagewidth for _, member in group)
        images += [
            (page_index, subifd_index, member.aspage())
            for subifd_index, member in group
            if member.imagelength * member.imagewidth == max_area
        ]
    if any(page.is_mask for *_, page in images):
        notes.add("the TIFF's transparency mask is dropped")
    return [image for image in images if not (image[2].is_reduced or image[2].is_mask)] or images


def _check_layout(page: Any, file_size: int) -> None:
    color_model = _get_name(page.photometric)
    if color_model not in (*COLOR_COUNTS, *LIBVIPS_COLOR_MODELS):
        raise InputError(f"TIFF with photometric interpretation {color_model} is not supported")
    if page.samplesperpixel < COLOR_COUNTS.get(color_model, 1) or (
        color_model == "SEPARATED" and page.tags.valueof("InkSet", 1) != 1
    ):
        raise InputError(
            f"{color_model} TIFF with {page.samplesperpixel} samples or custom inks "
            "is not supported"
        )
    is_supported = page.dtype is not None and page.dtype.kind in "buif"
    if not is_supported or (
        color_model == "SEPARATED" and page.dtype.name not in ("uint8", "uint16")
    ):
        raise InputError(
            f"{color_model} TIFF with {page.bitspersample}-bit samples of format "
            f"{_get_name(page.sampleformat)} is not supported"
        )
    if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))) > file_size:
        raise InputError("is truncated: the TIFF's pixel data extends past the end of the file")


def _count_planes(file: Any, page: Any) -> int:
    if len(file.pages) > 1 or not (page.is_imagej or page.is_shaped or page.is_stk):
        return page.imagedepth
    series = file.series[0]
    plane_count = series.size // page.size if series.is_truncated else page.imagedepth
    if plane_count < (declared := (file.imagej_metadata or {}).get("images", 1)):
        raise InputError(f"is truncated: the ImageJ stack lacks some of its {declared} planes")
    return plane_count


def _read_metadata(stream: IO[bytes], page: Any, parent: Any, notes: set[str]) -> Metadata:
    directory = read_directory(stream, page.offset)
    if parent.offset != page.offset:  # a SubIFD's descriptive tags are in its parent
        outer = read_directory(stream, parent.offset).without(*RESOLUTION_TAGS)
        directory = replace(outer, tags=outer.tags | directory.tags)
    exif = select_descriptive_tags(directory).without(*RESOLUTION_TAGS)
    if page.is_shaped or page.is_ome:  # these descriptions state the input's dimensions
        exif = exif.without(Base.ImageDescription)
    if exif.get_bytes(Base.Software) == b"tifffile.py\0":
        exif = exif.without(Base.Software)
    if page.is_ome:
        notes.add("the OME-XML description is dropped, and the planes become pages")
    resolution = get_exif_resolution(directory)
    if resolution == Resolution(1, 1, False) and not page.is_imagej:
        resolution = None
    iptc = directory.get_bytes(Base.IPTCNAA) or directory.get_bytes(Base.ImageResources)
    return Metadata(
        exif,
        directory.get_bytes(Base.XMLPacket),
        unwrap_iptc(iptc),
        resolution=resolution,
        geotiff=select_geotiff_tags(directory),
    )


def _read_pages(path: Path, entries: list[_Entry]) -> Iterator[Page]:
    import tifffile

    with path.open("rb") as stream, tifffile.TiffFile(stream) as file:
        for entry in entries:
            stored: Any = file.pages[entry.page_index]
            if entry.subifd_index is not None:
                stored = stored.pages[entry.subifd_index]
            for page in _decode_planes(path, stored.aspage(), entry):
                yield orient_page(replace(page, metadata=entry.metadata), entry.orientation)


def _decode_planes(path: Path, stored: Any, entry: _Entry) -> Iterator[Page]:
    import tifffile

    color_model = _get_name(stored.photometric)
    is_jpeg = _get_name(stored.compression) == "JPEG" and stored.planarconfig == 1
    if color_model == "YCBCR" and is_jpeg:
        color_model = "RGB"  # the JPEG decoder converts it
    if color_model in LIBVIPS_COLOR_MODELS or stored.compression not in tifffile.TIFF.DECOMPRESSORS:
        yield _decode_with_libvips(path, stored, entry)
        return
    for index in range(entry.plane_count // stored.imagedepth):
        if index == 0:
            samples = stored.asarray(squeeze=False)
        else:  # the planes of a stack follow the first one
            file = stored.parent
            file.filehandle.seek(stored.dataoffsets[0] + index * stored.nbytes)
            samples = file.filehandle.read_array(file.byteorder + stored.dtype.char, stored.size)
        # `shaped` is (separate samples, depth, height, width, interleaved samples).
        for plane in np.moveaxis(samples.reshape(stored.shaped), 0, -1):
            yield _convert_samples(plane.reshape(*plane.shape[:2], -1), stored, color_model)


def _decode_with_libvips(path: Path, stored: Any, entry: _Entry) -> Page:
    import pyvips

    subifd = -1 if entry.subifd_index is None else entry.subifd_index
    try:
        image = libvips.load_image(
            path, page=entry.page_index, subifd=subifd, fail_on="error", unlimited=True
        )
        if image.interpretation in ("lab", "labq", "labs"):
            colors = image.colourspace("rgb16" if image.interpretation == "labs" else "srgb")
            return Page(libvips.to_array(colors))
        return Page(libvips.to_array(image), stored.iccprofile)
    except pyvips.Error as error:
        raise InputError(
            f"{_get_name(stored.photometric)} TIFF with compression "
            f"{_get_name(stored.compression)} is not supported, or the file is corrupt"
        ) from error


def _convert_samples(samples: Array, stored: Any, color_model: str) -> Page:
    """Convert (height, width, samples) to full-range gray or RGB, followed by the extra samples."""
    color_count, profile, nodata = COLOR_COUNTS[color_model], stored.iccprofile, _get_nodata(stored)
    extra_kinds = [*stored.extrasamples, *[UNSPECIFIED_SAMPLE] * samples.shape[2]]
    extra_kinds = extra_kinds[: samples.shape[2] - color_count]
    alpha_index = next((index for index, kind in enumerate(extra_kinds) if kind), None)
    samples = samples.view(np.uint8) if samples.dtype == bool else samples
    indices, bit_depth = samples[..., 0], stored.bitspersample

    if samples.dtype.kind == "u" and isinstance(bit_depth, int) and bit_depth < 16:
        samples = expand_bit_depth(samples, 2**bit_depth - 1)
        if nodata is not None and color_model != "PALETTE":
            nodata = expand_bit_depth(np.array([nodata], int), 2**bit_depth - 1).item()
    max_value = 1 if samples.dtype.kind == "f" else np.iinfo(samples.dtype).max
    if color_model == "MINISWHITE" and samples.dtype.kind == "u":
        samples[..., 0] = max_value - samples[..., 0]
        nodata = None if nodata is None else max_value - nodata
    if alpha_index is not None and extra_kinds[alpha_index] == ASSOCIATED_ALPHA:
        alpha = samples[..., color_count + alpha_index]
        samples[..., :color_count] = unpremultiply_colors(samples[..., :color_count], alpha)
    if color_model == "PALETTE":
        samples = np.dstack(
            [_apply_palette(indices, stored.colormap, samples.dtype), samples[..., 1:]]
        )
        if nodata is not None and not extra_kinds:  # an index, which no color can represent
            alpha = np.where(indices == nodata, 0, max_value).astype(samples.dtype)
            samples, extra_kinds, alpha_index = np.dstack([samples, alpha]), [2], 0
        nodata = None
    elif color_model == "SEPARATED":
        samples, profile, nodata = libvips.convert_to_srgb(samples, profile, True), None, None
    first_extra = samples.shape[2] - len(extra_kinds)
    bands = tuple(first_extra + index for index in range(len(extra_kinds)) if index != alpha_index)
    return Page(samples, profile, data_bands=bands, nodata=nodata)


def _apply_palette(indices: Array, colormap: Array, dtype: np.dtype) -> Array:
    if dtype == np.uint8 and colormap.max() > 255:  # some programs store 8-bit entries
        colormap = colormap >> 8
    return colormap.T.astype(dtype)[indices]


def _get_nodata(stored: Any) -> float | None:
    """Return the declared value as the samples store it, or None if they cannot."""
    text = stored.tags.valueof(GDAL_NODATA_TAG)
    try:
        value = float(text.replace(",", "."))
    except (AttributeError, ValueError):
        return None
    if stored.dtype.kind == "f":
        # The extremes are usually written with too few digits, as in -3.40282e+38.
        limit = float(np.finfo(stored.dtype).max)
        if math.isclose(abs(value), limit, rel_tol=1e-5):
            return math.copysign(limit, value)
        with np.errstate(over="ignore"):
            return float(stored.dtype.type(value))
    if stored.dtype.kind == "b" or not value.is_integer():
        return None
    limits = np.iinfo(stored.dtype)
    return int(value) if limits.min <= value <= limits.max else None
