"""A file that declares premultiplied alpha gives the same colors as one with straight alpha."""

import io
import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
from file_support import read_pixels
from PIL import Image

STRAIGHT, PREMULTIPLIED = (200, 100, 50, 102), (80, 40, 20, 102)


def encode_with_pillow(pixels, format_name, **options):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), format_name, **options)
    return bytearray(buffer.getvalue())


def encode_heic(pixels, is_premultiplied):
    pillow_heif = pytest.importorskip("pillow_heif")
    mode, buffer = "RGBa" if is_premultiplied else "RGBA", io.BytesIO()
    file = pillow_heif.from_bytes(mode, pixels.shape[1::-1], pixels.tobytes())
    file.save(buffer, quality=-1, chroma=444, matrix_coefficients=0)
    return buffer.getvalue()


def encode_tiff(pixels, is_premultiplied):
    extra_sample = "assocalpha" if is_premultiplied else "unassalpha"
    tifffile.imwrite(buffer := io.BytesIO(), pixels, extrasamples=[extra_sample])
    return buffer.getvalue()


def encode_jpegxl(pixels, is_premultiplied, **options):
    extra_sample = "assocalpha" if is_premultiplied else "unassalpha"
    return imagecodecs.jpegxl_encode(pixels, lossless=True, extrasample=extra_sample, **options)


def encode_jpeg2000(pixels, is_premultiplied):
    content = bytearray(imagecodecs.jpeg2k_encode(pixels))
    struct.pack_into(">H", content, content.index(b"cdef") + 26, 1 + is_premultiplied)
    return content


def encode_dds(pixels, is_premultiplied):
    header = encode_with_pillow(pixels, "DDS")[:128]
    struct.pack_into("<I4s", header, 80, 0x4, b"DX10")
    rgba_format, texture_2d = 28, 3
    extension = struct.pack("<5I", rgba_format, texture_2d, 0, 1, 1 + is_premultiplied)
    return header + extension + pixels.tobytes()


def encode_tga(pixels, is_premultiplied):
    content = encode_with_pillow(pixels, "TGA")
    image, footer = content[:-26], content[-26:]
    extension = struct.pack("<H492xB", 495, 3 + is_premultiplied)
    return image + extension + struct.pack("<I", len(image)) + footer[4:]


@pytest.mark.parametrize("is_premultiplied", [False, True])
@pytest.mark.parametrize(
    "encode", [encode_heic, encode_tiff, encode_jpegxl, encode_jpeg2000, encode_dds, encode_tga]
)
def test_colors_are_read_straight(tmp_path, encode, is_premultiplied):
    pixels = np.full((64, 64, 4), PREMULTIPLIED if is_premultiplied else STRAIGHT, np.uint8)
    (path := tmp_path / "image").write_bytes(encode(pixels, is_premultiplied))
    assert np.array_equal(read_pixels(path), np.full((64, 64, 4), STRAIGHT))


@pytest.mark.parametrize("is_premultiplied", [False, True])
@pytest.mark.parametrize("use_container", [False, True])
@pytest.mark.parametrize("shape", [(8, 24, 4), (9, 9, 2), (600, 7, 4), (3, 9000, 2)])
@pytest.mark.parametrize(("dtype", "unit"), [("u1", 1), ("u2", 257), ("f4", 1 / 255)])
def test_jpegxl_flag_is_found_after_each_size_and_depth_encoding(
    tmp_path, dtype, unit, shape, use_container, is_premultiplied
):
    stored, expected = (
        np.full(shape, np.multiply(color[-shape[2] :], unit), dtype)
        for color in (PREMULTIPLIED if is_premultiplied else STRAIGHT, STRAIGHT)
    )
    content = encode_jpegxl(stored, is_premultiplied, usecontainer=use_container, effort=1)
    (path := tmp_path / "image").write_bytes(content)
    np.testing.assert_allclose(read_pixels(path), expected, rtol=1e-6)
