"""Resolving the `scale`, `size`, `fit` and `box` arguments to output grids and a region."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from numbers import Integral, Rational, Real

from aris_deploy.core.errors import InputError
from aris_deploy.core.geometry import AxisGrid, Region, SamplingGrid, Shape, round_half_up

MAX_SCALE = 1_000_000
PADDING_MODES = ("edge", "wrap")
ALPHA_MODES = ("transparency", "separate")


@dataclass(frozen=True)
class Target:
    """The full image's output grids, and the region of them to render."""

    grids: SamplingGrid
    region: Region

    @property
    def shape(self) -> Shape:
        return len(self.region[0]), len(self.region[1])


@dataclass(frozen=True)
class Request:
    """The arguments that describe a result. `Upscaler.__call__` documents them."""

    scale: float | None = None
    size: Sequence[int | None] | None = None
    box: Sequence[float] | None = None
    multiple: int = 1
    fit: Sequence[int] | None = None
    padding: str = PADDING_MODES[0]
    alpha: str = ALPHA_MODES[0]

    def __post_init__(self) -> None:
        for name, modes in (("padding", PADDING_MODES), ("alpha", ALPHA_MODES)):
            if (mode := getattr(self, name)) not in modes:
                raise InputError(f"{name} must be one of {', '.join(modes)}, got {mode!r}")

    @property
    def has_size(self) -> bool:
        return any(value is not None for value in (self.scale, self.size, self.fit))

    def resolve_target(self, source: Shape) -> Target:
        return resolve_target(source, self.scale, self.size, self.box, self.multiple, self.fit)


def resolve_target(
    source: Shape,
    scale: float | None = None,
    size: Sequence[int | None] | None = None,
    box: Sequence[float] | None = None,
    multiple: int = 1,
    fit: Sequence[int] | None = None,
) -> Target:
    """Validate a request and return its `Target`.

    Args:
        source: The input's (height, width).
        scale: The output pixels per input pixel. Exclusive with `size`.
        size: The output's (width, height), in Pillow's order. One of them may be None.
        box: (left, top, right, bottom) in input pixels. Default: the full image.
        multiple: The output's height and width are rounded to multiples of this.
        fit: The output's maximum (width, height). Exclusive with `scale` and `size`.
    """
    if sum(value is not None for value in (scale, size, fit)) != 1:
        raise InputError(
            "pass either a scale or a size or a fit, "
            f"got scale={scale!r}, size={size!r}, fit={fit!r}"
        )
    if not isinstance(multiple, Integral) or multiple < 1:
        raise InputError(f"multiple must be an integer of at least 1, got {multiple!r}")
    extents = _parse_box(source, box)
    if scale is not None and multiple == 1:
        factor = parse_scale(scale)
        rows, columns = (
            _resolve_axis_by_scale(source[axis], *extents[axis], factor) for axis in (0, 1)
        )
    else:
        box_lengths = [end - start for start, end in extents]
        if fit is not None:
            size = fit_size(box_lengths, fit, int(multiple))
        lengths = (
            [length * parse_scale(scale) for length in box_lengths]
            if size is None
            else _parse_size(size, box_lengths)
        )
        shape = [
            max(round_half_up(length / int(multiple)), 1) * int(multiple) for length in lengths
        ]
        rows, columns = (
            _resolve_axis_by_size(source[axis], *extents[axis], shape[axis]) for axis in (0, 1)
        )
    return Target((rows[0], columns[0]), (rows[1], columns[1]))


def parse_scale(scale: object) -> Fraction:
    """Validate `scale` and return it as an exact fraction."""
    factor = _to_fraction(scale)
    if factor is None:
        raise InputError(f"scale must be a finite number above 0, got {scale!r}")
    if not 0 < factor <= MAX_SCALE:
        raise InputError(f"scale must be above 0 and at most {MAX_SCALE}, got {scale!r}")
    return factor


def parse_input_size(size: Sequence[int], name: str = "input_size") -> Shape:
    """Validate a (width, height) and return it as (height, width)."""
    lengths = [int(length) for length in _to_list(size) if isinstance(length, Integral)]
    if len(_to_list(size)) != 2 or len(lengths) != 2 or min(lengths) < 1:
        raise InputError(f"{name} must be (width, height), each 1 pixel or more, got {size!r}")
    return lengths[1], lengths[0]


def fit_size(lengths: Sequence[Fraction], fit: Sequence[int], multiple: int) -> tuple[int, int]:
    """Return the largest (width, height) within `fit` with the aspect ratio of (height, width)."""
    limits = [length // multiple for length in parse_input_size(fit, "fit")]
    if min(limits) < 1:
        raise InputError(f"fit must be at least multiple={multiple} on each axis, got {fit!r}")
    ratio = min(limit / length for limit, length in zip(limits, lengths, strict=True))
    height, width = (max(round_half_up(length * ratio), 1) * multiple for length in lengths)
    return width, height


# Arithmetic on fractions takes as long as a GPU needs for a small image.
@lru_cache
def _resolve_axis_by_scale(
    length: int, start: Fraction, end: Fraction, scale: Fraction
) -> tuple[AxisGrid, range]:
    """Return the full output's grid, and a crop from the pixel nearest to `start`."""
    grid = AxisGrid.from_lengths(length, max(round_half_up(length * scale), 1))
    pixel_count = max(round_half_up((end - start) * scale), 1)
    first = min(round_half_up(start / grid.step), grid.length - pixel_count)
    return grid, range(first, first + pixel_count)


@lru_cache
def _resolve_axis_by_size(
    length: int, start: Fraction, end: Fraction, pixel_count: int
) -> tuple[AxisGrid, range]:
    """Map start..end exactly to `pixel_count` pixels of a grid extended to the image's edges."""
    step = (end - start) / pixel_count
    if step * MAX_SCALE < 1:
        raise InputError(f"size {pixel_count} implies a scale of more than {MAX_SCALE}")
    first = round_half_up(start / step)
    origin = start - first * step
    full_length = max(round_half_up((length - origin) / step), first + pixel_count)
    return AxisGrid(full_length, step, origin), range(first, first + pixel_count)


def _to_fraction(value: object) -> Fraction | None:
    """Convert via the decimal string, so that 10 * 1.15 is exactly 11.5. None if invalid."""
    if isinstance(value, bool) or not isinstance(value, Real):
        return None
    return Fraction(str(value)) if isinstance(value, Rational) or math.isfinite(value) else None


def _to_list(values: Sequence[object]) -> list[object]:
    try:
        return list(values)
    except TypeError:
        return []


def _parse_size(size: Sequence[int | None], box_lengths: list[Fraction]) -> list[Fraction]:
    """Return the output's height and width. An entry of None preserves the aspect ratio."""
    lengths = _to_list(size)[::-1]
    if len(lengths) != 2:
        raise InputError(f"size must be (width, height), got {size!r}")
    ratios = {}
    for axis, length in enumerate(lengths):
        if length is None:
            continue
        if not isinstance(length, Integral):
            raise InputError(f"size must contain integers or None, got {size!r}")
        if length < 1:
            raise InputError(f"size must be 1 pixel or more on each axis, got {size!r}")
        ratios[axis] = int(length) / box_lengths[axis]
    if not ratios:
        raise InputError(f"size must specify a width or a height, got {size!r}")
    return [box_lengths[axis] * ratios[axis if axis in ratios else 1 - axis] for axis in (0, 1)]


def _parse_box(source: Shape, box: Sequence[float] | None) -> list[tuple[Fraction, Fraction]]:
    """Return [(top, bottom), (left, right)]."""
    height, width = source
    if box is None:
        return [(Fraction(0), Fraction(length)) for length in source]
    values = _to_list(box)
    if len(values) != 4:
        raise InputError(f"box must be (left, top, right, bottom), got {box!r}")
    edges = [edge for edge in map(_to_fraction, values) if edge is not None]
    if len(edges) != 4:
        raise InputError(f"box must contain finite numbers, got {box!r}")
    left, top, right, bottom = edges
    if left >= right or top >= bottom:
        raise InputError(f"box must have left < right and top < bottom, got {box!r}")
    if left < 0 or top < 0 or right > width or bottom > height:
        raise InputError(f"box must be inside the {width}x{height} image, got {box!r}")
    return [(top, bottom), (left, right)]
