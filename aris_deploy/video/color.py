"""Pixel formats and color tags, and the conversion between frames and RGB arrays.

Only the matrix and the range are converted. The primaries and the transfer pass through as tags.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from aris_deploy.core.resampling import Array
from aris_deploy.video.containers import import_av

# ITU-T H.273 code points, which FFmpeg uses too.
RGB_MATRIX, BT709, UNSPECIFIED, BT470BG, SMPTE170M, BT2020, SRGB_TRANSFER = 0, 1, 2, 5, 6, 9, 13
LIMITED_RANGE, FULL_RANGE = 1, 2
LEFT_CHROMA = 1
PAL_HEIGHTS = (288, 576)
# Players take a larger frame for HD.
MAX_SD_WIDTH, MAX_SD_HEIGHT = 1279, 576


class PixelLayout(NamedTuple):
    bit_depth: int
    subsampling: tuple[int, int]  # luma samples per chroma sample, along x and y
    has_alpha: bool
    is_yuv: bool

    @classmethod
    def from_format(cls, pixel_format: Any) -> "PixelLayout":
        components = pixel_format.components
        return cls(
            max((component.bits for component in components), default=0),
            (16 // pixel_format.chroma_width(16), 16 // pixel_format.chroma_height(16)),
            any(component.is_alpha for component in components) and not pixel_format.has_palette,
            len(components) >= 3 and not pixel_format.is_rgb,
        )

    def get_rgb_format(self) -> str:
        names = ("rgb24", "rgba") if self.bit_depth <= 8 else ("rgb48le", "rgba64le")
        return names[self.has_alpha]


@dataclass(frozen=True)
class ColorSpace:
    matrix: int
    range: int
    primaries: int
    transfer: int

    @classmethod
    def from_frame(cls, frame: Any) -> "ColorSpace":
        """Return the YUV color space for `frame`, completing its tags as players do."""
        is_hd = frame.width > MAX_SD_WIDTH or frame.height > MAX_SD_HEIGHT
        sd_primaries = BT470BG if frame.height in PAL_HEIGHTS else SMPTE170M
        matrix, color_range = frame.colorspace, frame.color_range or LIMITED_RANGE
        transfer = None
        if frame.format.is_rgb or frame.format.has_palette:
            matrix, color_range, transfer = BT709, LIMITED_RANGE, SRGB_TRANSFER
        elif matrix in (UNSPECIFIED, RGB_MATRIX):
            matrix = BT709 if is_hd else sd_primaries
            matrix = BT2020 if frame.color_primaries == BT2020 else matrix
        primaries = matrix if matrix in (BT709, BT2020) else BT709 if is_hd else sd_primaries
        transfer = transfer or (BT709 if primaries in (BT709, BT2020) else SMPTE170M)
        return cls(
            matrix,
            FULL_RANGE if frame.format.name.startswith("yuvj") else color_range,
            primaries if frame.color_primaries in (0, UNSPECIFIED) else frame.color_primaries,
            transfer if frame.color_trc in (0, UNSPECIFIED) else frame.color_trc,
        )

    def apply_tags(self, target: Any) -> None:
        """Tag a frame or an encoder."""
        target.colorspace, target.color_range = self.matrix, self.range
        target.color_primaries, target.color_trc = self.primaries, self.transfer


class FrameConverter:
    """Each instance belongs to one thread."""

    def __init__(self, color_space: ColorSpace, layout: PixelLayout) -> None:
        self._av, self._color_space = import_av(), color_space
        self._rgb_format = layout.get_rgb_format()
        module = self._av.video.reformatter
        self._reformatters = defaultdict[str, Any](module.VideoReformatter)
        # By default, swscale truncates, and repeats chroma samples instead of interpolating them.
        flags = module.Interpolation
        self._flags = (
            flags.BICUBIC | flags.ACCURATE_RND | flags.FULL_CHR_H_INT | flags.FULL_CHR_H_INP
        )
        # Above 8 bits, swscale's gain is off by 0.4% between RGB and full-range YUV only.
        self._intermediate_format = None
        if layout.bit_depth > 8 and color_space.range == FULL_RANGE:
            self._intermediate_format = "yuva444p16le" if layout.has_alpha else "yuv444p16le"

    def to_rgb(self, frame: Any, size: tuple[int, int]) -> Array:
        """Return (height, width, 3 or 4) in uint8 or uint16, resampled if its size differs."""
        if PixelLayout.from_format(frame.format).is_yuv:
            self._color_space.apply_tags(frame)
            frame.chroma_location = frame.chroma_location or LEFT_CHROMA
        return self._convert(frame, size, self._rgb_format, FULL_RANGE).to_ndarray()

    def from_rgb(self, pixels: Array, pixel_format: str) -> Any:
        frame = self._av.VideoFrame.from_numpy_buffer(
            np.ascontiguousarray(pixels), self._rgb_format
        )
        self._color_space.apply_tags(frame)  # the result inherits the tags
        frame.color_range, frame.chroma_location = FULL_RANGE, LEFT_CHROMA
        size = frame.width, frame.height
        return self._convert(frame, size, pixel_format, self._color_space.range)

    def _convert(
        self, frame: Any, size: tuple[int, int], pixel_format: str, color_range: int
    ) -> Any:
        steps = [(self._intermediate_format, LIMITED_RANGE), (pixel_format, color_range)]
        for step_format, step_range in steps:
            if step_format:
                frame = self._reformatters[step_format].reformat(
                    frame,
                    *size,
                    step_format,
                    interpolation=self._flags,
                    src_color_range=frame.color_range,
                    dst_color_range=step_range,
                )
        return frame
