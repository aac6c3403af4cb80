"""Conversion of PIL images and arrays to `ImageBatch`."""

from dataclasses import replace

import numpy as np
from PIL import Image, ImageOps

from aris_deploy.core.errors import InputError
from aris_deploy.core.resampling import Array
from aris_deploy.images.arrays import ImageBatch, from_array, get_array_library
from aris_deploy.images.libvips import convert_to_srgb

# The metadata that remains valid after resizing.
PRESERVED_INFO_KEYS = ("icc_profile", "exif")


def to_image_batch(image: object) -> ImageBatch:
    """Return an NHWC batch for a PIL image, or for an array that `from_array` accepts."""
    if isinstance(image, Image.Image):
        return _from_pillow(image)
    if get_array_library(image):
        return from_array(image)
    type_name = type(image).__name__
    raise InputError(f"image must be a PIL image or a NumPy, CuPy or torch array, got {type_name}")


def extract_pixels(image: Image.Image) -> tuple[Array, dict[str, bytes]]:
    """Return gray or RGB pixels (HW or HWC) with transparency as alpha, and their metadata."""
    info = {key: image.info[key] for key in PRESERVED_INFO_KEYS if image.info.get(key)}
    if image.mode.startswith("I"):
        pixels = np.asarray(image)
        if pixels.min() < 0 or pixels.max() > 65535:
            raise InputError(
                f"integer image values must be in 0..65535, got {pixels.min()}..{pixels.max()}"
            )
        return pixels.astype(np.uint16), info
    if image.mode == "F":
        return np.asarray(image), info
    if image.mode == "CMYK":
        profile = info.pop("icc_profile", None)
        return convert_to_srgb(np.asarray(image), profile, is_cmyk=True), info
    color_mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    mode = color_mode + "A" * image.has_transparency_data
    return np.asarray(image if image.mode == mode else image.convert(mode)), info


def to_pillow_image(pixels: Array) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _from_pillow(image: Image.Image) -> ImageBatch:
    # Apply the EXIF orientation and clear the tag, which saving would otherwise lose.
    pixels, info = extract_pixels(ImageOps.exif_transpose(image))
    batch = from_array(pixels)

    def restore(result: Array) -> Image.Image:
        output_image = Image.fromarray(batch.restore(result))
        output_image.info.update(info.items())
        return output_image

    return replace(batch, restore=restore)
