"""AVIF. Pillow handles only 8 bits, and has no lossless mode."""

import io
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, TiffTags
from PIL.ExifTags import Base

from aris_deploy.images import libvips
from aris_deploy.images.codecs.base import CheckedFile, EncoderInput
from aris_deploy.images.codecs.boxes import get_gain_map_notes
from aris_deploy.images.codecs.generic import (
    create_still_reader,
    extract_metadata,
    open_with_pillow,
)
from aris_deploy.images.decoded import ImageFile, Page, expand_bit_depth
from aris_deploy.images.metadata.color import ColorTags
from aris_deploy.images.metadata.exif import PREFIX, Directory, encode_exif, parse_exif

IDENTITY_MATRIX = 0  # RGB is stored without conversion, as lossless encoding requires
MAX_BIT_DEPTH = 12
SPEED = 8  # of 10. The default, 6, takes five times as long.
CODE_POINT_BOX = b"colrnclx"
MAX_EXIF_BYTES = 65533


def open_avif(path: Path, image: Image.Image) -> ImageFile:
    import imagecodecs

    content, profile = path.read_bytes(), image.info.get("icc_profile")
    info, metadata = imagecodecs.avif_info(content), extract_metadata(image.info)
    # Pillow reports the container's rotation as EXIF. That of XMP does not apply.
    orientation = int(metadata.exif.get_number(Base.Orientation, 1))
    if metadata.exif or metadata.xmp:
        exif = _read_stored_exif(path).with_number(Base.Orientation, TiffTags.SHORT, orientation)
        metadata = replace(metadata, exif=exif)
    tags = (
        ColorTags() if profile else ColorTags.from_code_points(info["primaries"], info["transfer"])
    )
    notes, bit_depth = get_gain_map_notes(content), info["bitspersample"]
    if bit_depth > 8 and info["frames"] > 1:
        notes += (f"the animation's {bit_depth}-bit frames are read at 8 bits",)
    header, read_pages = open_with_pillow(
        path, image, metadata, tags, is_lossless=info["matrix"] == IDENTITY_MATRIX, notes=notes
    )
    if bit_depth == 8 or header.is_animation:
        return ImageFile(header, read_pages)
    read_pages = create_still_reader(
        Page(None, profile, None, tags, metadata),
        metadata.get_orientation(),
        lambda: expand_bit_depth(imagecodecs.avif_decode(content), 2**bit_depth - 1),
    )
    return ImageFile(replace(header, bytes_per_pixel=8), read_pages)


def encode_avif(file: CheckedFile, source: EncoderInput) -> None:
    page, buffer = source.first_page, io.BytesIO()
    exif = encode_exif(page.metadata.get_exif_with_resolution())
    if source.page_count == 1 and (source.quality is None or page.pixels.dtype == np.uint16):
        buffer.write(_encode_with_libvips(source, exif))
    else:
        if source.quality is None:
            source.notes.add("animated AVIF is encoded at quality 100, which is not lossless")
        source.save_with_pillow(
            buffer,
            "AVIF",
            quality=source.quality or 100,
            subsampling="4:0:0" if page.pixels.shape[2] == 1 else "4:4:4",
            speed=SPEED,
            icc_profile=page.icc_profile,
            exif=exif,
            xmp=page.metadata.xmp,
        )
    content = bytearray(buffer.getbuffer())
    if cicp := page.color_tags.cicp:
        # Neither library sets the code points. Those of the container override the bitstream's.
        offset, end = 0, content.index(b"mdat")
        while (offset := content.find(CODE_POINT_BOX, offset + 1, end)) > 0:
            struct.pack_into(">HH", content, offset + len(CODE_POINT_BOX), *cicp[:2])
    file.write(content)


def _read_stored_exif(path: Path) -> Directory:
    """Pillow rewrites the block of a rotated image, and loses its non-ASCII text."""
    image = libvips.load_image(path, unlimited=True)
    return parse_exif(image.get("exif-data") if image.get_typeof("exif-data") else b"")


def _encode_with_libvips(source: EncoderInput, exif: bytes) -> bytes:
    import pyvips

    page, bit_depth = source.first_page, 8
    if page.pixels.dtype == np.uint16:
        source.notes.add(f"AVIF stores only {(bit_depth := MAX_BIT_DEPTH)} bits per sample")
    image, keep = libvips.from_array(page.pixels, page.icc_profile), pyvips.ForeignKeep.ICC
    if page.metadata.xmp:
        image.set_type(pyvips.GValue.blob_type, "xmp-data", page.metadata.xmp)
        keep |= pyvips.ForeignKeep.XMP
    if len(PREFIX + exif) > MAX_EXIF_BYTES:
        source.notes.add("lossless or 12-bit AVIF cannot store EXIF of more than 64 KiB")
    elif exif:
        # libvips writes only the tags that it has parsed into fields, which a loader does.
        Image.new("L", (1, 1)).save(carrier := io.BytesIO(), "JPEG", exif=PREFIX + exif)
        parsed = pyvips.Image.jpegload_buffer(carrier.getvalue())
        image = image.copy(xres=parsed.xres, yres=parsed.yres)
        for name in parsed.get_fields():
            if name.startswith(("exif-", "resolution-unit")):
                image.set_type(parsed.get_typeof(name), name, parsed.get(name))
        keep |= pyvips.ForeignKeep.EXIF
    quality = {"Q": source.quality} if source.quality else {"lossless": True}
    return image.heifsave_buffer(
        compression="av1",
        bitdepth=bit_depth,
        subsample_mode="off",
        effort=9 - SPEED,
        keep=keep,
        **quality,
    )
