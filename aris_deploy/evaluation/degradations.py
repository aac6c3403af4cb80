"""Low-resolution inputs as people really have them, made with Pillow."""

import io
import re
from functools import partial

import numpy as np
from PIL import Image

from aris_deploy.core.errors import InputError
from aris_deploy.evaluation.protocol import Pixels, Resize

Size = tuple[int, int]
DEGRADATION_SYNTAX = "box, nearest, aliased, jpeg:QUALITY, webp:QUALITY or noise:SIGMA"


def resize(image: Pixels, /, *, size: Size, method: Image.Resampling) -> Pixels:
    return np.asarray(Image.fromarray(image).resize(size, method))


def resize_without_antialiasing(image: Pixels, /, *, size: Size) -> Pixels:
    """Sample bilinearly, as `cv2.resize` does by default."""
    source = Image.fromarray(image)
    extent = 0, 0, *source.size
    return np.asarray(
        source.transform(size, Image.Transform.EXTENT, extent, Image.Resampling.BILINEAR)
    )


def compress(image: Pixels, /, *, size: Size, file_format: str, quality: int) -> Pixels:
    downsampled = Image.fromarray(image).resize(size, Image.Resampling.BICUBIC)
    downsampled.save(file := io.BytesIO(), file_format, quality=quality)
    return np.asarray(Image.open(file))


def add_noise(image: Pixels, /, *, size: Size, sigma: int) -> Pixels:
    clean = resize(image, size=size, method=Image.Resampling.BICUBIC)
    return np.random.default_rng(0).normal(clean, sigma).round().clip(0, 255).astype(np.uint8)


def parse_degradation(text: str) -> Resize:
    """Return the function that makes inputs as `text` says, in `DEGRADATION_SYNTAX`."""
    if text == "aliased":
        return resize_without_antialiasing
    if text in ("box", "nearest"):
        return partial(resize, method=Image.Resampling[text.upper()])
    match = re.fullmatch(r"(jpeg|webp|noise):(100|[1-9][0-9]?)", text)
    if not match:
        raise InputError(
            f"degradation must be {DEGRADATION_SYNTAX}, with a number in 1..100, got {text!r}"
        )
    if match[1] == "noise":
        return partial(add_noise, sigma=int(match[2]))
    return partial(compress, file_format=match[1], quality=int(match[2]))
