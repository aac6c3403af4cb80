"""Describing another project's fixed-scale ONNX graph, by running it. It imports no torch."""

from collections.abc import Callable

from aris_deploy.core.errors import CheckpointError
from aris_deploy.core.geometry import Shape, format_shape
from aris_deploy.models.backbones.config import OpaqueConfig
from aris_deploy.models.config import ModelConfig
from aris_deploy.models.families.fixed_scale.channels import check_channels as check_channels
from aris_deploy.models.families.fixed_scale.channels import run_on_rgb as run_on_rgb
from aris_deploy.models.families.fixed_scale.config import FixedScaleConfig
from aris_deploy.models.manifest import UNLIMITED, Limits, Manifest

PROBE_SIZE = 64
SIZE_STEPS = (1, 2, 4, 8, 16, 32, 64)
# A graph does not state its memory. These cover a window transformer of HAT's width, and
# ESRGAN's upsampler, which holds four maps of 64 channels at the output's resolution.
BODY_VALUES, VALUES_PER_OUTPUT_PIXEL = 8192, 256


def describe_graph(
    declared_shape: tuple[int | None, int | None],
    precision: str,
    get_output_shape: Callable[[Shape], Shape | None],
) -> Manifest:
    """Find the scale and the size requirements of a graph.

    Args:
        declared_shape: The input's height and width; None where dynamic.
        precision: That of the input.
        get_output_shape: Runs the graph on an input shape. It returns None if that fails.
    """

    def get_shape(size: int) -> Shape:
        return declared_shape[0] or size, declared_shape[1] or size

    probe = get_shape(PROBE_SIZE)
    if (output := get_output_shape(probe)) is None:
        raise CheckpointError(f"it fails on an image of {format_shape(probe)} pixels")
    scale = output[0] // probe[0]
    if not scale or output != (probe[0] * scale, probe[1] * scale):
        raise CheckpointError(
            f"it maps {format_shape(probe)} pixels to {format_shape(output)}, "
            "which is not an integer scale"
        )

    def accepts_size(size: int) -> bool:
        height, width = get_shape(size)
        return get_output_shape((height, width)) == (height * scale, width * scale)

    step = min_size = 1
    if not all(declared_shape):
        step = next((step for step in SIZE_STEPS if accepts_size(PROBE_SIZE + step)), 0)
        if not step:
            raise CheckpointError("it declares dynamic sizes, but runs only at its traced size")
        # Networks that pad by reflection fail on small images.
        min_size = PROBE_SIZE
        while min_size > step and accepts_size(min_size // 2):
            min_size //= 2
    peak_values = max(BODY_VALUES, VALUES_PER_OUTPUT_PIXEL * scale**2)
    backbone = OpaqueConfig("ONNX", scale, step, peak_values, peak_values)
    config = ModelConfig(backbone, FixedScaleConfig(min_size), (scale,))
    height, width = declared_shape
    limits = Limits.from_shapes(
        (height or min_size, width or min_size),
        (height or UNLIMITED, width or UNLIMITED),
        largest_batch=1,
        largest_scale=scale,
        fixed_scale=scale,
    )
    return Manifest(config, precision, "onnxruntime", limits)
