"""Opening and decoding image files. The format is detected from the content."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError

from aris_deploy.core.errors import InputError, get_first_line
from aris_deploy.images.codecs import (
    avif,
    bitmaps,
    gif,
    heif,
    jpeg,
    jpeg2000,
    jpegxl,
    png,
    pnm,
    tiff_reading,
    webp,
)
from aris_deploy.images.codecs.base import relaxed_pillow_limits
from aris_deploy.images.codecs.generic import open_with_pillow
from aris_deploy.images.conversion import convert_color_tags
from aris_deploy.images.decoded import DecodedImage, Header, ImageFile, Page, unpremultiply_page
from aris_deploy.images.formats import FORMATS
from aris_deploy.images.limits import MAX_FRAMES, MAX_PIXELS, check_frames, check_pixels
from aris_deploy.images.pillow import to_pillow_image
from aris_deploy.system.memory import require_host_memory

logger = logging.getLogger(__name__)

# Those without a signature come last. Formats that run external programs, such as EPS, are absent.
PILLOW_FORMATS = (
    *("PNG", "JPEG", "BMP", "GIF", "PPM", "WEBP", "AVIF", "JPEG2000", "QOI", "DDS", "ICO", "CUR"),
    *("ICNS", "PSD", "PCX", "DCX", "SGI", "SUN", "XBM", "XPM", "BLP", "MSP", "PIXAR", "FTEX"),
    *("FLI", "DIB", "PCD", "TGA"),
)
PILLOW_OPENERS = {
    "PNG": png.open_png,
    "JPEG": jpeg.open_jpeg,
    "MPO": jpeg.open_jpeg,
    "GIF": gif.open_gif,
    "PPM": pnm.open_pnm,
    "WEBP": webp.open_webp,
    "AVIF": avif.open_avif,
    "JPEG2000": jpeg2000.open_jpeg2000,
    "DDS": bitmaps.open_dds,
    "TGA": bitmaps.open_tga,
    "SGI": bitmaps.open_sgi,
}
OTHER_OPENERS = (
    (tiff_reading.is_tiff, tiff_reading.open_tiff),
    (heif.is_heif, heif.open_heif),
    (jpegxl.is_jpegxl, jpegxl.open_jpegxl),
)
SIGNATURE_LENGTH = 48
# The decoder's buffer, the mode conversion's, and the returned array.
DECODING_COPIES = 3


def open_image(path: Path, max_pixels: int = MAX_PIXELS, max_frames: int = MAX_FRAMES) -> ImageFile:
    """Read the header of the file at `path`. Its pages are decoded when they are iterated.

    Raises:
        InputError: If the file is unreadable, or exceeds `max_pixels` or `max_frames`.
    """
    with _decoding_context():
        file = _open_by_content(path, max_frames)
    check_frames(len(file.header.shapes), max_frames)
    check_pixels("input", file.header.shapes, max_pixels)
    return ImageFile(file.header, partial(_read_pages, file))


def read_header(path: Path, max_pixels: int = MAX_PIXELS, max_frames: int = MAX_FRAMES) -> Header:
    return open_image(path, max_pixels, max_frames).header


def read_image(
    path: Path, max_pixels: int = MAX_PIXELS, max_frames: int = MAX_FRAMES
) -> DecodedImage:
    """Decode every page or frame at `path` to a (height, width, channels) array.

    Raises:
        InputError: If the file is unreadable, or exceeds `max_pixels` or `max_frames`.
        OutOfMemoryError: If decoding would exceed the free host memory.
    """
    header, read_pages = open_image(path, max_pixels, max_frames)
    require_host_memory(sum(header.get_page_bytes()), "decoding the image")
    return DecodedImage(list(read_pages()), header.loop_count)


def read_pillow_image(path: Path, max_pixels: int = MAX_PIXELS) -> Image.Image:
    """Decode a file to an upright PIL image with its ICC profile.

    Raises:
        InputError: If the file is unreadable, or has contents that a PIL image cannot hold.
    """
    try:
        header, read_pages = open_image(path, max_pixels)
        page, notes = next(read_pages()), set(header.notes)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    dtype, is_gray = page.pixels.dtype, page.pixels.shape[2] == 1
    obstacles = {
        f"{len(header.shapes)} frames or pages": len(header.shapes) > 1,
        "data bands or nodata values": page.data_bands or page.nodata is not None,
        f"its channels in {dtype}": dtype != np.uint8
        and not (is_gray and dtype in (np.uint16, np.float32)),
    }
    for obstacle in (name for name, applies in obstacles.items() if applies):
        raise InputError(f"{path}: a PIL image cannot hold {obstacle}: use upscale_files")
    page = convert_color_tags(page, "a PIL image", notes)
    for note in sorted(notes):
        logger.warning("%s: %s", path, note)
    image = to_pillow_image(page.pixels)
    image.info["icc_profile"] = page.icc_profile
    return image


def detect_suffix(path: Path) -> str | None:
    """Return the usual suffix of the format of the file at `path`, or None if it is unreadable."""
    try:
        suffix = "." + read_header(path).format_name.lower()
    except InputError:
        return None
    return FORMATS[suffix].suffixes[0] if suffix in FORMATS else suffix


def _open_by_content(path: Path, max_frames: int) -> ImageFile:
    with path.open("rb") as file:
        prefix = file.read(SIGNATURE_LENGTH)
        for has_signature, open_file in OTHER_OPENERS:
            if has_signature(prefix):
                return open_file(path, max_frames)
        with Image.open(file, formats=PILLOW_FORMATS) as image:
            return PILLOW_OPENERS.get(str(image.format), open_with_pillow)(path, image)


def _read_pages(file: ImageFile) -> Iterator[Page]:
    require_host_memory(DECODING_COPIES * max(file.header.get_page_bytes()), "decoding the image")
    pages = file.read_pages()
    for _ in file.header.shapes:
        with _decoding_context():
            page = next(pages)
            if file.header.is_premultiplied:
                page = unpremultiply_page(page)
        yield page


@contextmanager
def _decoding_context() -> Iterator[None]:
    try:
        with relaxed_pillow_limits:
            yield
    except UnidentifiedImageError as error:
        raise InputError(
            "not a readable image: the format is unsupported, or the header is corrupt"
        ) from error
    except (InputError, MemoryError):
        raise
    except Exception as error:  # decoders raise many exception types for a corrupt file
        cause = getattr(error, "strerror", None) or get_first_line(getattr(error, "detail", error))
        raise InputError(f"cannot be read: {cause}") from error
