"""Reading JPEG 2000. Pillow truncates its color images to 8 bits."""

import io
import struct
from dataclasses import replace
from pathlib import Path

from PIL import Image

from aris_deploy.core.resampling import Array
from aris_deploy.images.codecs.boxes import iterate_boxes
from aris_deploy.images.codecs.generic import create_still_reader, extract_metadata
from aris_deploy.images.decoded import Header, ImageFile, Page, expand_bit_depth
from aris_deploy.images.libvips import convert_to_srgb
from aris_deploy.images.metadata.exif import read_directory
from aris_deploy.images.metadata.geotiff import select_geotiff_tags

EXIF_UUID = b"JpgTiffExif->JP2"
XMP_UUID = bytes.fromhex("be7acfcb97a942e89c71999491e3afac")
GEOTIFF_UUID = bytes.fromhex("b14bf8bd083d4b43a5ae8cd7d5a6ce03")
PREMULTIPLIED_OPACITY = 2


def open_jpeg2000(path: Path, image: Image.Image) -> ImageFile:
    import imagecodecs

    content = path.read_bytes()
    info, is_cmyk = imagecodecs.jpeg2k_info(content), image.mode == "CMYK"
    is_palette = image.mode in ("P", "PA")
    boxes = {
        bytes(payload[:16]): bytes(payload[16:])
        for box_type, payload in iterate_boxes(content)
        if box_type == b"uuid"
    }
    metadata = extract_metadata(
        {
            "dpi": image.info.get("dpi", (0, 0)),
            "exif": boxes.get(EXIF_UUID),
            "xmp": boxes.get(XMP_UUID),
        }
    )
    if geotiff := boxes.get(GEOTIFF_UUID):
        metadata = replace(
            metadata, geotiff=select_geotiff_tags(read_directory(io.BytesIO(geotiff)))
        )

    def decode() -> Array:
        pixels = imagecodecs.jpeg2k_decode(content, planar=False)
        if pixels.dtype.kind == "u" and pixels.itemsize <= 2 and not is_palette:
            pixels = expand_bit_depth(pixels, 2 ** info["bitspersample"] - 1)
        return convert_to_srgb(pixels, info["iccprofile"], is_cmyk=True) if is_cmyk else pixels

    template = Page(None, None if is_cmyk else info["iccprofile"], metadata=metadata)
    shapes, bytes_per_pixel = [(image.height, image.width)], 4 * info["dtype"].itemsize
    is_premultiplied = PREMULTIPLIED_OPACITY in _read_channel_types(content)
    header = Header(
        "JPEG2000", shapes, bytes_per_pixel, info["reversible"], is_premultiplied=is_premultiplied
    )
    return ImageFile(header, create_still_reader(template, 1, decode))


def _read_channel_types(content: bytes) -> list[int]:
    header = bytes(dict(iterate_boxes(content)).get(b"jp2h", b""))
    definitions = dict(iterate_boxes(header)).get(b"cdef", b"")
    return [channel_type for (channel_type,) in struct.iter_unpack(">2xH2x", definitions[2:])]
