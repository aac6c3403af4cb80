"""The CPU kernels' access to RGB pixels."""

from aris_kernels.chroma.reference import BLUE_LUMA, RED_LUMA
from aris_kernels.cpu.language import Pointer, Value


def load_rgb(pointer: Pointer, channel_stride: Value | int) -> Value:
    """Return four lanes: red, green, blue and blue again."""
    channels = [pointer[channel_stride * channel] for channel in range(3)]
    return pointer.builder.stack([*channels, channels[2]])


def compute_luma(rgb: Value) -> Value:
    return rgb[1] + (rgb[0] - rgb[1]) * RED_LUMA + (rgb[2] - rgb[1]) * BLUE_LUMA
