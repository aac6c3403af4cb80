"""Encoding image files."""

import io
import math
from collections.abc import Callable, Iterable
from pathlib import Path

from aris_deploy.core.errors import ArisError, get_first_line
from aris_deploy.images import formats
from aris_deploy.images.codecs import avif, bitmaps, gif, jpeg, png, pnm, tiff_writing, webp
from aris_deploy.images.codecs.base import DEFAULT_QUALITY, CheckedFile, EncoderInput
from aris_deploy.images.conversion import convert_for_format
from aris_deploy.images.decoded import DecodedImage, Header, Page
from aris_deploy.images.formats import Format, get_output_format
from aris_deploy.system.atomic import write_atomically

ENCODERS: dict[Format, Callable[[CheckedFile, EncoderInput], None]] = {
    formats.PNG: png.encode_png,
    formats.JPEG: jpeg.encode_jpeg,
    formats.TIFF: tiff_writing.encode_tiff,
    formats.WEBP: webp.encode_webp,
    formats.AVIF: avif.encode_avif,
    formats.BMP: bitmaps.encode_bmp,
    formats.GIF: gif.encode_gif,
    **dict.fromkeys((formats.PNM, formats.PGM, formats.PPM), pnm.encode_pnm),
}


def encode_pages(
    path: Path, header: Header, pages: Iterable[Page], quality: int | None, notes: set[str]
) -> None:
    """Encode `pages` one at a time, in the format for the suffix of `path`.

    Args:
        path: The file to create. After an error, it is incomplete.
        header: The pages' shapes and loop count, and whether their source is lossless.
        pages: Pages that `select_pages` and `select_samples` have accepted for the format.
        quality: 1 to 100, at which WebP and AVIF are lossless. None selects by the source.
        notes: Receives a note for each property of the image that the format cannot store.

    Raises:
        OSError: If writing or the encoder fails.
    """
    output_format = get_output_format(path, header.shapes[0])
    if quality is None and not header.is_lossless:
        quality = DEFAULT_QUALITY
    elif quality == 100 and output_format is not formats.JPEG:
        quality = None
    converted = (
        convert_for_format(page, output_format, header.is_animation, notes) for page in pages
    )
    counts = len(header.shapes), sum(map(math.prod, header.shapes)), header.loop_count
    source = EncoderInput(next(converted), converted, *counts, quality, notes)
    try:
        with CheckedFile(io.FileIO(str(path), "w+")) as file:
            ENCODERS[output_format](file, source)
    except (MemoryError, ArisError, OSError):
        raise
    except Exception as error:  # the encoders' errors have no narrower common base class
        raise OSError(get_first_line(getattr(error, "detail", None) or error)) from error


def write_image(path: Path, image: DecodedImage, quality: int | None = None) -> list[str]:
    """Encode `image` atomically, and return the notes of `encode_pages`."""
    shapes, notes = [page.pixels.shape[:2] for page in image.pages], set[str]()
    is_animation = image.pages[0].duration_ms is not None
    header = Header("", shapes, 0, is_animation=is_animation, loop_count=image.loop_count)
    with write_atomically(path) as temporary_path:
        encode_pages(temporary_path, header, image.pages, quality, notes)
    return sorted(notes)
