"""Upscales an image of any size, tile by tile and without seams, on ONNX Runtime alone.

aris export --dynamic-scale -o model.onnx
python export/examples/onnxruntime_python.py model.onnx in.png out.png 2.7
"""

import json
import math
import os
import sys
from itertools import product
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime

TILE_QUERIES = 128  # along each axis


class TileSpan(NamedTuple):
    """One tile, along one axis."""

    source: slice  # the input pixels to pass
    size: int  # the output pixels to request
    edges: tuple[float, float]  # of those, relative to the first input pixel passed
    valid: slice  # the requested pixels to keep
    output: slice  # where they belong


def split_axis(source_length: int, length: int, tiling: dict) -> list[TileSpan]:
    query_size, step = tiling.get("tail_scale", 2), source_length / length
    tile_size, margin = TILE_QUERIES * query_size, tiling["tail_halo"] * query_size
    spans = []
    for start in range(0, length, tile_size):
        stop = min(start + tile_size, length)
        first = max(start - margin, 0)
        last = min(start + tile_size + margin, math.ceil(length / query_size) * query_size)
        source = slice(
            max(math.floor(first * step) - 1 - tiling["halo"], 0),
            min(math.ceil(last * step) + 1 + tiling["halo"], source_length),
        )
        edges = first * step - source.start, last * step - source.start
        valid = slice(start - first, stop - first)
        spans.append(TileSpan(source, last - first, edges, valid, slice(start, stop)))
    return spans


model_path, input_path, output_path, scale = sys.argv[1:]
session = onnxruntime.InferenceSession(model_path)
manifest = json.loads(session.get_modelmeta().custom_metadata_map["aris_deploy"])
if manifest["tiling"]["halo"] is None or manifest["uint8"] or len(session.get_inputs()) != 3:
    sys.exit("this example takes a float, dynamic-scale model with a box, like the bundled one")
if float(scale) < 1:
    sys.exit("the scale must be at least 1")

photo = ImageOps.exif_transpose(Image.open(input_path)).convert("RGB")
image = np.asarray(photo, np.float32).transpose(2, 0, 1)[None] / 255
shape = [math.floor(length * float(scale) + 0.5) for length in image.shape[2:]]
result = np.empty((*shape, 3), np.uint8)
axes = (split_axis(image.shape[2 + axis], shape[axis], manifest["tiling"]) for axis in (0, 1))
for rows, columns in product(*axes):
    (top, bottom), (left, right) = rows.edges, columns.edges
    inputs = {
        "image": np.ascontiguousarray(image[:, :, rows.source, columns.source]),
        "size": np.array([rows.size, columns.size], np.int64),  # the height first
        "box": np.array([left, top, right, bottom], np.float32),  # x first
    }
    (tile,) = session.run(["upscaled"], inputs)
    pixels = tile[0, :, rows.valid, columns.valid].transpose(1, 2, 0)
    result[rows.output, columns.output] = np.rint(pixels.clip(0, 1) * 255)
Image.fromarray(result).save(output_path)
