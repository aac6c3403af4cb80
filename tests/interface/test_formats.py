"""Reading every format, and write-then-read properties of every output format."""

import struct
import sys
import tempfile
import weakref
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from file_support import convert_file, create_pixels, load_fast_model, read_pixels, run_job
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms

import aris_deploy
from aris_deploy.images.decoded import DecodedImage, Page
from aris_deploy.images.formats import FORMATS
from aris_deploy.images.reading import read_header, read_image
from aris_deploy.images.writing import write_image
from aris_deploy.runtime.session import Session

PIXELS, DEEP_PIXELS = create_pixels(shape=(16, 16)), create_pixels(dtype=np.uint16)
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
deterministic = settings(derandomize=True, deadline=None, max_examples=20, database=None)
shapes, seeds = st.tuples(st.integers(1, 19), st.integers(1, 19)), st.integers(0, 2**16)


def write_and_read(suffix, image, quality=None):
    with tempfile.TemporaryDirectory() as directory:
        notes = write_image(path := Path(directory, f"image{suffix}"), image, quality)
        result = read_image(path)
        assert read_header(path).shapes == [page.pixels.shape[:2] for page in result.pages]
        return result, notes


def to_rgba(pixels):
    colors = pixels[..., :3] if pixels.shape[2] > 2 else pixels[..., [0, 0, 0]]
    opaque = np.full_like(pixels[..., :1], 255 if pixels.dtype == np.uint8 else 65535)
    return np.dstack([colors, opaque if pixels.shape[2] % 2 else pixels[..., -1:]])


@pytest.mark.parametrize(
    "suffix", [".png", ".tif", ".webp", ".avif", ".bmp", ".pnm", ".pgm", ".ppm"]
)
@deterministic
@given(shapes, st.integers(1, 4), st.sampled_from(["uint8", "uint16"]), st.booleans(), seeds)
def test_write_then_read_is_exact_or_has_a_note(suffix, shape, channels, dtype, has_profile, seed):
    output_format, generator = FORMATS[suffix], np.random.default_rng(seed)
    pixels = generator.integers(0, np.iinfo(dtype).max, (*shape, channels), dtype, endpoint=True)
    profile = PROFILE if has_profile and channels > 2 else None
    result, notes = write_and_read(suffix, DecodedImage([Page(pixels, profile)]))
    (page,) = result.pages
    is_lossy = (
        dtype not in output_format.dtypes
        or (dtype, suffix) == ("uint16", ".avif")
        or (channels % 2 == 0 and not output_format.has_alpha)
        or (profile and not output_format.has_profile)
        or (channels > 2 and suffix == ".pgm")
    )
    assert (page.pixels.shape[:2], bool(notes)) == (shape, bool(is_lossy))
    if not is_lossy:
        assert np.array_equal(to_rgba(page.pixels), to_rgba(pixels))
        assert page.icc_profile == profile
    elif suffix == ".avif":
        assert np.abs(to_rgba(page.pixels).astype(int) - to_rgba(pixels)).max() <= 16


@deterministic
@given(st.lists(st.tuples(shapes, st.integers(1, 4)), min_size=1, max_size=3), st.data())
def test_tiff_pages_of_any_sample_type_are_exact(layouts, data):
    pages = [
        Page(
            create_pixels(channels, shape=shape).astype(
                data.draw(st.sampled_from(FORMATS[".tif"].dtypes))
            )
        )
        for shape, channels in layouts
    ]
    for actual, expected in zip(
        write_and_read(".tif", DecodedImage(pages))[0].pages, pages, strict=True
    ):
        np.testing.assert_array_equal(actual.pixels, expected.pixels, strict=True)


@pytest.mark.parametrize("suffix", [".jpg", ".webp", ".avif", ".gif"])
@deterministic
@given(shapes, st.sampled_from([1, 3]), seeds)
def test_lossy_write_then_read_is_close(suffix, shape, channels, seed):
    color = np.random.default_rng(seed).integers(0, 200, channels)
    pixels = (color + np.indices(shape).sum(axis=0)[..., None]).astype(np.uint8)
    (page,) = write_and_read(suffix, DecodedImage([Page(pixels)]), 95)[0].pages
    assert np.abs(to_rgba(page.pixels).astype(int) - to_rgba(pixels)).max() <= 6


@pytest.mark.parametrize("suffix", [".png", ".webp", ".gif", ".avif"])
@settings(deterministic, max_examples=8)
@given(shapes, st.integers(1, 4), st.lists(st.integers(2, 300), min_size=2, max_size=4))
def test_animation_keeps_its_frames_and_durations(suffix, shape, channels, centiseconds):
    pages = [
        Page(np.full((*shape, channels), 255, np.uint8), None, 10 * duration)
        for duration in centiseconds
    ]
    for index, page in enumerate(pages):
        page.pixels[..., : 3 if channels > 2 else 1] = 60 * index
    for actual, expected in zip(
        write_and_read(suffix, DecodedImage(pages))[0].pages, pages, strict=True
    ):
        assert actual.duration_ms == expected.duration_ms
        assert np.abs(to_rgba(actual.pixels).astype(int) - to_rgba(expected.pixels)).max() <= 1


def test_other_formats_are_found_and_decoded_exactly(directory):
    Path("in").mkdir()
    for suffix in ("tga", "dds", "ico", "jp2", "j2k", "qoi", "ppm", "pcx", "sgi", "dib"):
        Image.fromarray(PIXELS).save(f"in/{suffix}.{suffix}")
    Path("in/jxl.jxl").write_bytes(imagecodecs.jpegxl_encode(PIXELS, lossless=True))
    Path("in/avif.avif").write_bytes(imagecodecs.avif_encode(PIXELS, speed=10))
    results = aris_deploy.upscale_files("in", "out", scale=1, upscaler=load_fast_model())
    assert [result.error for result in results] == [None] * 12
    for output in (result.job.output for result in results):
        assert output.suffix == (f".{output.stem}" if output.stem in ("ppm", "avif") else ".png")
        assert np.array_equal(read_pixels(output), PIXELS), output


@pytest.mark.parametrize(
    "encode",
    [
        lambda samples: imagecodecs.avif_encode(samples, bitspersample=10, speed=10),
        lambda samples: imagecodecs.jpeg2k_encode(samples, bitspersample=10),
        lambda samples: imagecodecs.jpegxl_encode(samples, bitspersample=10, lossless=True),
        lambda samples: b"P6 20 16 1023\n" + samples.astype(">u2").tobytes(),
        lambda samples: b"P3 20 16 1023\n" + " ".join(map(str, samples.ravel())).encode(),
    ],
    ids=["avif", "jp2", "jxl", "raw ppm", "plain ppm"],
)
def test_10_bit_color_keeps_its_precision_and_truncation_is_an_error(directory, encode):
    samples = DEEP_PIXELS >> 6
    Path("in").write_bytes(content := encode(samples))
    assert np.array_equal(read_pixels("in"), np.rint(samples * (65535 / 1023)))
    Path("in").write_bytes(content[: len(content) * 3 // 4])
    assert run_job("in", "out.png").error


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "gif", "bmp", "tga", "qoi", "dds", "ppm"])
def test_truncated_file_is_an_error(directory, suffix):
    Image.fromarray(PIXELS).save(path := Path(f"in.{suffix}"))
    path.write_bytes(path.read_bytes()[:-60])
    assert run_job(path, "out.png").error


def test_heic_is_read_upright_or_the_error_names_its_extra(directory, monkeypatch):
    pillow_heif = pytest.importorskip("pillow_heif")
    image, exif = Image.new("RGB", (64, 32), "blue"), Image.Exif()
    image.paste("red", (0, 0, 32, 32))
    exif.update({274: 6, 315: "Artist"})
    image.info["exif"] = exif.tobytes()
    pillow_heif.encode("RGB", image.size, image.tobytes(), "in.heic", exif=exif.tobytes())
    page, _ = convert_file("in.heic", "out.png", scale=1)
    assert np.rint(page.pixels[[8, 56], 16] / 255).tolist() == [[1, 0, 0], [0, 0, 1]]
    assert dict(Image.open("out.png").getexif()) == {315: "Artist"}
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    assert "aris-deploy[heic]" in run_job("in.heic", "other.png").error


@pytest.mark.parametrize("suffix", ["webp", "avif"])
def test_output_is_lossless_for_a_lossless_input_without_quality(directory, suffix):
    Image.fromarray(PIXELS).save("lossless.webp", lossless=True)
    Image.fromarray(PIXELS).save("lossy.webp")
    expected = load_fast_model()(PIXELS, 2)
    assert np.array_equal(convert_file("lossless.webp", f"out.{suffix}")[0].pixels, expected)
    for source, options in (("lossless.webp", {"quality": 90}), ("lossy.webp", {})):
        convert_file(source, f"out.{suffix}", **options)
        assert not read_header(Path(f"out.{suffix}")).is_lossless


def test_gif_background_disposal_uses_the_global_color_table(directory):
    def encode_frame(size, color_index, color_table=b""):
        # With a minimum code size of 7, LZW codes are 8 bits while each follows a clear code.
        codes = bytes([0x80, color_index]) * size * size + b"\x81"
        control = struct.pack("<4BH2B", 0x21, 0xF9, 4, 2 << 2, 10, 0, 0)
        descriptor = struct.pack("<B4HB", 0x2C, 0, 0, size, size, 0x80 if color_table else 0)
        return control + descriptor + color_table + bytes([7, len(codes)]) + codes + b"\0"

    header = b"GIF89a" + struct.pack("<2H3B", 8, 8, 0x80, 0, 0) + b"\0\0\xff\xff\0\0"
    frames = encode_frame(8, 0) + encode_frame(6, 1, b"\0\0\0\xff\0\0") + encode_frame(1, 1)
    Path("in.gif").write_bytes(header + frames + b";")
    assert read_image(Path("in.gif")).pages[2].pixels[3, 3, :3].tolist() == [0, 0, 255]


@pytest.mark.parametrize("suffix", ["png", "webp", "gif", "avif", "tif"])
def test_animation_streams_with_few_frames_in_memory(directory, monkeypatch, suffix):
    frames = [Image.new("RGB", (8, 8), (8 * index, 0, 0)) for index in range(30)]
    frames[0].save("in.png", save_all=True, append_images=frames[1:], duration=40)
    run_frames, references, live_counts = Session.run_frames, [], []

    def track_results(session, inputs):
        for result in run_frames(session, inputs):
            references.append(weakref.ref(result))
            live_counts.append(sum(reference() is not None for reference in references))
            yield result

    monkeypatch.setattr(Session, "run_frames", track_results)
    assert run_job("in.png", f"out.{suffix}").frame_count == len(live_counts) == 30
    assert max(live_counts) <= 5
    assert len(read_header(Path(f"out.{suffix}")).shapes) == 30


def test_upscaler_takes_a_path_that_a_pil_image_can_hold(directory):
    upscaler = load_fast_model()
    Image.fromarray(PIXELS).save("in.png", icc_profile=PROFILE)
    for path in ("in.png", Path("in.png")):
        result = upscaler(path, 2)
        assert np.array_equal(result, upscaler(PIXELS, 2))
        assert result.info["icc_profile"] == PROFILE
    write_image(Path("deep.png"), DecodedImage([Page(DEEP_PIXELS)]))
    write_image(Path("pages.tif"), DecodedImage([Page(PIXELS)] * 2))
    for path, cause in (("deep.png", "uint16"), ("pages.tif", "2 frames")):
        with pytest.raises(aris_deploy.InputError, match=f"{cause}.*upscale_files"):
            upscaler(path, 2)


def test_tga_padding_byte_is_not_alpha(directory):
    Image.fromarray(np.dstack([PIXELS, np.zeros((16, 16), np.uint8)])).save(path := Path("in.tga"))
    assert read_pixels(path).shape == (16, 16, 4)
    content = bytearray(path.read_bytes())
    content[17] &= 0xF0
    path.write_bytes(content)
    assert np.array_equal(read_pixels(path), PIXELS)
