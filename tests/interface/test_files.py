"""Upscaling a file preserves its bit depth, channels, profile, orientation and frames."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageSequence

import aris_deploy
from aris_deploy.images.decoded import DecodedImage, Page
from aris_deploy.images.reading import read_header, read_image
from aris_deploy.images.sample import draw_sample
from aris_deploy.images.writing import write_image
from support import compute_psnr, create_image, load

pyvips = pytest.importorskip("pyvips")
tifffile = pytest.importorskip("tifffile")
pytestmark = pytest.mark.usefixtures("directory")

PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
UPSCALER = aris_deploy.load()


def upscale_file(source, output, **options):
    (job_result,) = aris_deploy.upscale_files(
        source, output, upscaler=UPSCALER, **{"scale": 2, **options}
    )
    assert job_result.error is None
    return read_image(Path(output)), job_result.notes


def get_upscale_error(source, output="out.png", **options):
    (job_result,) = aris_deploy.upscale_files(
        source, output, upscaler=UPSCALER, **{"scale": 2, **options}
    )
    assert not Path(output).exists()
    return job_result.error


def read_first_page(path):
    return read_image(Path(path)).pages[0].pixels


@pytest.mark.parametrize("name", ["ü 写真 [1].png", "image.TIF"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_lossless_formats_preserve_pixels_and_profile(name, dtype, channels):
    pixels = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (3, 4, channels), dtype)
    profile = PROFILE if channels > 2 else None
    assert not write_image(Path(name), DecodedImage([Page(pixels, profile)]))
    (page,) = read_image(Path(name)).pages
    assert np.array_equal(page.pixels, pixels)
    assert page.icc_profile == profile


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
def test_orientation_is_applied_once(suffix):
    upright, exif = draw_sample((60, 40)), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(f"rotated{suffix}", exif=exif)
    assert read_header(Path(f"rotated{suffix}")).shapes == [(40, 60)]
    result, _ = upscale_file(f"rotated{suffix}", f"out{suffix}", scale=1)
    from_pillow = UPSCALER(Image.open(f"rotated{suffix}"), 1)
    assert ExifTags.Base.Orientation not in from_pillow.getexif()
    for pixels in (result.pages[0].pixels, np.asarray(from_pillow)):
        assert np.abs(pixels - np.asarray(upright, int)).mean() < 12


def test_dark_16_bit_image_preserves_precision(small_model):
    dark = (create_image(20, 24) * 200).astype(np.uint16)
    write_image(Path("dark.png"), DecodedImage([Page(dark)]))
    default_upscaler = aris_deploy.load(small_model)
    aris_deploy.upscale_files("dark.png", "out.png", scale=2, upscaler=default_upscaler)
    unrounded, fp32_result = (
        upscaler(dark.astype("f4") / 65535, 2) * 65535
        for upscaler in (default_upscaler, load(small_model))
    )
    assert np.abs(read_first_page("out.png") - unrounded).max() <= 0.51
    assert unrounded.std() > 10
    # The default may be bf16, whose PSNR limit must hold relative to this image's narrow range.
    assert compute_psnr(unrounded / 200, fp32_result / 200) > 50


@pytest.mark.parametrize(("gain", "offset"), [(1, 0), (4000, -300)])
@pytest.mark.parametrize("channels", [slice(0, 1), slice(0, 3)])
def test_float_tiff_preserves_dtype_and_range(gain, offset, channels):
    pixels = create_image(20, 24)[..., channels]
    write_image(Path("float.tif"), DecodedImage([Page(pixels * gain + offset)]))
    result = upscale_file("float.tif", "out.tif")[0].pages[0].pixels
    assert result.dtype == np.float32
    assert compute_psnr((result - offset) / gain, UPSCALER(pixels, 2)) > 35
    if gain > 1:
        assert "use TIFF" in get_upscale_error("float.tif")


def test_unsupported_properties_are_converted_with_notes():
    pixels = np.array([[[0, 0, 0, 0], [257, 514, 65535, 65535]]], np.uint16)
    notes = write_image(Path("flat.bmp"), DecodedImage([Page(pixels, PROFILE)]))
    assert read_first_page("flat.bmp").tolist() == [[[255, 255, 255], [1, 2, 255]]]
    assert all(word in " ".join(notes) for word in ("transparency", "uint8", "profile"))


def test_profile_is_preserved_or_applied(shared):
    source = shared / "data/formats/wide-gamut/rgb-to-gbr-test.png"
    (original,) = read_image(source).pages
    for name in ("out.png", "out.jpg", "out.webp", "out.tif"):
        assert upscale_file(source, name, scale=0.5)[0].pages[0].icc_profile == original.icc_profile
    expected = pyvips.Image.new_from_file(source).icc_transform("srgb").numpy()[..., :3]
    assert (
        np.abs(
            upscale_file(source, "out.bmp", scale=1)[0].pages[0].pixels - expected.astype(int)
        ).mean()
        < 1
    )


def test_quality_option_controls_lossy_formats():
    draw_sample((40, 30)).save("photo.png")
    lossless = upscale_file("photo.png", "exact.png")[0].pages[0].pixels / 255

    def score_output(name, **options):
        return compute_psnr(
            upscale_file("photo.png", name, **options)[0].pages[0].pixels / 255 + 1e-9, lossless
        )

    assert score_output("low.jpg", quality=30) + 5 < score_output("default.jpg") > 38
    assert (
        score_output("low.webp", quality=30)
        < score_output("high.webp", quality=95)
        < 100
        < score_output("best.webp", quality=100)
        == score_output("default.webp")
    )


@pytest.mark.parametrize("output", [".gif", ".png", ".webp"])
@pytest.mark.parametrize(
    ("source", "loop_count"), [(".gif", 1), (".gif", 3), (".png", 0), (".webp", 2)]
)
def test_animation_preserves_frames_durations_and_loop_count(source, loop_count, output):
    frames = [Image.new("RGBA", (24, 8)) for _ in range(3)]
    for index, frame in enumerate(frames):
        frame.paste("red", (8 * index, 0, 8 * index + 8, 8))
    loop = {"loop": loop_count}
    if source == ".gif":  # GIF stores the number of repeats, and omits it for a single play
        loop = {"loop": loop_count - 1} if loop_count > 1 else {}
    options = {"duration": [40, 500, 120], "disposal": 2 if source == ".gif" else 0, **loop}
    frames[0].save(f"in{source}", save_all=True, append_images=frames[1:], **options)
    result, _ = upscale_file(f"in{source}", f"out{output}")
    assert [page.duration_ms for page in result.pages] == [40, 500, 120]
    assert result.loop_count == loop_count
    for index, frame in enumerate(ImageSequence.Iterator(Image.open(f"out{output}"))):
        alpha = np.asarray(frame.convert("RGBA"))[8, 8::16, 3]
        assert list(alpha > 128) == [column == index for column in range(3)]


def test_tiff_pages_preserve_size_and_dtype_and_skip_thumbnails():
    with tifffile.TiffWriter("scan.tif") as file:
        file.write(np.full((6, 9), 700, np.uint16))
        file.write(np.zeros((2, 3), np.uint8), subfiletype=1)
        file.write(np.full((8, 5, 3), 9, np.uint8))
    pages = upscale_file("scan.tif", "out.tif")[0].pages
    assert [(page.pixels.shape, page.pixels.max()) for page in pages] == [
        ((12, 18, 1), 700),
        ((16, 10, 3), 9),
    ]
    assert upscale_file("scan.tif", "out.png")[1] == ("PNG stores only the first of the 2 pages",)


def test_mpo_previews_are_not_read_as_frames():
    first, second = (Image.new("RGB", (4, 4), color) for color in ("red", "blue"))
    first.save("camera.jpg", "MPO", save_all=True, append_images=[second])
    (page,) = read_image(Path("camera.jpg")).pages
    assert page.pixels[0, 0, 0] > 250


def write_header_only(path, width, height):
    """Write a PNG whose header declares `width` and `height`, but whose data cannot decode."""
    Image.new("L", (1, 1)).save(path)
    content = bytearray(Path(path).read_bytes())
    content[16:24] = struct.pack(">II", width, height)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    Path(path).write_bytes(content)


def test_limits_are_checked_before_decoding():
    write_header_only("huge.png", 70_000, 70_000)
    assert "the input, 70000x70000" in get_upscale_error("huge.png")
    write_header_only("scan.png", 20_000, 20_000)
    assert "the output, 80000x80000" in get_upscale_error("scan.png", scale=4)
    assert "16383 pixels per side" in get_upscale_error("scan.png", "out.webp")
    assert "limit is 1,000 " in get_upscale_error("scan.png", max_pixels=1000)
    frames = [Image.new("L", (2, 2), level) for level in range(3)]
    frames[0].save("three.gif", save_all=True, append_images=frames[1:])
    assert "3 frames: the limit is 2" in get_upscale_error("three.gif", max_frames=2)


def test_pillow_pixel_limit_is_ignored_and_restored(monkeypatch):
    draw_sample((30, 20)).save("photo.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    upscale_file("photo.png", "out.png")
    assert Image.MAX_IMAGE_PIXELS == 10


def test_sample_files_preserve_duration_dtype_channels_and_profile(shared):
    source = shared / "data/formats"
    job_results = aris_deploy.upscale_files(source, "out", size=(40, None), upscaler=UPSCALER)
    assert len(job_results) > 180
    assert [job_result.error for job_result in job_results if job_result.error] == []
    for job_result in job_results:
        before, after = (
            read_image(job_result.job.source).pages,
            read_image(job_result.job.output).pages,
        )
        assert sum(page.duration_ms or 0 for page in before) == sum(
            page.duration_ms or 0 for page in after
        )
        assert after[0].pixels.dtype == before[0].pixels.dtype, job_result
        if job_result.job.output.suffix not in (
            ".gif",
            ".webp",
        ):  # these encoders select the channels
            assert after[0].pixels.shape[2] == before[0].pixels.shape[2], job_result
            assert after[0].icc_profile == before[0].icc_profile, job_result


def test_pngsuite_and_gif_decoding_matches_libvips(shared):
    directory = shared / "data/formats"
    paths = [*directory.glob("pngsuite/*.png"), *directory.rglob("*.gif")]
    assert len(paths) > 100
    for path in paths:
        vips_pixels = np.atleast_3d(
            pyvips.Image.new_from_file(path, **{"n": -1} if path.suffix == ".gif" else {}).numpy()
        )
        pages = read_image(path).pages
        for page, expected in zip(pages, np.split(vips_pixels, len(pages)), strict=True):
            if path.suffix == ".gif":  # colors of transparent pixels may differ
                premultiplied = (
                    np.asarray(Image.fromarray(pixels).convert("RGBA").convert("RGBa"))
                    for pixels in (page.pixels, expected)
                )
                assert np.array_equal(*premultiplied), path
            else:
                assert np.array_equal(page.pixels.ravel(), expected.ravel()), path


def test_cmyk_is_converted_not_inverted(shared):
    directory = shared / "data/formats/pillow"
    Image.open(directory / "pil_sample_cmyk.jpg").save("cmyk.tif")
    for path in (directory / "pil_sample_cmyk.jpg", "cmyk.tif"):
        assert (
            np.abs(
                read_first_page(path).astype(int)
                - read_first_page(directory / "pil_sample_rgb.jpg")
            ).mean()
            < 40
        )
