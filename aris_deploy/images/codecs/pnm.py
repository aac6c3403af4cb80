"""PBM, PGM and PPM. Pillow parses the header, but truncates color samples to 8 bits."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from aris_deploy.core.errors import InputError
from aris_deploy.core.resampling import Array
from aris_deploy.images.codecs.base import CheckedFile, EncoderInput
from aris_deploy.images.codecs.generic import create_still_reader, open_with_pillow
from aris_deploy.images.decoded import ImageFile, Page, expand_bit_depth


def open_pnm(path: Path, image: Image.Image) -> ImageFile:
    header, read_pages = open_with_pillow(path, image)
    decoder, _, offset, arguments = image.tile[0]  # type: ignore[attr-defined]
    if decoder == "raw" or image.mode == "1":
        return ImageFile(replace(header, format_name="PNM"), read_pages)
    shape, max_value = (image.height, image.width, len(image.getbands())), arguments[-1]

    def decode() -> Array:
        if decoder == "ppm_plain":
            lines = path.read_bytes()[offset:].splitlines()
            samples = np.array(b" ".join(line.partition(b"#")[0] for line in lines).split(), "u2")
        else:
            samples = np.fromfile(path, "u1" if max_value < 256 else ">u2", offset=offset)
        if len(samples) < (sample_count := np.prod(shape)):
            raise InputError(f"is truncated: expected {sample_count} samples, got {len(samples)}")
        return expand_bit_depth(samples[:sample_count].reshape(shape), max_value)

    header = replace(header, format_name="PNM", bytes_per_pixel=6)
    return ImageFile(header, create_still_reader(Page(None), 1, decode))


def encode_pnm(file: CheckedFile, source: EncoderInput) -> None:
    pixels = source.first_page.pixels
    (height, width, channels), max_value = pixels.shape, np.iinfo(pixels.dtype).max
    file.write(f"P{5 if channels == 1 else 6}\n{width} {height}\n{max_value}\n".encode())
    file.write(np.ascontiguousarray(pixels, pixels.dtype.newbyteorder(">")))
