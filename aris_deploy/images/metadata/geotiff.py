"""Correcting GeoTIFF tags, so that a resized image covers the same ground."""

import re
import struct
from dataclasses import replace

import numpy as np
from PIL import TiffTags

from aris_deploy.images.metadata.exif import Directory, Tag
from aris_deploy.images.metadata.mapping import PixelMapping

PIXEL_SCALE, TIEPOINTS, TRANSFORMATION, KEY_DIRECTORY = 33550, 33922, 34264, 34735
GDAL_METADATA, RPC_COEFFICIENTS = 42112, 50844
POSITION_TAGS = (PIXEL_SCALE, TIEPOINTS, TRANSFORMATION, RPC_COEFFICIENTS)
GEOTIFF_TAGS = (*POSITION_TAGS, KEY_DIRECTORY, 34736, 34737, GDAL_METADATA)
PIXEL_IS_POINT_KEY = [1025, 0, 1, 2]  # GTRasterTypeGeoKey: raster positions are pixel centers
STATISTICS_ITEM = re.compile(rb'\s*<Item name="STATISTICS_[^>]*>[^<]*</Item>')


def select_geotiff_tags(directory: Directory) -> Directory:
    tags = {code: tag for code, tag in directory.tags.items() if code in GEOTIFF_TAGS}
    return Directory(directory.byte_order, tags)


def resize_geotiff(directory: Directory, mapping: PixelMapping) -> Directory:
    values = {code: np.array(directory.get_numbers(code), float) for code in POSITION_TAGS}
    keys, step = directory.get_numbers(KEY_DIRECTORY), np.array(mapping.step)
    is_point = any(
        keys[start : start + 4] == PIXEL_IS_POINT_KEY for start in range(4, len(keys), 4)
    )
    center_origin = mapping.origin + (step - 1) / 2
    origin = center_origin if is_point else np.array(mapping.origin)

    scale = values[PIXEL_SCALE]
    tiepoints = values[TIEPOINTS][: len(values[TIEPOINTS]) // 6 * 6].reshape(-1, 6)
    if len(scale) >= 2 and len(tiepoints) == 1:
        # Many readers require the single tiepoint at raster position (0, 0).
        tiepoints[0, 3:5] += (origin - tiepoints[0, :2]) * scale[:2] * (1, -1)
        tiepoints[0, :2] = 0
    else:
        tiepoints[:, :2] = (tiepoints[:, :2] - origin) / step
    if len(scale) >= 2:
        scale[:2] *= step
    if len(values[TRANSFORMATION]) == 16:
        matrix = values[TRANSFORMATION].reshape(4, 4)
        matrix[:, 3] += matrix[:, :2] @ origin
        matrix[:, :2] *= step
    if len(coefficients := values[RPC_COEFFICIENTS]) == 92:
        # The offsets and the scales of (line, sample), which always refer to pixel centers.
        coefficients[2:4] = (coefficients[2:4] - center_origin[::-1]) / step[::-1]
        coefficients[7:9] /= step[::-1]

    tags = dict(directory.tags)
    for code in tags.keys() & values.keys():
        content = struct.pack(f"{directory.byte_order}{len(values[code])}d", *values[code])
        tags[code] = Tag(TiffTags.DOUBLE, content)
    if tag := tags.get(GDAL_METADATA):
        tags[GDAL_METADATA] = tag._replace(content=STATISTICS_ITEM.sub(b"", tag.content))
    return replace(directory, tags=tags)
