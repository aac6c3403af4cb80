"""An engine's optimization profile, and the check of its maximum tensor size."""

import bisect
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from aris_deploy.core.errors import InputError
from aris_deploy.core.geometry import Shape, format_shape
from aris_deploy.models.manifest import Manifest

# Per tensor, in TensorRT 10.4. Later versions allow more in some layers, but not in all.
MAX_ELEMENTS = 2**31 - 1
# A strip's largest tensor. More strips cost more kernel launches.
STRIP_ELEMENTS = 2**25
MAX_STRIP_COUNT = 16
# The shapes that TensorRT tunes its kernels for, clamped to the profile.
OPTIMAL_SIZE = 256
OPTIMAL_SCALE = 4


class ProfileShapes(NamedTuple):
    image: tuple[int, ...]
    size: tuple[int, int]


def get_profile_shapes(manifest: Manifest) -> tuple[ProfileShapes, ProfileShapes, ProfileShapes]:
    """Return the profile's minimum, optimal and maximum input shapes."""
    limits, spec, max_output = manifest.limits, manifest.config.spec, manifest.max_output_shape
    default_size = OPTIMAL_SIZE // spec.input_step * spec.input_step
    rows, columns = limits.optimal_shape or (
        min(max(default_size, limits.min_shape[axis]), limits.max_shape[axis]) for axis in (0, 1)
    )
    step = spec.output_step
    output_rows, output_columns = (
        min(length * OPTIMAL_SCALE // step * step, max_length)
        for length, max_length in zip((rows, columns), max_output, strict=True)
    )

    def create_shapes(batch: int, shape: Shape, output: Shape) -> ProfileShapes:
        return ProfileShapes((batch, *shape, 3) if manifest.uint8 else (batch, 3, *shape), output)

    return (
        create_shapes(1, limits.min_shape, (step, step)),
        create_shapes(limits.largest_batch, (rows, columns), (output_rows, output_columns)),
        create_shapes(limits.largest_batch, limits.max_shape, max_output),
    )


def count_max_elements(manifest: Manifest) -> int:
    limits, output = manifest.limits, manifest.max_output_shape
    spec = manifest.config.spec
    strip_rows = -(-output[0] // (limits.strip_count or 1)) + 2 * spec.tail_scale * spec.tail_halo
    strip = min(strip_rows, output[0]), output[1]
    per_image = spec.memory.count_max_elements(limits.max_shape, strip)
    return limits.largest_batch * max(per_image, 3 * math.prod(output))


def count_strips(manifest: Manifest) -> int:
    """Return the number of strips that bounds an engine's scratch memory."""
    spec = manifest.config.spec
    if manifest.target != "tensorrt" or not spec.is_continuous:
        return 1
    element_count = spec.memory.count_max_elements((1, 1), manifest.max_output_shape)
    count = math.ceil(manifest.limits.largest_batch * element_count / STRIP_ELEMENTS)
    return min(count, MAX_STRIP_COUNT)


def check_profile_size(manifest: Manifest) -> None:
    """Raise InputError if a tensor exceeds `MAX_ELEMENTS`, naming each option's maximum."""
    if (element_count := count_max_elements(manifest)) <= MAX_ELEMENTS:
        return
    limits, step = manifest.limits, manifest.config.spec.input_step

    def find_max_value(values: range, get_changes: Callable[[int], dict[str, Any]]) -> int | None:
        def is_oversized(value: int) -> bool:
            changed = msgspec.structs.replace(limits, **get_changes(value))
            return count_max_elements(replace(manifest, limits=changed)) > MAX_ELEMENTS

        count = bisect.bisect_left(values, True, key=is_oversized)
        return values[count - 1] if count else None

    def get_shape(width: int) -> Shape:
        """Keep the aspect ratio."""
        return width * limits.max_shape[0] // limits.max_shape[1] // step * step, width

    options = []
    widths = range(limits.min_shape[1], limits.max_shape[1], step)
    if width := find_max_value(widths, lambda width: {"max_rectangle": get_shape(width)}):
        options.append(f"--max-size {format_shape(get_shape(width))}")
    if batch := find_max_value(range(1, limits.largest_batch), lambda n: {"largest_batch": n}):
        options.append(f"--max-batch {batch}")
    if eighths := not limits.fixed_scale and find_max_value(
        range(9, math.ceil(8 * limits.largest_scale)),
        lambda count: {"largest_scale": count / 8, "max_output_shape": None},
    ):
        options.append(f"--max-scale {eighths / 8:g}")
    raise InputError(
        f"this profile needs a tensor of {element_count:,} elements, and TensorRT holds "
        f"{MAX_ELEMENTS:,}: "
        + (
            f"the largest that fits is {' or '.join(options)}"
            if options
            else "lower several limits"
        )
    )
