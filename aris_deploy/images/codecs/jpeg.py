"""JPEG."""

import re
import struct
from pathlib import Path

from PIL import Image

from aris_deploy.images.codecs.base import DEFAULT_QUALITY, CheckedFile, EncoderInput
from aris_deploy.images.codecs.generic import extract_metadata, open_with_pillow
from aris_deploy.images.decoded import GAIN_MAP_NOTE, ImageFile
from aris_deploy.images.metadata.exif import PREFIX, encode_exif
from aris_deploy.images.metadata.iptc import wrap_iptc
from aris_deploy.images.metadata.record import COMMENT_KEYWORD

# Ultra HDR, ISO 21496-1, and Apple's.
GAIN_MAP_MARKER = re.compile(rb"hdr-gain-map|urn:iso:std:iso:ts:21496|HDRGainMap|aux:hdrgainmap")
MAX_SEGMENT_BYTES = 65533
MAX_DENSITY = 65535
APP1, APP13, COMMENT = 0xFFE1, 0xFFED, 0xFFFE


def open_jpeg(path: Path, image: Image.Image) -> ImageFile:
    info = dict(image.info)
    if not info.get("jfif_unit"):
        # Pillow reports 72 DPI, or the horizontal EXIF resolution for both axes.
        info |= {"dpi": (0, 0), "aspect": info.get("jfif_density", (0, 0))}
    metadata = extract_metadata(info)
    has_gain_map = GAIN_MAP_MARKER.search(path.read_bytes() if "mp" in info else metadata.xmp)
    notes = (GAIN_MAP_NOTE,) if has_gain_map else ()
    return open_with_pillow(path, image, metadata, is_lossless=False, notes=notes)


def encode_jpeg(file: CheckedFile, source: EncoderInput) -> None:
    page, metadata = source.first_page, source.first_page.metadata
    tags, density = metadata.exif, (0.0, 0.0)
    if resolution := metadata.resolution:
        # The JFIF header holds whole numbers per inch, so the exact values also go into EXIF.
        if resolution.is_per_inch and 1 <= min(resolution[:2]) <= max(resolution[:2]) < MAX_DENSITY:
            density = resolution[:2]
        if tags or resolution[:2] != tuple(map(round, density)):
            tags = metadata.get_exif_with_resolution()
    comments = [value for keyword, value in metadata.text if keyword == COMMENT_KEYWORD]
    if len(comments) < len(metadata.text):
        source.notes.add("JPEG cannot store PNG text other than a comment")
    segments = b""
    for name, marker, prefix, content in (
        ("EXIF", APP1, PREFIX, encode_exif(tags)),
        ("XMP", APP1, b"http://ns.adobe.com/xap/1.0/\0", metadata.xmp),
        ("IPTC", APP13, b"Photoshop 3.0\0", metadata.iptc and wrap_iptc(metadata.iptc)),
        ("a comment", COMMENT, b"", _encode_comment("\n".join(comments))),
    ):
        if (length := len(prefix) + len(content)) > MAX_SEGMENT_BYTES:
            source.notes.add(f"JPEG cannot store {name} of more than 64 KiB")
        elif content:
            segments += struct.pack(">HH", marker, length + 2) + prefix + content
    source.save_with_pillow(
        file,
        "JPEG",
        quality=source.quality or DEFAULT_QUALITY,
        subsampling="4:4:4",
        icc_profile=page.icc_profile,
        dpi=density,
        extra=segments,
    )


def _encode_comment(text: str) -> bytes:
    """Comments are read as Latin-1, which restores any bytes."""
    return text.encode("latin-1" if max(text, default="") <= "\xff" else "utf-8")
