"""EXIF and TIFF directories.

Values stay in their stored bytes: Pillow's `Exif` would replace non-ASCII text and guess types.
"""

import io
import struct
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import IO, Literal, NamedTuple

from PIL import TiffTags
from PIL.ExifTags import IFD, TAGS, Base

from aris_deploy.images.metadata.mapping import PixelMapping

ByteOrder = Literal["<", ">"]

PREFIX = b"Exif\0\0"
POINTER_TAGS = (IFD.Exif, IFD.GPSInfo, IFD.Interop)
# `struct` formats by TIFF type. A rational is two integers.
TYPE_FORMATS = dict(enumerate("B B H I 2I b B h i 2i f d I".split(), 1)) | {16: "Q", 18: "Q"}  # noqa: SIM905
RESOLUTION_TAGS = (Base.XResolution, Base.YResolution, Base.ResolutionUnit)
# The first directory's other tags describe the encoding, or are private and may hold offsets.
DESCRIPTIVE_TAGS = frozenset(
    Base[name]
    for name in (
        *("DocumentName", "ImageDescription", "Make", "Model", "PageName", "PageNumber"),
        *("Software", "DateTime", "Artist", "HostComputer", "Copyright", "ProcessingSoftware"),
        *("Rating", "RatingPercent", "XPTitle", "XPComment", "XPAuthor", "XPKeywords", "XPSubject"),
        *("WhitePoint", "PrimaryChromaticities", "CameraSerialNumber", "UniqueCameraModel"),
        *("DateTimeOriginal", "ExifOffset", "GPSInfo", "Orientation"),
    )
).union(RESOLUTION_TAGS)
STALE_TAGS = (Base.SubjectLocation, 0xA214, Base.CompressedBitsPerPixel)
AXIS_TAG_PAIRS = (
    (Base.XResolution, Base.YResolution),
    (Base.FocalPlaneXResolution, Base.FocalPlaneYResolution),
)
SIZE_TAGS = (Base.ExifImageWidth, Base.ExifImageHeight)


class Tag(NamedTuple):
    type: int
    content: bytes

    @property
    def value_count(self) -> int:
        return len(self.content) // struct.calcsize("<" + TYPE_FORMATS[self.type])


@dataclass(frozen=True)
class Directory:
    byte_order: ByteOrder = "<"
    tags: dict[int, Tag] = field(default_factory=dict)
    children: dict[int, "Directory"] = field(default_factory=dict)  # by pointer tag

    def __bool__(self) -> bool:
        return bool(self.tags or self.children)

    def get_numbers(self, code: int) -> list[float]:
        if (tag := self.tags.get(code)) is None:
            return []
        entries = struct.iter_unpack(self.byte_order + TYPE_FORMATS[tag.type], tag.content)
        return [
            entry[0] if len(entry) == 1 else entry[0] / entry[1] if entry[1] else 0
            for entry in entries
        ]

    def get_number(self, code: int, default: float = 0) -> float:
        return next(iter(self.get_numbers(code)), default)

    def get_bytes(self, code: int) -> bytes:
        return self.tags[code].content if code in self.tags else b""

    def with_number(self, code: int, tag_type: int, value: float) -> "Directory":
        fields = to_rational(value) if tag_type == TiffTags.RATIONAL else (value,)
        tag = Tag(tag_type, struct.pack(self.byte_order + TYPE_FORMATS[tag_type], *fields))
        return replace(self, tags=self.tags | {code: tag})

    def without(self, *codes: int) -> "Directory":
        return Directory(
            self.byte_order,
            {code: tag for code, tag in self.tags.items() if code not in codes},
            {code: child for code, child in self.children.items() if code not in codes},
        )

    def encode(self, offset: int, is_bigtiff: bool = False) -> bytes:
        """Return the directory and its children, for storage at the even file `offset`."""
        count_format, word = _get_field_formats(is_bigtiff)
        order, word_size = self.byte_order, struct.calcsize("<" + word)
        codes = sorted([*self.tags, *self.children])
        table, values = struct.pack(order + count_format, len(codes)), b""
        start = offset + len(table) + len(codes) * (4 + 2 * word_size) + word_size
        for code in codes:
            pointer = struct.pack(order + word, start + len(values))
            if code in self.children:
                tag = Tag(TiffTags.LONG8 if is_bigtiff else TiffTags.LONG, pointer)
                values += self.children[code].encode(start + len(values), is_bigtiff)
            elif len((tag := self.tags[code]).content) > word_size:
                values += tag.content + bytes(len(tag.content) % 2)
            else:
                pointer = tag.content.ljust(word_size, b"\0")
            table += struct.pack(f"{order}HH{word}", code, tag.type, tag.value_count) + pointer
        return table + bytes(word_size) + values


def _get_field_formats(is_bigtiff: bool) -> tuple[str, str]:
    """Return the `struct` formats of a directory's entry count, and of an offset."""
    return ("Q", "Q") if is_bigtiff else ("H", "I")


def to_rational(value: float) -> tuple[int, int]:
    fraction = Fraction(min(value, 2**31)).limit_denominator(int(2**31 / max(value, 1)) or 1)
    return fraction.numerator, fraction.denominator


def read_directory(file: IO[bytes], offset: int | None = None, parent: int = 0) -> Directory:
    """Read the directory at `offset` (default: the first) of a file in the TIFF structure."""
    file_size, _ = file.seek(0, io.SEEK_END), file.seek(0)
    header = file.read(16)
    order: ByteOrder = "<" if header.startswith(b"II") else ">"
    count_format, word = _get_field_formats(is_bigtiff=b"+" in header[2:4])
    entry, pointer_field = struct.Struct(f"{order}HH{word}{word}"), struct.Struct(order + word)
    if offset is None:
        (offset,) = pointer_field.unpack_from(header, pointer_field.size)
    file.seek(min(offset, file_size))
    count_bytes = file.read(struct.calcsize(order + count_format))
    entry_count = int.from_bytes(count_bytes, "little" if order == "<" else "big")
    table, tags, remaining_bytes = (
        file.read(min(entry_count * entry.size, file_size)),
        {},
        file_size,
    )
    for end in range(entry.size, len(table) + 1, entry.size):
        code, tag_type, count, position = entry.unpack_from(table, end - entry.size)
        length = count * struct.calcsize("<" + TYPE_FORMATS.get(tag_type, ""))
        if 0 < length <= pointer_field.size:
            tags[code] = Tag(tag_type, table[end - pointer_field.size : end][:length])
        elif 0 < length <= min(file_size - position, remaining_bytes):  # corrupt tags are skipped
            file.seek(position)
            tags[code], remaining_bytes = Tag(tag_type, file.read(length)), remaining_bytes - length
    directory = Directory(order, tags)
    child_codes = {0: (IFD.Exif, IFD.GPSInfo), IFD.Exif: (IFD.Interop,)}.get(parent, ())
    children = {
        int(code): read_directory(file, int(pointer), code)
        for code in child_codes
        if (pointer := directory.get_number(code)) > 0
    }
    return replace(directory.without(*POINTER_TAGS), children=children)


def parse_exif(content: bytes) -> Directory:
    """Return an EXIF block's descriptive tags, without its thumbnail. Empty if it is corrupt."""
    try:
        file = io.BytesIO(bytes(content).removeprefix(PREFIX).removeprefix(PREFIX))
        return select_descriptive_tags(read_directory(file))
    except struct.error:
        return Directory()


def select_descriptive_tags(directory: Directory) -> Directory:
    return directory.without(*set(directory.tags) - DESCRIPTIVE_TAGS)


def encode_exif(directory: Directory) -> bytes:
    """Return an EXIF block without `PREFIX`, or nothing for an empty directory."""
    header = b"II*\0\x08\0\0\0" if directory.byte_order == "<" else b"MM\0*\0\0\0\x08"
    return header + directory.encode(len(header)) if directory else b""


def remove_private_tags(directory: Directory) -> Directory:
    """Remove the location, serial numbers and maker notes, and unknown tags that may hold them."""
    private = [code for code in directory.tags if code not in TAGS or "SerialNumber" in TAGS[code]]
    directory = directory.without(IFD.GPSInfo, Base.MakerNote, *private)
    children = {
        code: remove_private_tags(child) if code == IFD.Exif else child
        for code, child in directory.children.items()
    }
    return replace(directory, children=children)


def swap_axes(directory: Directory) -> Directory:
    swapped: dict[int, int] = {
        source: target for pair in AXIS_TAG_PAIRS for source, target in (pair, pair[::-1])
    }
    return Directory(
        directory.byte_order,
        {swapped.get(code, code): tag for code, tag in directory.tags.items()},
        {code: swap_axes(child) for code, child in directory.children.items()},
    )


def resize_exif(directory: Directory, mapping: PixelMapping) -> Directory:
    """Correct the dimensions and resolutions, and remove the tags that no longer apply."""
    directory = directory.without(Base.Orientation, *STALE_TAGS)
    for axis in (0, 1):
        if SIZE_TAGS[axis] in directory.tags:
            directory = directory.with_number(SIZE_TAGS[axis], TiffTags.LONG, mapping.size[axis])
        for code in (pair[axis] for pair in AXIS_TAG_PAIRS):
            if (density := directory.get_number(code)) > 0:
                density /= mapping.step[axis]
                directory = directory.with_number(code, TiffTags.RATIONAL, density)
    children = {code: resize_exif(child, mapping) for code, child in directory.children.items()}
    return replace(directory, children=children)
