"""The Python API returns the same image type, layout and dtype that it receives."""

import numpy as np
import pytest
import pyvips
import torch
from PIL import Image

from aris_deploy import InputError
from aris_deploy.images.sample import draw_sample
from support import DEVICE, FP32_LIMIT, compute_max_error, create_image, load, to_batch


@pytest.fixture(scope="module")
def upscaler():
    return load()


@pytest.mark.parametrize(
    ("dtype", "max_value", "tolerance"),
    [
        ("u1", 255, 0.51),
        ("u2", 65535, FP32_LIMIT),
        (">u2", 65535, FP32_LIMIT),
        ("f8", 1, FP32_LIMIT),
    ],
)
def test_array_preserves_dtype(upscaler, dtype, max_value, tolerance):
    pixels = (create_image(9, 11) * max_value).astype(dtype)
    result = upscaler(pixels, 2)
    assert result.dtype.name == pixels.dtype.name
    assert (
        compute_max_error(result / max_value, upscaler(np.float32(pixels / max_value), 2))
        <= tolerance
    )


@pytest.mark.parametrize("shape", [(5, 6), (5, 6, 1), (5, 6, 2), (5, 6, 4), (1, 5, 6, 3)], ids=str)
def test_array_preserves_layout(upscaler, shape):
    expected = tuple({5: 10, 6: 12}.get(length, length) for length in shape)
    assert upscaler(np.ones(shape, np.uint8), 2).shape == expected


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(5, 6), (1, 5, 6), (3, 5, 6), (2, 4, 5, 6)], ids=str)
def test_tensor_preserves_layout_dtype_and_device(upscaler, shape, dtype):
    result = upscaler(torch.ones(shape).to(DEVICE, dtype), 2)
    assert (result.shape, result.dtype, result.device) == ((*shape[:-2], 10, 12), dtype, DEVICE)
    assert result.is_contiguous()
    assert not result.is_inference()


def test_pil_batch_and_tensor_inputs_give_equal_pixels(upscaler):
    image = draw_sample((20, 14))
    pixels = np.asarray(image)
    expected = np.asarray(upscaler(image, 2.7))
    assert np.array_equal(upscaler(np.stack([255 - pixels, pixels]), 2.7)[1], expected)
    assert torch.equal(upscaler(to_batch(pixels), 2.7), to_batch(expected))


def test_input_is_not_modified(upscaler):
    pixels = create_image(9, 11)
    view = pixels[::-1, :, ::-1]
    view.flags.writeable = False
    assert np.array_equal(upscaler(view, 2), upscaler(view.copy(), 2))
    tensor = torch.rand(4, 9, 11, requires_grad=True)
    before = tensor.detach().clone()
    assert not upscaler(tensor, 2).requires_grad
    assert torch.equal(tensor, before)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("1", "L"), ("L", "L"), ("LA", "LA"), ("P", "RGB"), ("RGBA", "RGBA"), ("CMYK", "RGB")],
)
def test_pil_mode_maps_to_expected_output_mode(upscaler, mode, expected):
    image = draw_sample((24, 16)).convert(mode, dither=Image.Dither.NONE)
    result = upscaler(image, 2)
    assert (result.mode, result.size) == (expected, (48, 32))
    if mode == "CMYK":  # untagged inks are interpreted by a press profile, unlike in Pillow
        inks = pyvips.Image.new_from_array(np.asarray(image), interpretation="cmyk")
        image = Image.fromarray(inks.colourspace("srgb").numpy())
    colors = (np.mean(pil_image.convert("RGB"), axis=(0, 1)) for pil_image in (result, image))
    assert np.abs(np.subtract(*colors)).max() < 8


@pytest.mark.parametrize("scale", [3, 0.6])
def test_transparent_pixel_colors_cause_no_fringe(upscaler, scale):
    def upscale_white_square(transparent_color):
        image = Image.new("RGBA", (16, 16), (*transparent_color, 0))
        image.paste("white", (4, 4, 12, 12))
        return upscaler(image, scale)

    result = upscale_white_square((0, 255, 0))
    assert result == upscale_white_square((0, 0, 0))
    assert result.getchannel("A").getextrema() == (0, 255)
    # Resizing without premultiplied alpha would darken this edge by about 64.
    composite = Image.alpha_composite(Image.new("RGBA", result.size, "white"), result)
    assert np.min(composite) > 255 - 3


def test_low_alpha_pixels_preserve_color(upscaler):
    result = upscaler(Image.new("RGBA", (5, 5), (200, 100, 50, 3)), 2.7)
    assert result.getcolors() == [(14 * 14, (200, 100, 50, 3))]


def test_opaque_alpha_matches_rgb_output(upscaler):
    pixels = create_image(9, 11)
    result = upscaler(np.dstack([pixels, np.ones((9, 11), np.float32)]), 2.7)
    assert compute_max_error(result[..., :3], upscaler(pixels, 2.7)) <= FP32_LIMIT


def test_color_key_becomes_alpha(upscaler):
    image = Image.new("RGB", (4, 4), (1, 2, 3))
    image.info["transparency"] = (1, 2, 3)
    assert upscaler(image, 2).getchannel("A").getextrema() == (0, 0)


@pytest.mark.parametrize(
    ("image", "expected_message"),
    [
        (np.zeros((3, 8, 8), np.uint8), "1 to 4 channels"),
        (torch.zeros(8, 8, 3), "channels, height, width"),
        (np.zeros((0, 8, 3), np.uint8), r"\(0, 8, 3\)"),
        (np.zeros((8, 8), np.int64), "int64"),
        (np.full((8, 8), 200.0), "0..1"),
        (np.full((8, 8), np.nan), "nan"),
        (torch.full((8, 8), -1.0), "0..1"),
        (b"photo.png", "got bytes"),
        ("missing.png", "No such file"),
    ],
)
def test_invalid_image_raises_input_error(upscaler, image, expected_message):
    with pytest.raises(InputError, match=expected_message):
        upscaler(image, 2)
