"""PNG and animated PNG."""

import io
import struct
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from aris_deploy.core.errors import InputError
from aris_deploy.images import libvips
from aris_deploy.images.codecs.base import CheckedFile, EncoderInput
from aris_deploy.images.codecs.generic import (
    create_still_reader,
    extract_metadata,
    open_with_pillow,
)
from aris_deploy.images.decoded import GAIN_MAP_NOTE, ImageFile, Page
from aris_deploy.images.metadata.color import ColorTags
from aris_deploy.images.metadata.exif import PREFIX, encode_exif
from aris_deploy.images.metadata.iptc import unwrap_iptc, wrap_iptc
from aris_deploy.images.metadata.record import Metadata

SIGNATURE_LENGTH, HEADER_LENGTH = 8, 33
COMPRESSION_LEVEL = 3
METERS_PER_INCH = 0.0254
FIXED_POINT_SCALE = 100_000
TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
PARSED_CHUNKS = (*TEXT_CHUNKS, b"eXIf", b"pHYs")
XMP_KEYWORD = "XML:com.adobe.xmp"
# ImageMagick and ExifTool store binary metadata as hexadecimal text under such keywords.
RAW_PROFILE_PREFIX = "Raw profile type "


def open_png(path: Path, image: Image.Image) -> ImageFile:
    info, text, other_chunks = _read_chunks(path)
    metadata = _create_metadata(info, text)
    color_tags = ColorTags(
        other_chunks.get(b"cICP", b""), *map(image.info.get, ("srgb", "gamma", "chromaticity"))
    )
    notes = (GAIN_MAP_NOTE,) * (b"gmAP" in other_chunks)
    header, read_pages = open_with_pillow(path, image, metadata, color_tags, notes=notes)
    # Pillow truncates 16-bit color to 8 bits, and ignores the color key of 2-bit and 4-bit gray.
    raw_mode = str(image.tile[0].args)  # type: ignore[attr-defined]
    if ";16" not in raw_mode and not (raw_mode in ("L;2", "L;4") and image.has_transparency_data):
        return ImageFile(header, read_pages)
    if len(header.shapes) > 1:
        raise InputError(
            "animated PNG is not supported at 16 bits, or as 2-bit or 4-bit gray with a color key"
        )
    read_pages = create_still_reader(
        Page(None, image.info.get("icc_profile"), None, color_tags, metadata),
        metadata.get_orientation(),
        lambda: libvips.to_array(libvips.load_image(path, fail_on="error", unlimited=True)),
    )
    return ImageFile(replace(header, bytes_per_pixel=8), read_pages)


def encode_png(file: CheckedFile, source: EncoderInput) -> None:
    page = source.first_page
    chunks = _encode_chunks(page)
    # The encoder writes after a gap. Moving its header to the front leaves the gap for `chunks`.
    file.seek(len(chunks))
    if page.pixels.dtype == np.uint16:
        import imagecodecs

        file.write(imagecodecs.png_encode(np.ascontiguousarray(page.pixels), COMPRESSION_LEVEL))
    else:
        source.save_with_pillow(file, "PNG", compress_level=COMPRESSION_LEVEL)
    if chunks:
        file.seek(len(chunks))
        header = file.read(HEADER_LENGTH)
        file.seek(0)
        file.write(header + chunks)


def _read_chunks(path: Path) -> tuple[dict[Any, Any], list[tuple[str, str]], dict[bytes, bytes]]:
    """Read the metadata on both sides of the pixels, which Pillow does only by decoding them."""
    info, text, other_chunks = dict[Any, Any](), list[tuple[str, str]](), {}
    with path.open("rb") as file:
        file.seek(SIGNATURE_LENGTH)
        stream = PngImagePlugin.PngStream(file)
        while len(chunk_header := file.read(8)) == 8 and chunk_header[4:] != b"IEND":
            (length, chunk_type), start = struct.unpack(">I4s", chunk_header), file.tell()
            if chunk_type in PARSED_CHUNKS:
                stream.im_info, stream.im_text = {}, {}
                stream.call(chunk_type, start, length)
                text += stream.im_text.items()
                # A text chunk's keyword may equal one of Pillow's own keys.
                info |= {
                    key: value
                    for key, value in stream.im_info.items()
                    if not isinstance(value, str)
                }
            elif chunk_type in (b"cICP", b"gmAP") and length >= 4:
                other_chunks[chunk_type] = file.read(4)
            file.seek(start + length + 4)
    return info, text, other_chunks


def _create_metadata(info: dict[Any, Any], text: list[tuple[str, str]]) -> Metadata:
    profiles, plain_text = {}, []
    for keyword, value in text:
        if keyword.startswith(RAW_PROFILE_PREFIX):
            name, digits = keyword.removeprefix(RAW_PROFILE_PREFIX), "".join(value.split()[2:])
            try:
                profiles[name.lower()] = bytes.fromhex(digits)
            except ValueError:
                continue
        elif keyword == XMP_KEYWORD:
            profiles["xmp"] = value.encode()
        elif keyword != "exif":
            plain_text.append((keyword, value))
    exif = profiles.get("exif") or profiles.get("app1", b"").partition(PREFIX)[2]
    metadata = extract_metadata({"exif": exif, "xmp": profiles.get("xmp")} | info)
    iptc = unwrap_iptc(profiles.get("iptc") or profiles.get("8bim", b""))
    return replace(metadata, iptc=iptc, text=tuple(plain_text))


def _encode_chunks(page: Page) -> bytes:
    metadata, tags, info = page.metadata, page.color_tags, PngImagePlugin.PngInfo()
    if tags.cicp:
        info.add(b"cICP", tags.cicp)
    if page.icc_profile:
        info.add(b"iCCP", b"ICC Profile\0\0" + zlib.compress(page.icc_profile))
    elif tags.srgb_intent is not None:
        info.add(b"sRGB", bytes([tags.srgb_intent]))
    for chunk_type, values in (
        (b"gAMA", tags.gamma and [tags.gamma]),
        (b"cHRM", tags.chromaticity),
    ):
        if values:
            integers = [round(value * FIXED_POINT_SCALE) for value in values]
            info.add(chunk_type, struct.pack(f">{len(integers)}I", *integers))
    if resolution := metadata.resolution:
        factor = 1 / METERS_PER_INCH if resolution.is_per_inch else 10_000 / min(resolution[:2])
        density = (min(max(round(value * factor), 1), 2**31 - 1) for value in resolution[:2])
        info.add(b"pHYs", struct.pack(">IIB", *density, resolution.is_per_inch))
    if metadata.exif:
        info.add(b"eXIf", encode_exif(metadata.exif))
    if metadata.xmp:
        info.add_itxt(XMP_KEYWORD, metadata.xmp)
    if metadata.iptc:
        resource = wrap_iptc(metadata.iptc)
        info.add_text(f"{RAW_PROFILE_PREFIX}iptc", f"\niptc\n{len(resource):8}\n{resource.hex()}\n")
    for keyword, value in metadata.text:
        info.add_text(keyword, value)
    buffer = io.BytesIO()
    for chunk_type, content, _ in info.chunks:
        PngImagePlugin.putchunk(buffer, chunk_type, content)
    return buffer.getvalue()
