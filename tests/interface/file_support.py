"""Helpers for the tests of file formats and metadata."""

import struct
import zlib
from functools import cache
from pathlib import Path

import numpy as np

import aris_deploy
from aris_deploy.images.reading import read_image

PNG_HEADER_LENGTH, PNG_END_LENGTH = 33, 12

load_fast_model = cache(lambda: aris_deploy.load("fast", precision="fp32"))


def create_pixels(channels=3, dtype=np.uint8, shape=(16, 20)):
    max_value = np.iinfo(dtype).max
    generator = np.random.default_rng(0)
    return generator.integers(max_value // 4, max_value // 4 * 3, (*shape, channels), dtype)


def run_job(source, output, **options):
    options = {"scale": 2, "overwrite": True, "upscaler": load_fast_model()} | options
    (result,) = aris_deploy.upscale_files(source, output, **options)
    assert Path(output).exists() == (result.error is None)
    return result


def convert_file(source, output, **options):
    """Return the output's first page, and the notes as one string."""
    result = run_job(source, output, **options)
    assert result.error is None
    page = read_image(Path(output)).pages[0]
    assert result.shape == page.pixels.shape[:2]
    return page, "; ".join(result.notes)


def read_pixels(path):
    return read_image(Path(path)).pages[0].pixels


def insert_png_chunk(path, chunk_type, payload, offset=PNG_HEADER_LENGTH):
    content, checksum = Path(path).read_bytes(), zlib.crc32(chunk_type + payload)
    chunk = struct.pack(">I", len(payload)) + chunk_type + payload + struct.pack(">I", checksum)
    Path(path).write_bytes(content[:offset] + chunk + content[offset:])
