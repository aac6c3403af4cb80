"""The position of a result on its source image."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PixelMapping:
    """Pairs are ordered (x, y), as in every metadata standard."""

    size: tuple[int, int]  # of the result
    origin: tuple[float, float]  # the result's top left corner, in source pixels
    step: tuple[float, float]  # source pixels per result pixel
