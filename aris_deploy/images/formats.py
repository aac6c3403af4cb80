"""The capabilities and size limits of each output format, and the suffixes of the input formats."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from aris_deploy.core.errors import InputError
from aris_deploy.core.geometry import Shape


@dataclass(frozen=True)
class Format:
    name: str
    suffixes: tuple[str, ...]
    max_side_length: int = 2**31 - 1
    max_pixels: float = math.inf
    dtypes: tuple[str, ...] = ("uint8",)  # in increasing bit depth
    has_alpha: bool = True
    has_profile: bool = True
    has_animation: bool = False
    metadata: tuple[str, ...] = ()  # the fields of `Metadata` that it stores
    color_count: int | None = None  # None if it stores both gray and RGB


UNSIGNED_DTYPES = ("uint8", "uint16")
SIGNED_DTYPES = ("int8", "int16", "int32", "int64")
FLOAT_DTYPES = ("float16", "float32", "float64")
COMMON_METADATA = ("exif", "xmp", "resolution")

PNG = Format(
    "PNG",
    (".png", ".apng"),
    dtypes=UNSIGNED_DTYPES,
    has_animation=True,
    metadata=(*COMMON_METADATA, "iptc", "text"),
)
JPEG = Format(
    "JPEG",
    (".jpg", ".jpeg", ".jpe", ".jfif"),
    65500,
    has_alpha=False,
    metadata=(*COMMON_METADATA, "iptc", "text"),
)
TIFF = Format(
    "TIFF",
    (".tif", ".tiff"),
    dtypes=(*UNSIGNED_DTYPES, "uint32", "uint64", *SIGNED_DTYPES, *FLOAT_DTYPES),
    metadata=(*COMMON_METADATA, "iptc", "geotiff"),
)
WEBP = Format(
    "WEBP", (".webp",), 16383, has_animation=True, metadata=COMMON_METADATA, color_count=3
)
# Decoders built on libavif reject larger images.
AVIF = Format(
    "AVIF", (".avif",), 16384, dtypes=UNSIGNED_DTYPES, has_animation=True, metadata=COMMON_METADATA
)
BMP = Format(
    "BMP",
    (".bmp",),
    max_pixels=2**32 // 3,
    has_alpha=False,
    has_profile=False,
    metadata=("resolution",),
)
GIF = Format("GIF", (".gif",), 65535, has_profile=False, has_animation=True)
PNM = Format("PNM", (".pnm",), dtypes=UNSIGNED_DTYPES, has_alpha=False, has_profile=False)
PGM = replace(PNM, name="PGM", suffixes=(".pgm",), color_count=1)
PPM = replace(PNM, name="PPM", suffixes=(".ppm",), color_count=3)
FORMATS = {
    suffix: image_format
    for image_format in (PNG, JPEG, TIFF, WEBP, AVIF, BMP, GIF, PNM, PGM, PPM)
    for suffix in image_format.suffixes
}
READABLE_SUFFIXES = frozenset(FORMATS).union(
    (".avifs", ".heic", ".heif", ".hif", ".jxl", ".jp2", ".j2k", ".j2c", ".jpc", ".jpf", ".jpx"),
    (".pbm", ".pfm", ".tga", ".qoi", ".dds", ".ico", ".cur", ".icns", ".dib", ".mpo", ".psd"),
    (".pcx", ".dcx", ".sgi", ".ras", ".xbm", ".xpm", ".blp", ".msp", ".pcd", ".pxr", ".btf"),
    (".fli", ".flc", ".ftc", ".ftu"),
)
# Other raster formats. A directory run reports these files instead of skipping them.
UNSUPPORTED_SUFFIXES = frozenset().union(
    (".exr", ".hdr", ".pam", ".jxr", ".wdp", ".bpg", ".xcf", ".psb", ".ktx", ".ktx2", ".dpx"),
    (".fits", ".dcm", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".pef"),
)


def get_output_format(path: Path, shape: Shape = (1, 1)) -> Format:
    """Return the format for the suffix of `path`.

    Raises:
        InputError: If the suffix is unknown, or `shape` (height, width) is too large.
    """
    if (output_format := FORMATS.get(path.suffix.lower())) is None:
        raise InputError(f"cannot write {path}: the name must end in one of {', '.join(FORMATS)}")
    if max(shape) > output_format.max_side_length:
        raise InputError(
            f"cannot write {path}: {output_format.name} supports at most "
            f"{output_format.max_side_length} pixels per side, got {shape[1]}x{shape[0]}"
        )
    if math.prod(shape) > output_format.max_pixels:
        raise InputError(
            f"cannot write {path}: {output_format.name} supports at most 4 GiB "
            f"({output_format.max_pixels:,} pixels), got {shape[1]}x{shape[0]}"
        )
    return output_format
