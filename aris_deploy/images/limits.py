"""Limits on image size. Both defaults are far above the output of cameras and scanners."""

import math
from collections.abc import Sequence

from aris_deploy.core.errors import InputError
from aris_deploy.core.geometry import Shape

MAX_PIXELS = 4_000_000_000
MAX_FRAMES = 10_000


def check_pixels(name: str, shapes: Sequence[Shape], limit: int) -> None:
    """Raise InputError if `shapes`, each (height, width), total more than `limit` pixels."""
    if (pixel_count := sum(map(math.prod, shapes))) > limit:
        height, width = shapes[0]
        frame_suffix = f" in {len(shapes)} frames" * (len(shapes) > 1)
        raise InputError(
            f"the {name}, {width}x{height}{frame_suffix}, has {pixel_count:,} pixels: "
            f"the limit is {limit:,} (--max-pixels)"
        )


def check_frames(frame_count: int, limit: int) -> None:
    if frame_count > limit:
        raise InputError(f"has {frame_count:,} frames: the limit is {limit:,} (--max-frames)")
