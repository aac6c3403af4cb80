"""TIFF layouts, sample types, nodata values and georeferencing."""

from pathlib import Path

import numpy as np
import pytest
import pyvips
import tifffile
from file_support import convert_file, create_pixels, load_fast_model, read_pixels, run_job
from PIL import Image

from aris_deploy.images.nodata import fill_missing
from aris_deploy.images.reading import read_image

pytestmark = pytest.mark.usefixtures("directory")

PIXELS = create_pixels()
ELEVATION = np.tile(np.linspace(100, 150, 20), (16, 1))


def declare_nodata(text):
    return [(42113, "s", 0, text)] if text else []


@pytest.mark.parametrize(
    "options",
    [
        *({"compression": name} for name in ("zstd", "lzma", "lzw", "packbits", "lerc")),
        {"planarconfig": "separate", "tile": (16, 16), "compression": "zlib", "predictor": True},
        {"bigtiff": True, "byteorder": ">"},
    ],
    ids=str,
)
def test_compressions_and_layouts_are_decoded_exactly(options):
    pixels = create_pixels(dtype=np.uint16)
    stored = np.moveaxis(pixels, -1, 0) if "planarconfig" in options else pixels
    tifffile.imwrite("in.tif", stored, photometric="rgb", **options)
    assert np.array_equal(read_pixels("in.tif"), pixels)


def test_single_strip_over_50_mib_is_decoded():
    pixels = np.zeros((4000, 4500, 3), np.uint8)
    pixels[-1, -1] = 1, 2, 3
    tifffile.imwrite(
        "in.tif", pixels, compression="zlib", compressionargs={"level": 1}, rowsperstrip=4000
    )
    assert read_pixels("in.tif")[-1, -1].tolist() == [1, 2, 3]


@pytest.mark.parametrize("bit_depth", [2, 4, 6, 10, 12, 14])
def test_packed_samples_are_scaled_to_the_full_range(bit_depth):
    dtype, max_value = np.uint8 if bit_depth < 8 else np.uint16, 2**bit_depth - 1
    tifffile.imwrite(
        "in.tif", np.array([[0, max_value // 3, max_value]], dtype), bitspersample=bit_depth
    )
    full_scale = np.iinfo(dtype).max
    assert read_pixels("in.tif").ravel().tolist() == [0, full_scale // 3, full_scale]


def test_color_models_match_libvips():
    image, names = Image.fromarray(PIXELS), []
    for mode, compression in (
        *(("1", "group4"), ("1", "group3"), ("P", "tiff_lzw"), ("LAB", "raw"), ("LA", "raw")),
        *(("YCbCr", "jpeg"), ("YCbCr", "tiff_lzw"), ("RGB", "jpeg"), ("L", "jpeg")),
    ):
        names.append(f"{mode}_{compression}.tif")
        image.convert(mode).save(names[-1], compression=compression)
    tifffile.imwrite("white.tif", PIXELS[..., 0], photometric="miniswhite")
    premultiplied = np.dstack([PIXELS // 2, np.full_like(PIXELS[..., 0], 128)])
    tifffile.imwrite("premultiplied.tif", premultiplied, extrasamples=["assocalpha"])
    for name in (*names, "white.tif", "premultiplied.tif"):
        expected = pyvips.Image.new_from_buffer(Path(name).read_bytes(), "")
        expected = expected.colourspace("srgb") if "LAB" in name else expected
        assert np.abs(read_pixels(name) - np.atleast_3d(expected.numpy()).astype(int)).max() <= 1, (
            name
        )


@pytest.mark.parametrize(
    ("dtype", "offset"), [("int8", -125), ("int16", -500), ("int32", -(2**31)), ("uint32", 4e9)]
)
def test_wide_and_signed_integers_keep_their_type_and_values(dtype, offset):
    tifffile.imwrite("in.tif", (ELEVATION + offset).round().astype(dtype))
    result = convert_file("in.tif", "out.tif")[0].pixels[..., 0]
    assert result.dtype == dtype
    assert np.abs(result - float(offset) - ELEVATION.repeat(2, 0).repeat(2, 1)).max() < 2.5
    assert f"cannot store {dtype} values: use TIFF" in run_job("in.tif", "out.png").error


@pytest.mark.parametrize("scale", [2, 0.5])
@pytest.mark.parametrize(
    ("dtype", "nodata", "text"),
    [
        ("float32", np.finfo("f4").min, "-3.4028235e38"),
        ("float32", np.finfo("f4").min, "-3.40282e+38"),
        ("float32", -9999.9, "-9999.9"),
        ("float64", np.nan, "nan"),
        ("float16", np.nan, None),
        ("int16", -32768, "-32768"),
        ("uint16", 65535, "65535"),
        ("uint8", 0, "0"),
    ],
)
def test_nodata_stays_nodata_and_does_not_affect_other_samples(dtype, nodata, text, scale):
    samples = ELEVATION.astype(dtype)
    tifffile.imwrite("complete.tif", samples)
    samples[:4, 6:12] = nodata
    tifffile.imwrite("in.tif", samples, extratags=declare_nodata(text))
    page, expected = (
        convert_file(name, "out.tif", scale=scale)[0] for name in ("in.tif", "complete.tif")
    )
    mask = np.zeros(page.pixels.shape, bool)
    mask[: int(4 * scale), int(6 * scale) : int(12 * scale)] = True
    assert np.array_equal(page.find_missing_samples(), mask)
    assert (page.nodata is None) == (text is None)
    np.testing.assert_array_equal(page.pixels[mask], samples[0, 6])
    assert np.abs(page.pixels[~mask].astype(float) - expected.pixels[~mask]).max() < 2


def test_valid_results_never_equal_nodata_and_nodata_becomes_transparent_in_png():
    samples = np.full((8, 12), 1, np.uint8)
    samples[:, 4:8], samples[0, 0] = 255, 0
    tifffile.imwrite("in.tif", samples, extratags=declare_nodata("0"))
    assert (convert_file("in.tif", "out.tif")[0].pixels == 0).sum() == 4
    page, notes = convert_file("in.tif", "out.png")
    assert (page.pixels[..., 1] == 0).sum() == 4
    assert "nodata" in notes


@pytest.mark.parametrize(
    ("photometric", "extrasamples"),
    [("rgb", (0,)), ("minisblack", (0,)), ("minisblack", (0,) * 5), ("rgb", (0, 2))],
)
def test_unspecified_extra_samples_are_independent_bands(photometric, extrasamples):
    color_count, upscaler = 3 if photometric == "rgb" else 1, load_fast_model()
    samples = create_pixels(color_count + len(extrasamples), np.uint16)
    samples[:, :10, color_count] = 0
    if extrasamples[-1]:
        samples[..., -1] = 65535
    tifffile.imwrite("in.tif", samples, photometric=photometric, extrasamples=extrasamples)
    result = convert_file("in.tif", "out.tif")[0].pixels.astype(int)
    with tifffile.TiffFile("out.tif") as file:
        assert file.pages[0].extrasamples == extrasamples
    for bands in (slice(color_count), slice(color_count, color_count + 1)):
        assert np.abs(result[..., bands] - upscaler(samples[..., bands], 2)).max() <= 1
    page, notes = convert_file("in.tif", "out.png")
    assert page.pixels.shape[2] == color_count + bool(extrasamples[-1])
    assert "extra bands" in notes


@pytest.mark.parametrize("is_main_in_subifd", [False, True])
def test_main_image_is_selected_among_subifds(is_main_in_subifd):
    images = [(PIXELS, 0), (PIXELS[::4, ::4], 1)][:: -1 if is_main_in_subifd else 1]
    with tifffile.TiffWriter("in.tif") as writer:
        writer.write(images[0][0], subfiletype=images[0][1], subifds=1)
        writer.write(images[1][0], subfiletype=images[1][1])
    (page,) = read_image(Path("in.tif")).pages
    assert np.array_equal(page.pixels, PIXELS)


@pytest.mark.parametrize(
    "options",
    [
        {"imagej": True, "truncate": True, "metadata": {"axes": "ZCYX"}, "byteorder": ">"},
        {"imagej": True, "metadata": {"axes": "ZCYX"}},
        {"truncate": True, "photometric": "minisblack"},
        {"volumetric": True, "photometric": "minisblack"},
        {"ome": True, "photometric": "minisblack"},
    ],
    ids=str,
)
def test_every_plane_of_a_stack_is_upscaled(options):
    stack = np.arange(1000, 7000, 1000, np.uint16).reshape(3, 2, 1, 1).repeat(6, 2).repeat(8, 3)
    tifffile.imwrite("in.tif", stack, **options)
    assert run_job("in.tif", "out.tif").error is None
    result = tifffile.imread("out.tif")
    assert result.shape == ((3, 2, 12, 16) if "imagej" in options else (6, 12, 16))
    assert np.array_equal(result[..., 5, 5].ravel(), stack[..., 0, 0].ravel())


@pytest.mark.parametrize(
    ("samples", "options", "cause"),
    [
        (PIXELS[..., 0], {"photometric": "cfa"}, "CFA"),
        (PIXELS[..., 0].astype(np.complex64), {}, "COMPLEXIEEEFP"),
        (create_pixels(4).astype("f4"), {"photometric": "separated"}, "SEPARATED"),
    ],
)
def test_unsupported_layout_is_named(samples, options, cause):
    tifffile.imwrite("in.tif", samples, **options)
    assert cause in run_job("in.tif", "out.tif").error


@pytest.mark.parametrize(
    "options", [{}, {"compression": "zlib"}, {"imagej": True, "truncate": True}]
)
def test_truncated_stack_is_an_error(options):
    tifffile.imwrite("whole.tif", np.stack([PIXELS] * 5), **options)
    content = Path("whole.tif").read_bytes()
    for fraction in (0.1, 0.3, 0.5, 0.7, 0.9):
        Path("in.tif").write_bytes(content[: int(len(content) * fraction)])
        assert run_job("in.tif", "out.tif").error


@pytest.mark.parametrize("raster_type", [1, 2])
@pytest.mark.parametrize("byteorder", "<>")
def test_georeferencing_covers_the_same_ground(raster_type, byteorder):
    keys = (1, 1, 0, 2, 1025, 0, 1, raster_type, 3072, 0, 1, 32632)
    matrix = (10, 0, 0, 500_000, 0, -20, 0, 4_000_000, 0, 0, 0, 0, 0, 0, 0, 1)
    statistics = '<GDALMetadata><Item name="STATISTICS_MAXIMUM">9</Item></GDALMetadata>'
    tags = [(33550, "d", 3, (10, 20, 0)), (33922, "d", 6, (0, 0, 0, 500_000, 4_000_000, 0))]
    tags += [(34264, "d", 16, matrix), (34735, "H", 12, keys), (42112, "s", 0, statistics)]
    tifffile.imwrite("in.tif", PIXELS, extratags=tags, byteorder=byteorder)
    assert not convert_file("in.tif", "out.tif", box=(4, 2, 12, 10))[1]
    # With PixelIsPoint, the first pixel's center moves by a quarter of an input pixel.
    left, top = (500_040, 3_999_960) if raster_type == 1 else (500_037.5, 3_999_965)
    with tifffile.TiffFile("out.tif") as file:
        get_value = file.pages[0].tags.valueof
        assert (get_value(33550), get_value(33922)) == ((5, 10, 0), (0, 0, 0, left, top, 0))
        assert get_value(34264)[:8] == (5, 0, 0, left, 0, -10, 0, top)
        assert (get_value(34735), get_value(42112)) == (keys, "<GDALMetadata></GDALMetadata>")
    assert "PNG cannot store GeoTIFF" in convert_file("in.tif", "out.png")[1]


def test_float_alpha_keeps_its_own_range():
    samples = np.dstack([ELEVATION, np.where(ELEVATION < 125, 50, 200)]).astype(np.float32)
    tifffile.imwrite("in.tif", samples, photometric="minisblack", extrasamples=["unassalpha"])
    alpha = convert_file("in.tif", "out.tif")[0].pixels[8, [0, -1], 1]
    assert alpha == pytest.approx([50, 200], abs=0.5)


def test_nodata_is_filled_from_the_nearest_valid_sample_of_its_band():
    band = np.array([[0, 0, 0, 0, 0], [0, 1, 0, 0, 2], [0, 3, 0, 0, 4]])
    samples = np.dstack([band, band * 0])
    filled = fill_missing(samples, samples == 0)
    assert filled[..., 0].tolist() == [[1, 1, 1, 2, 2], [1, 1, 1, 2, 2], [3, 3, 3, 4, 4]]
    assert (filled[..., 1] == 1).all()
