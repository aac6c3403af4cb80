"""EXIF, XMP, IPTC, text, resolution and color descriptions, from and to every format."""

import io
import struct
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import pyvips
import tifffile
from file_support import (
    PNG_END_LENGTH,
    convert_file,
    create_pixels,
    insert_png_chunk,
    load_fast_model,
    read_pixels,
)
from PIL import Image, ImageCms, IptcImagePlugin, PngImagePlugin
from PIL.ExifTags import GPS, IFD, Base

pytestmark = pytest.mark.usefixtures("directory")

IMAGE = Image.fromarray(create_pixels())
COPYRIGHT = "© Zoë".encode()
PLACEHOLDER = "#" * len(COPYRIGHT)  # Pillow writes only ASCII
SECRETS = (b"SERIAL", b"MAKERNOTE", b"48,51", b"SECRETDATUM")
XMP = b"""<x:xmpmeta xmlns:x="adobe:ns:meta/">
<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description xmlns:e="http://ns.adobe.com/exif/1.0/" xmlns:tiff="http://ns.adobe.com/tiff/1.0/"
 xmlns:aux="http://ns.adobe.com/exif/1.0/aux/" xmlns:xmp="http://ns.adobe.com/xap/1.0/"
 e:GPSLatitude='48,51N' e:PixelXDimension="20" tiff:Orientation="6" tiff:XResolution="300/1">
<e:GPSLongitude>48,51E</e:GPSLongitude><aux:SerialNumber>SERIAL</aux:SerialNumber>
<xmp:Label>Harbor</xmp:Label><xmp:Thumbnails>THUMBNAIL</xmp:Thumbnails>
</rdf:Description></rdf:RDF></x:xmpmeta>"""
IPTC = b"\x1c\x02\x78\x00\x07caption"
SUFFIXES = ["jpg", "png", "webp", "avif", "tif"]


def create_exif():
    exif = Image.Exif()
    exif.update({Base.Orientation: 6, Base.Copyright: PLACEHOLDER, Base.ResolutionUnit: 2})
    exif.update({Base.XResolution: 300, Base.YResolution: 150})
    exif[IFD.Exif] = {
        Base.DateTimeOriginal: "2020:01:02 03:04:05",
        Base.ExifImageWidth: 20,
        Base.ExifImageHeight: 16,
        Base.BodySerialNumber: "SERIAL",
        Base.LensSerialNumber: "SERIAL",
        Base.MakerNote: b"MAKERNOTE",
    }
    exif[IFD.GPSInfo] = {GPS.GPSLatitude: (48.0, 51.0, 0.0), GPS.GPSMapDatum: "SECRETDATUM"}
    return exif


def save_photo(suffix):
    options = {"tiffinfo": {**create_exif(), Base.XMLPacket: XMP}} if suffix == "tif" else {}
    exif, path = create_exif().tobytes(), Path(f"in.{suffix}")
    if suffix == "png":  # its chunks have checksums
        exif = exif.replace(PLACEHOLDER.encode(), COPYRIGHT)
    IMAGE.save(path, exif=exif, xmp=XMP, **options)
    path.write_bytes(path.read_bytes().replace(PLACEHOLDER.encode(), COPYRIGHT))
    if suffix == "png":
        insert_png_chunk("in.png", b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + XMP)
    return f"in.{suffix}"


@pytest.mark.parametrize("output_suffix", SUFFIXES)
@pytest.mark.parametrize("input_suffix", SUFFIXES)
def test_default_keeps_corrected_metadata_without_private_fields(input_suffix, output_suffix):
    page, notes = convert_file(save_photo(input_suffix), output := f"out.{output_suffix}")
    content = Path(output).read_bytes()
    assert not notes
    assert not [secret for secret in (*SECRETS, b"THUMBNAIL") if secret in content]
    assert COPYRIGHT in content
    with Image.open(output) as result:
        exif, xmp = result.getexif(), result.info["xmp"]
        details = exif.get_ifd(IFD.Exif)
        assert (result.size, exif.get(Base.Orientation, 1)) == ((32, 40), 1)
        assert IFD.GPSInfo not in exif
        density = exif.get(Base.XResolution), exif.get(Base.YResolution)
    assert details[Base.DateTimeOriginal] == "2020:01:02 03:04:05"
    assert (details[Base.ExifImageWidth], details[Base.ExifImageHeight]) == (32, 40)
    assert density == (
        (None, None) if (input_suffix, output_suffix) == ("tif", "png") else (300, 600)
    )
    assert page.metadata.resolution[:2] == pytest.approx((300, 600), 1e-3)
    assert all(text in xmp for text in (b"Harbor", b'XDimension="32"', b'YResolution="600/1"'))
    assert b"Orientation" not in xmp


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_all_keeps_private_fields_and_none_keeps_nothing(suffix):
    output = Path(f"out.{suffix}")
    convert_file(save_photo("png"), output, metadata="all")
    assert all(secret in output.read_bytes() for secret in SECRETS)
    with Image.open(output) as result:
        assert result.getexif().get_ifd(IFD.GPSInfo)[GPS.GPSLatitude] == (48, 51, 0)
    assert convert_file("in.png", output, metadata="none")[0].pixels.shape == (40, 32, 3)
    assert not [text for text in (*SECRETS, COPYRIGHT, b"Harbor") if text in output.read_bytes()]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_trailing_exif_orientation_matches_libvips(orientation):
    exif = Image.Exif()
    exif[Base.Orientation] = orientation
    IMAGE.save("in.png")
    insert_png_chunk("in.png", b"eXIf", exif.tobytes()[6:], -PNG_END_LENGTH)
    IMAGE.save(buffer := io.BytesIO(), "TIFF", exif=exif)
    expected = pyvips.Image.new_from_buffer(buffer.getvalue(), "").autorot().numpy()
    assert np.array_equal(convert_file("in.png", "out.png", scale=1)[0].pixels, expected)


def test_iptc_passes_through_jpeg_png_and_tiff():
    resources = (
        b"Photoshop 3.0\0008BIM\x04\x0c\0\0\0\0\0\x0aTHUMBNAIL.8BIM\x04\x04\0\0\0\0\0\x0c" + IPTC
    )
    IMAGE.save("0.jpg", extra=struct.pack(">HH", 0xFFED, len(resources) + 2) + resources)
    for source, output in (("0.jpg", "1.png"), ("1.png", "2.tif"), ("2.tif", "3.jpg")):
        convert_file(source, output, scale=1)
        assert b"THUMBNAIL" not in Path(output).read_bytes()
    assert IptcImagePlugin.getiptcinfo(Image.open("3.jpg")) == {(2, 120): b"caption"}
    assert convert_file("0.jpg", "out.webp")[1] == "WEBP cannot store IPTC"


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_png_text_is_kept_without_the_location_that_imagemagick_stores_in_it(dtype):
    Path("in.png").write_bytes(imagecodecs.png_encode(create_pixels(dtype=dtype)))
    exif, info = create_exif().tobytes(), PngImagePlugin.PngInfo()
    info.add_text("parameters", "seed=1")
    info.add_text("Title", "写真", zip=True)
    info.add_text("exif:GPSLatitude", "48,51")
    info.add_text("Raw profile type exif", f"\nexif\n{len(exif):8}\n{exif.hex()}\n", zip=True)
    for chunk_type, payload, _ in info.chunks:
        insert_png_chunk("in.png", chunk_type, payload, -PNG_END_LENGTH)
    assert convert_file("in.png", "out.png")[0].pixels.dtype == dtype
    result = Image.open("out.png")
    assert result.text == {"parameters": "seed=1", "Title": "写真"}
    assert (Base.Copyright in result.getexif(), IFD.GPSInfo in result.getexif()) == (True, False)
    assert "cannot store PNG text" in convert_file("in.png", "out.jpg")[1]


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "bmp"])
def test_physical_size_of_a_fax_is_kept(suffix):
    IMAGE.convert("1").save("fax.tif", dpi=(204, 98), compression="group4")
    convert_file("fax.tif", f"out.{suffix}", scale=None, size=(40, 48))
    assert Image.open(f"out.{suffix}").info["dpi"] == pytest.approx((408, 294), 1e-3)


def test_large_png_profile_and_xmp_are_kept():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes() + bytes(2 << 20)
    info, limit = PngImagePlugin.PngInfo(), PngImagePlugin.MAX_TEXT_CHUNK
    info.add_itxt("XML:com.adobe.xmp", XMP.replace(b"Harbor", b"a" * (2 << 20)), zip=True)
    IMAGE.save("in.png", icc_profile=profile, pnginfo=info)
    page, _ = convert_file("in.png", "out.png")
    assert (page.icc_profile, len(page.metadata.xmp) > 2 << 20) == (profile, True)
    assert "XMP of more than 64 KiB" in convert_file("in.png", "out.jpg")[1]
    assert limit == PngImagePlugin.MAX_TEXT_CHUNK


def test_malformed_metadata_is_dropped_without_failing_the_image():
    IMAGE.save("in.jpg", exif=b"Exif\0\0MM\0*\0\0\xff\xffgarbage", xmp=XMP[:-40])
    assert "malformed" in convert_file("in.jpg", "out.jpg")[1]
    assert b"48,51" not in Path("out.jpg").read_bytes()


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_png_color_chunks_are_kept(dtype):
    chromaticity = struct.pack(">8I", 31270, 32900, 70800, 29200, 17000, 79700, 13100, 4600)
    chunks = {b"cICP": bytes([9, 16, 0, 1]), b"gAMA": b"\0\1\x86\xa0", b"cHRM": chromaticity}
    Path("in.png").write_bytes(imagecodecs.png_encode(create_pixels(dtype=dtype)))
    for chunk_type, payload in chunks.items():
        insert_png_chunk("in.png", chunk_type, payload)
    assert not convert_file("in.png", "out.png", metadata="none")[1]
    header = Path("out.png").read_bytes().partition(b"IDAT")[0]
    assert all(chunk_type + payload in header for chunk_type, payload in chunks.items())
    assert convert_file("in.png", "out.avif")[0].color_tags.cicp == chunks[b"cICP"]
    info = imagecodecs.avif_info(Path("out.avif").read_bytes())
    assert (info["primaries"], info["transfer"]) == (9, 16)
    page, notes = convert_file("in.png", "out.tif")
    assert b"cicp\0\0\0\0\x09\x10" in page.icc_profile
    assert "cICP" in notes


@pytest.mark.parametrize("suffix", ["jpg", "webp", "tif", "avif", "bmp", "pnm"])
@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize(
    ("chunk_type", "payload"), [(b"gAMA", b"\0\1\x86\xa0"), (b"cICP", b"\1\x08\0\1")]
)
def test_linear_png_displays_the_same_in_other_formats(chunk_type, payload, mode, suffix):
    Image.new("L", (8, 8), 55).convert(mode).save("in.png")
    insert_png_chunk("in.png", chunk_type, payload)
    page, _ = convert_file("in.png", f"out.{suffix}")
    if page.color_tags.cicp:
        assert page.color_tags.cicp == payload
        return
    result = Image.open(f"out.{suffix}")
    if page.icc_profile:
        profiles = io.BytesIO(page.icc_profile), ImageCms.createProfile("sRGB")
        result = ImageCms.profileToProfile(result, *profiles, outputMode="RGB")
    assert np.abs(np.asarray(result, int) - 128).max() <= 1  # sRGB's code for 55 / 255


def test_gain_map_is_reported_and_its_xmp_is_removed():
    linear = (create_pixels(shape=(32, 40)) / 32).astype(np.float32)
    pyvips.Image.new_from_array(linear, interpretation="scrgb").uhdrsave("in.jpg")
    assert "the result is SDR" in convert_file("in.jpg", "out.jpg", metadata="all")[1]
    assert b"gain-map" not in Path("out.jpg").read_bytes()


def test_untagged_cmyk_gives_one_result_from_every_container():
    image = Image.new("CMYK", (8, 8), (255, 0, 0, 0))
    image.save("in.jpg", quality=100)
    image.save("in.jp2")
    tifffile.imwrite("in.tif", np.asarray(image), photometric="separated")
    expected = pyvips.Image.new_from_file("in.tif").icc_transform("srgb").numpy()[0, 0].tolist()
    assert [read_pixels(name)[0, 0].tolist() for name in ("in.jpg", "in.jp2", "in.tif")] == [
        expected
    ] * 3
    assert np.asarray(load_fast_model()(image, 1))[0, 0].tolist() == expected
