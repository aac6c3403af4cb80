"""The kernels' access to images of any dtype and strides."""

import triton
import triton.language as tl

from aris_kernels.chroma import reference

RED_LUMA, BLUE_LUMA = tl.constexpr(reference.RED_LUMA), tl.constexpr(reference.BLUE_LUMA)


@triton.jit
def load_rgb(
    pointers: tl.tensor, channel_stride: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    red, green = tl.load(pointers), tl.load(pointers + channel_stride)
    blue = tl.load(pointers + 2 * channel_stride)
    return red.to(tl.float32), green.to(tl.float32), blue.to(tl.float32)


@triton.jit
def compute_luma(rgb: tl.tuple) -> tl.tensor:
    return rgb[1] + RED_LUMA * (rgb[0] - rgb[1]) + BLUE_LUMA * (rgb[2] - rgb[1])
