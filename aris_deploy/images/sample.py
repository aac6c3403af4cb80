"""Draw a small test image: `python -m aris_deploy.images.sample sample.png`."""

import argparse

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

SAMPLE_SIZE = (240, 160)
# Supersampling factor, for antialiased edges.
OVERSAMPLING = 8


def draw_sample(size: tuple[int, int] = SAMPLE_SIZE) -> Image.Image:
    """Return the RGB test image, resized to `size` (width, height)."""
    unit = OVERSAMPLING
    test_image = Image.new("RGB", (SAMPLE_SIZE[0] * unit, SAMPLE_SIZE[1] * unit), "#f2ecdf")
    draw = ImageDraw.Draw(test_image)
    for index, angle in enumerate(range(0, 360, 15)):
        color = ("#1f3a5f", "#e9b44c")[index % 2]
        draw.pieslice([10 * unit, 10 * unit, 100 * unit, 100 * unit], angle, angle + 15, color)
    for radius in range(6, 46, 6):
        draw.circle((180 * unit, 55 * unit), radius * unit, outline="#b23a48", width=2 * unit)
    for top, height, text in (
        (104, 24, "Any scale, x2.7"),
        (134, 13, "Sharp edges and small print"),
    ):
        draw.text((12 * unit, top * unit), text, "#20242b", ImageFont.load_default(height * unit))
    return test_image.resize(size, Image.Resampling.BICUBIC)


def draw_sample_planes(size: tuple[int, int]) -> NDArray[np.float32]:
    """Return the test image of `size` (width, height) as (3, height, width) floats in 0..1."""
    return np.asarray(draw_sample(size), np.float32).transpose(2, 0, 1) / np.float32(255)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output")
    draw_sample().save(parser.parse_args().output)
