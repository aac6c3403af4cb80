"""All of a page's metadata, independent of its file format."""

import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from PIL import TiffTags
from PIL.ExifTags import Base

from aris_deploy.images.metadata import exif, xmp
from aris_deploy.images.metadata.exif import RESOLUTION_TAGS, Directory
from aris_deploy.images.metadata.geotiff import resize_geotiff
from aris_deploy.images.metadata.mapping import PixelMapping

METADATA_MODES = ("safe", "all", "none")
COMMENT_KEYWORD = "Comment"  # also holds the comment of a JPEG or a GIF
NO_UNIT, INCH_UNIT, CENTIMETER_UNIT = 1, 2, 3
# ImageMagick copies EXIF tags and thumbnail properties to PNG text, as in exif:GPSLatitude.
STALE_KEYWORD = re.compile(
    r"exif:(thumbnail|Orientation|Pixel.Dimension|(Exif)?Image(Width|Length)|.Resolution)|Thumb::"
)


class Resolution(NamedTuple):
    x: float
    y: float
    is_per_inch: bool = True  # otherwise the unit is unknown, and only the ratio has a meaning


@dataclass(frozen=True)
class Metadata:
    exif: Directory = field(default_factory=Directory)
    xmp: bytes = b""
    iptc: bytes = b""
    text: tuple[tuple[str, str], ...] = ()  # (keyword, value)
    resolution: Resolution | None = None
    geotiff: Directory = field(default_factory=Directory)

    def get_orientation(self) -> int:
        stored = self.exif.get_number(Base.Orientation) or xmp.get_orientation(self.xmp)
        return int(stored) if stored in range(1, 9) else 1

    def swap_axes(self) -> "Metadata":
        resolution = self.resolution
        return replace(
            self,
            exif=exif.swap_axes(self.exif),
            xmp=xmp.swap_axes(self.xmp),
            resolution=resolution and resolution._replace(x=resolution.y, y=resolution.x),
        )

    def get_exif_with_resolution(self) -> Directory:
        """Return the EXIF tags for a format that has no other field for the resolution."""
        if (resolution := self.resolution) is None:
            return self.exif
        unit = INCH_UNIT if resolution.is_per_inch else NO_UNIT
        return (
            self.exif.with_number(Base.XResolution, TiffTags.RATIONAL, resolution.x)
            .with_number(Base.YResolution, TiffTags.RATIONAL, resolution.y)
            .with_number(Base.ResolutionUnit, TiffTags.SHORT, unit)
        )


def get_exif_resolution(directory: Directory) -> Resolution | None:
    x, y, unit = map(directory.get_number, RESOLUTION_TAGS)
    if not (x > 0 and y > 0):
        return None
    factor = 2.54 if unit == CENTIMETER_UNIT else 1
    return Resolution(x * factor, y * factor, unit != NO_UNIT)


def resize_metadata(
    metadata: Metadata, mapping: PixelMapping, mode: str, notes: set[str]
) -> Metadata:
    """Return the metadata that `mode` keeps, corrected for `mapping`. Add losses to `notes`."""
    if resolution := metadata.resolution:
        resolution = resolution._replace(
            x=resolution.x / mapping.step[0], y=resolution.y / mapping.step[1]
        )
    if mode == "none":
        # Without its resolution, an image with non-square pixels would be displayed distorted.
        is_square = not metadata.resolution or metadata.resolution.x == metadata.resolution.y
        return Metadata(resolution=None if is_square else resolution)
    keep_private = mode == "all"
    packet = metadata.xmp and xmp.resize_xmp(metadata.xmp, mapping, keep_private)
    if packet is None:
        notes.add("the XMP packet is malformed, so it is dropped")
    if b"HasExtendedXMP" in metadata.xmp:
        notes.add("the extended part of the XMP packet is dropped")
    tags = metadata.exif if keep_private else exif.remove_private_tags(metadata.exif)
    text = tuple(
        (keyword, value)
        for keyword, value in metadata.text
        if not STALE_KEYWORD.match(keyword)
        and (keep_private or not xmp.PRIVATE_NAME.search(keyword))
    )
    geotiff = resize_geotiff(metadata.geotiff, mapping) if metadata.geotiff else metadata.geotiff
    return Metadata(
        exif.resize_exif(tags, mapping), packet or b"", metadata.iptc, text, resolution, geotiff
    )
