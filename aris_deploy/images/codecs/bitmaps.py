"""BMP, and the simple formats of which Pillow reads only a part."""

import os
import struct
from dataclasses import replace
from pathlib import Path
from typing import IO

from PIL import Image

from aris_deploy.images.codecs.base import CheckedFile, EncoderInput
from aris_deploy.images.codecs.generic import open_with_pillow
from aris_deploy.images.decoded import ImageFile, Page

DDS_CUBE_OR_VOLUME = 0x200 | 0x200000
DDS_ALPHA_MODE_MASK, DDS_PREMULTIPLIED = 0x7, 2
TGA_FOOTER = struct.Struct("<I4x18s")
TGA_SIGNATURE = b"TRUEVISION-XFILE.\0"
TGA_ALPHA_TYPE_OFFSET, TGA_PREMULTIPLIED = 494, b"\x04"


def open_dds(path: Path, image: Image.Image) -> ImageFile:
    with path.open("rb") as file:
        header = file.read(148).ljust(148, b"\0")
    four_cc, capabilities, array_size, flags = struct.unpack("<84x4s24xI24xII", header)
    has_layers = capabilities & DDS_CUBE_OR_VOLUME or (four_cc == b"DX10" and array_size > 1)
    notes = ("only the first layer of the DDS cube map, volume or array is read",)
    is_premultiplied = four_cc == b"DX10" and flags & DDS_ALPHA_MODE_MASK == DDS_PREMULTIPLIED
    return open_with_pillow(
        path, image, notes=notes if has_layers else (), is_premultiplied=is_premultiplied
    )


def open_tga(path: Path, image: Image.Image) -> ImageFile:
    """Without declared alpha bits, the fourth byte is padding, but some programs use it anyway."""
    with path.open("rb") as file:
        has_alpha_bits = file.read(18)[17] & 0x0F
        is_premultiplied = _read_tga_alpha_type(file) == TGA_PREMULTIPLIED
    header, read_pages = open_with_pillow(path, image, is_premultiplied=is_premultiplied)

    def drop_padding(page: Page) -> Page:
        is_padded = page.pixels.shape[2] == 4 and not (has_alpha_bits or page.pixels[..., 3].any())
        return replace(page, pixels=page.pixels[..., :3]) if is_padded else page

    return ImageFile(header, lambda: map(drop_padding, read_pages()))


def _read_tga_alpha_type(file: IO[bytes]) -> bytes | None:
    """The field is in the optional extension area of TGA 2.0."""
    file.seek(max(file.seek(0, os.SEEK_END) - TGA_FOOTER.size, 0))
    extension_offset, signature = TGA_FOOTER.unpack(file.read().rjust(TGA_FOOTER.size, b"\0"))
    if signature != TGA_SIGNATURE or not extension_offset:
        return None
    file.seek(extension_offset + TGA_ALPHA_TYPE_OFFSET)
    return file.read(1)


def open_sgi(path: Path, image: Image.Image) -> ImageFile:
    with path.open("rb") as file:
        bytes_per_sample = file.read(4)[3]
    notes = ("the 16-bit SGI samples are read at 8 bits",) * (bytes_per_sample > 1)
    return open_with_pillow(path, image, notes=notes)


def encode_bmp(file: CheckedFile, source: EncoderInput) -> None:
    resolution = source.first_page.metadata.resolution
    if resolution and not resolution.is_per_inch:
        source.notes.add("BMP cannot store a resolution without a unit")
    density = resolution[:2] if resolution and resolution.is_per_inch else (0, 0)
    source.save_with_pillow(file, "BMP", dpi=density)
