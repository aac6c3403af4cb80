"""Synthetic images of content that is rare in photographs: text, line art, patterns, interfaces."""

import string
from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFont

from aris_deploy.evaluation.protocol import Pixels

IMAGE_SIZE = 384
# Supersampling factor, for antialiased edges.
OVERSAMPLING = 3
CANVAS_SIZE = IMAGE_SIZE * OVERSAMPLING
LETTERS = list(string.ascii_lowercase * 3 + string.ascii_uppercase + string.digits + " " * 20)
Color = tuple[int, ...]


def _sample_color(rng: Generator, min_level: int = 0, max_level: int = 255) -> Color:
    tint = rng.normal(0, rng.choice([4, 25, 60]), 3)
    return tuple(int(value) for value in np.clip(rng.uniform(min_level, max_level) + tint, 0, 255))


def _create_canvas(rng: Generator) -> tuple[Image.Image, Color]:
    """Return a canvas filled with a background color, and a contrasting foreground color."""
    light, dark = _sample_color(rng, 160, 270), _sample_color(rng, -15, 110)
    background, foreground = (light, dark) if rng.random() < 0.65 else (dark, light)
    return Image.new("RGB", (CANVAS_SIZE, CANVAS_SIZE), background), foreground


def _apply_perspective(canvas: Image.Image, rng: Generator) -> Image.Image:
    corners = np.array([[0, 0], [0, 1], [1, 1], [1, 0]])
    quad = np.abs(corners - rng.uniform(0, 0.3, (4, 2))) * CANVAS_SIZE
    return canvas.transform(
        canvas.size, Image.Transform.QUAD, quad.ravel().tolist(), Image.Resampling.BILINEAR
    )


def _draw_text(rng: Generator) -> Image.Image:
    canvas, foreground = _create_canvas(rng)
    top = 0
    while top < CANVAS_SIZE:
        height = int(OVERSAMPLING * 10 * 6 ** rng.random())
        ImageDraw.Draw(canvas).text(
            (0, top),
            "".join(rng.choice(LETTERS, 3 * CANVAS_SIZE // height)),
            foreground,
            ImageFont.load_default(height),
            stroke_width=float(rng.choice([0, 0, height / 40])),
        )
        top += int(1.15 * height)
    return _apply_perspective(canvas, rng) if rng.random() < 0.4 else canvas


def _draw_line_art(rng: Generator) -> Image.Image:
    canvas, foreground = _create_canvas(rng)
    draw = ImageDraw.Draw(canvas)
    for radius in np.geomspace(CANVAS_SIZE / 3, CANVAS_SIZE / 40, 90):
        center, width = rng.uniform(0, CANVAS_SIZE, 2), int(rng.integers(2, 16))
        fill = _sample_color(rng) if rng.random() < 0.5 else None
        if rng.random() < 0.5:
            semi_axes = radius * rng.uniform(0.4, 1, 2)
            draw.ellipse([*(center - semi_axes), *(center + semi_axes)], fill, foreground, width)
        else:
            points = (center + rng.normal(0, radius, (3, 2))).ravel().tolist()
            draw.polygon(points, fill)
            draw.line(points, foreground, width)
    return canvas


def _draw_pattern(rng: Generator) -> Image.Image:
    """Fill each quadrant with a tiled random cell, which resembles stripes or bricks."""
    canvas, _ = _create_canvas(rng)
    for box in np.array([[0, 0], [0, 1], [1, 0], [1, 1]]) * CANVAS_SIZE // 2:
        size = (OVERSAMPLING * 5 * 10 ** rng.random(2)).astype(int)
        cell = Image.new("RGB", tuple(size), _sample_color(rng))
        for _ in range(rng.integers(1, 4)):
            (left, top), (right, bottom) = np.sort(rng.uniform(-0.3, 1.3, (2, 2)), 0) * size
            ImageDraw.Draw(cell).rectangle([left, top, right, bottom], _sample_color(rng))
        tiled_image = Image.fromarray(
            np.tile(np.asarray(cell), (*(CANVAS_SIZE // size[::-1] + 1), 1))[
                :CANVAS_SIZE, :CANVAS_SIZE
            ]
        )
        tiled_image = tiled_image.rotate(
            float(rng.choice([0, rng.uniform(0, 90)])), Image.Resampling.BILINEAR
        )
        canvas.paste(
            tiled_image.crop((CANVAS_SIZE // 4,) * 2 + (3 * CANVAS_SIZE // 4,) * 2),
            (int(box[0]), int(box[1])),
        )
    return _apply_perspective(canvas, rng)


def _draw_interface(rng: Generator) -> Image.Image:
    """Draw labeled boxes, lines and circles on a pixel grid, as in a screenshot."""
    canvas, foreground = _create_canvas(rng)
    draw, unit = ImageDraw.Draw(canvas), OVERSAMPLING * int(rng.choice([1, 2, 2, 3, 4]))
    fill_levels = (170, 280) if sum(foreground) < 3 * 128 else (-25, 100)
    for _ in range(900 // unit**2 + 25):
        left, top = (rng.integers(-20, CANVAS_SIZE // unit, 2) * unit).tolist()
        width, height = (rng.integers(10, (90, 30)) * unit).tolist()
        stroke, kind = unit * int(rng.choice([1, 1, 1, 2])), rng.random()
        if kind < 0.15:
            end = left + width, top + height * int(rng.choice([-2, -1, 0, 1, 3]))
            draw.line([(left, top), end], foreground, stroke)
        elif kind < 0.25:
            draw.ellipse([left, top, left + 2 * height, top + 2 * height], None, foreground, stroke)
        else:
            draw.rounded_rectangle(
                [left, top, left + width - 1, top + height - 1],
                unit * int(rng.choice([0, 0, 2, 4])),
                _sample_color(rng, *fill_levels),
                foreground if kind < 0.6 else None,
                stroke,
            )
            font = ImageFont.load_default(unit * int(rng.integers(8, 17)))
            label = "".join(rng.choice(LETTERS, width // unit // 6))
            draw.text((left + 3 * unit, top + unit), label, foreground, font)
    return canvas


IMAGE_GENERATORS: dict[str, Callable[[Generator], Image.Image]] = {
    "text": _draw_text,
    "line art": _draw_line_art,
    "patterns": _draw_pattern,
    "interfaces": _draw_interface,
}


def draw_synthetic_image(kind: str, seed: int) -> Pixels:
    """Return the (IMAGE_SIZE, IMAGE_SIZE, 3) uint8 image for `seed` and a `kind` of generator."""
    canvas = IMAGE_GENERATORS[kind](np.random.default_rng(seed))
    return np.asarray(canvas.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BICUBIC))
