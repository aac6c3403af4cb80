"""Color descriptions other than an ICC profile, and their conversion to one."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

SRGB_CHROMATICITY = (0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
SRGB_GAMMA = 0.45455
# ITU-T H.273 code points.
BT709_PRIMARIES, UNSPECIFIED, SRGB_TRANSFER, DISPLAY_P3_PRIMARIES = 1, 2, 13, 12
# JPEG XL's codes for those that it has. It names the P3 primaries and their white point apart.
JPEGXL_PRIMARIES = {1: 1, 9: 9, DISPLAY_P3_PRIMARIES: 11}
JPEGXL_TRANSFERS = {1: 1, 6: 1, 14: 1, 15: 1, 8: 8, 13: 13, 16: 16, 17: 17, 18: 18}


@dataclass(frozen=True)
class ColorTags:
    """PNG's color chunks. `cicp` overrides an ICC profile, which overrides the rest in order."""

    cicp: bytes = b""  # primaries, transfer, matrix and the full-range flag
    srgb_intent: int | None = None
    gamma: float | None = None
    chromaticity: tuple[float, ...] | None = None  # (x, y) of white, red, green and blue

    @classmethod
    def from_code_points(cls, primaries: int, transfer: int) -> "ColorTags":
        """Describe full-range RGB. Unspecified values mean sRGB."""
        primaries = BT709_PRIMARIES if primaries == UNSPECIFIED else primaries
        transfer = SRGB_TRANSFER if transfer == UNSPECIFIED else transfer
        tags = cls(bytes([primaries, transfer, 0, 1]))
        return cls() if tags.is_srgb else tags

    @property
    def is_srgb(self) -> bool:
        if self.cicp:
            return self.cicp == bytes([BT709_PRIMARIES, SRGB_TRANSFER, 0, 1])
        if self.srgb_intent is not None or not (self.gamma or self.chromaticity):
            return True
        values = (self.gamma or SRGB_GAMMA, *(self.chromaticity or SRGB_CHROMATICITY))
        return np.allclose(values, (SRGB_GAMMA, *SRGB_CHROMATICITY), atol=0.002)


@lru_cache(16)
def create_profile(tags: ColorTags, is_gray: bool) -> bytes | None:
    """Return an ICC profile with the meaning of `tags`, or None if none can be made."""
    import imagecodecs

    if tags.cicp:
        primaries, transfer = JPEGXL_PRIMARIES.get(tags.cicp[0]), JPEGXL_TRANSFERS.get(tags.cicp[1])
        if not (primaries and transfer and tags.cicp[3]):
            return None
        # libjxl derives a profile from code points, with tone mapping for PQ and HLG.
        pixel = np.zeros((1, 1) if is_gray else (1, 1, 3), np.uint8)
        content = imagecodecs.jpegxl_encode(
            pixel, lossless=True, effort=1, primaries=primaries, transfer=transfer
        )
        return imagecodecs.jpegxl_info(content)["iccprofile"]
    points = [(x, y, 1.0) for x, y in np.reshape(tags.chromaticity or SRGB_CHROMATICITY, (4, 2))]
    try:
        return imagecodecs.cms_profile(
            "gray" if is_gray else "rgb",
            whitepoint=points[0],
            primaries=None if is_gray else [value for point in points[1:] for value in point],
            gamma=1 / (tags.gamma or SRGB_GAMMA),
        )
    except imagecodecs.CmsError:
        return None
