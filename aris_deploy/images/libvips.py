"""Conversion to and from libvips images, and the operations that use them."""

from pathlib import Path
from typing import Any

import numpy as np

from aris_deploy.core.resampling import Array

PROFILE_FIELD = "icc-profile-data"


def load_image(path: Path, **options: object) -> Any:
    """Open `path` lazily, passing `options` to the libvips loader.

    It passes bytes because libvips parses options out of file names and caches files by name.
    """
    import pyvips

    source = pyvips.Source.new_from_memory(path.read_bytes())
    return pyvips.Image.new_from_source(source, "", access="sequential", **options)


def to_array(image: Any) -> Array:
    return image.numpy().reshape(image.height, image.width, image.bands)


def from_array(pixels: Array, profile: bytes | None = None, is_cmyk: bool = False) -> Any:
    """Return a libvips image of uint8 or uint16 `pixels`, whose fields may be set."""
    import pyvips

    names = ("srgb", "b-w") if pixels.dtype == np.uint8 else ("rgb16", "grey16")
    interpretation = "cmyk" if is_cmyk else names[pixels.shape[2] < 3]
    image = pyvips.Image.new_from_array(pixels, interpretation=interpretation).copy()
    if profile:
        image.set_type(pyvips.GValue.blob_type, PROFILE_FIELD, profile)
    return image


def convert_to_srgb(pixels: Array, profile: bytes | None, is_cmyk: bool = False) -> Array:
    """Convert the colors and keep later channels. Untagged CMYK uses libvips's press profile."""
    fallback = {"input_profile": "cmyk"} if is_cmyk else {}
    image = from_array(pixels, profile, is_cmyk)
    return to_array(
        image.icc_transform("srgb", embedded=True, depth=8 * pixels.itemsize, **fallback)
    )
