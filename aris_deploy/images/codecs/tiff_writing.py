"""Writing TIFF with tifffile."""

import os
import struct
from typing import Any

from PIL import TiffTags
from PIL.ExifTags import Base

from aris_deploy.images.codecs.base import CheckedFile, EncoderInput
from aris_deploy.images.codecs.tiff_reading import GDAL_NODATA_TAG
from aris_deploy.images.decoded import Page
from aris_deploy.images.metadata.exif import RESOLUTION_TAGS, Directory, Tag, to_rational

# Classic TIFF has 32-bit offsets, and the pixels may be incompressible.
MAX_CLASSIC_TIFF_BYTES = 2**32 - 2**26
# Later pages may have more channels or a wider dtype than the first.
MIXED_PAGE_BYTES_PER_PIXEL = 8


def encode_tiff(file: CheckedFile, source: EncoderInput) -> None:
    import tifffile

    first = source.first_page
    pixel_bytes = first.pixels[0, 0].nbytes
    if source.page_count > 1:
        pixel_bytes = max(pixel_bytes, MIXED_PAGE_BYTES_PER_PIXEL)
    is_bigtiff = source.pixel_count * pixel_bytes > MAX_CLASSIC_TIFF_BYTES
    # The tags are kept in their stored bytes. All pages come from one file, and share its order.
    byte_order = (first.metadata.geotiff or first.metadata.exif).byte_order
    children = []
    with tifffile.TiffWriter(file, bigtiff=is_bigtiff, byteorder=byte_order, ome=False) as writer:
        for page in source.iterate_pages():
            _write_page(writer, page, is_bigtiff)
            children.append(page.metadata.exif.children)
    if any(children):
        _append_directories(file, children, is_bigtiff)


def _write_page(writer: Any, page: Page, is_bigtiff: bool) -> None:
    pixels, metadata = page.pixels, page.metadata
    channels, color_count = pixels.shape[2], 3 if len(page.image_bands) > 2 else 1
    tags = metadata.exif.without(*RESOLUTION_TAGS).tags | metadata.geotiff.tags
    for code, tag_type, content in (
        (Base.XMLPacket, TiffTags.BYTE, metadata.xmp),
        (Base.IPTCNAA, TiffTags.UNDEFINED, metadata.iptc),
        (GDAL_NODATA_TAG, TiffTags.ASCII, b"" if page.nodata is None else b"%r\0" % page.nodata),
    ):
        if content:
            tags[code] = Tag(tag_type, content)
    for code in metadata.exif.children:
        # tifffile rejects pointer tags. The preceding code is unassigned, and sorts the same.
        tags[code - 1] = (
            Tag(TiffTags.LONG8, bytes(8)) if is_bigtiff else Tag(TiffTags.LONG, bytes(4))
        )
    description, software = (
        tags.pop(code).content.rstrip(b"\0") if code in tags else None
        for code in (Base.ImageDescription, Base.Software)
    )
    resolution = metadata.resolution
    writer.write(
        pixels[..., 0] if channels == 1 else pixels,
        photometric="rgb" if color_count == 3 else "minisblack",
        planarconfig="contig" if channels > 1 else None,
        extrasamples=[
            "unspecified" if band in page.data_bands else "unassalpha"
            for band in range(color_count, channels)
        ],
        iccprofile=page.icc_profile,
        compression="zlib",
        compressionargs={"level": 3},
        predictor=pixels.dtype.kind in "ui" and pixels.itemsize < 8,
        resolution=resolution and (to_rational(resolution.x), to_rational(resolution.y)),
        resolutionunit="inch" if resolution and resolution.is_per_inch else "none",
        description=description,
        software=software or False,
        extratags=[
            (int(code), tag.type, tag.value_count, tag.content, False) for code, tag in tags.items()
        ],
        metadata=None,
    )


def _append_directories(
    file: CheckedFile, children: list[dict[int, Directory]], is_bigtiff: bool
) -> None:
    """Append each page's EXIF and GPS directories, and turn the placeholder tags into pointers."""
    import tifffile

    file.seek(0)
    with tifffile.TiffFile(file) as written:
        patches = [
            (page.aspage().tags[code - 1].offset, code, directory)
            for page, directories in zip(written.pages, children, strict=True)
            for code, directory in directories.items()
        ]
    entry_format, tag_type = ("HHQQ", TiffTags.LONG8) if is_bigtiff else ("HHII", TiffTags.LONG)
    for entry_offset, code, directory in patches:
        file.write(bytes(file.seek(0, os.SEEK_END) % 2))
        offset = file.tell()
        file.write(directory.encode(offset, is_bigtiff))
        file.seek(entry_offset)
        file.write(struct.pack(directory.byte_order + entry_format, code, tag_type, 1, offset))
