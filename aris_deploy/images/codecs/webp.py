"""WebP."""

import os
import struct
from pathlib import Path
from typing import Any

from PIL import Image

from aris_deploy.images.codecs.base import CheckedFile, EncoderInput
from aris_deploy.images.codecs.generic import open_with_pillow
from aris_deploy.images.decoded import ImageFile
from aris_deploy.images.metadata.exif import encode_exif

RIFF_HEADER_LENGTH, FRAME_HEADER_LENGTH = 12, 16


def open_webp(path: Path, image: Image.Image) -> ImageFile:
    return open_with_pillow(path, image, is_lossless=not _has_lossy_frame(path))


def encode_webp(file: CheckedFile, source: EncoderInput) -> None:
    page, quality = source.first_page, source.quality
    # In lossless mode, `quality` and `method` select the effort.
    options: dict[str, Any] = (
        {"quality": quality} if quality else {"lossless": True, "quality": 20, "method": 1}
    )
    source.save_with_pillow(
        file,
        "WEBP",
        exact=True,  # keeps the colors under zero alpha
        icc_profile=page.icc_profile,
        exif=encode_exif(page.metadata.get_exif_with_resolution()),
        xmp=page.metadata.xmp,
        **options,
    )


def _has_lossy_frame(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(RIFF_HEADER_LENGTH)
        while len(chunk_header := file.read(8)) == 8:
            chunk_type, length = struct.unpack("<4sI", chunk_header)
            if chunk_type == b"VP8 ":
                return True
            # An animation frame contains further chunks.
            skipped = FRAME_HEADER_LENGTH if chunk_type == b"ANMF" else length + length % 2
            file.seek(skipped, os.SEEK_CUR)
    return False
