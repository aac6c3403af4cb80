"""Reading JPEG XL."""

from pathlib import Path

from aris_deploy.core.errors import InputError
from aris_deploy.core.resampling import Array
from aris_deploy.images.codecs.boxes import get_gain_map_notes, iterate_boxes
from aris_deploy.images.codecs.generic import create_still_reader, extract_metadata
from aris_deploy.images.codecs.jpegxl_header import MAX_HEADER_LENGTH, has_premultiplied_alpha
from aris_deploy.images.decoded import Header, ImageFile, Page, expand_bit_depth
from aris_deploy.images.metadata.color import BT709_PRIMARIES, SRGB_TRANSFER

CODESTREAM_SIGNATURE, CONTAINER_SIGNATURE = b"\xff\x0a", b"\0\0\0\x0cJXL \r\n\x87\n"


def is_jpegxl(prefix: bytes) -> bool:
    return prefix.startswith((CODESTREAM_SIGNATURE, CONTAINER_SIGNATURE))


def open_jpegxl(path: Path, max_frames: int) -> ImageFile:
    import imagecodecs

    content, boxes = path.read_bytes(), {}
    notes: tuple[str, ...] = ()
    info = imagecodecs.jpegxl_info(content)
    if info["frames"] > 1:
        raise InputError("animated JPEG XL is not supported")
    if any(channel != imagecodecs.JPEGXL.CHANNEL.ALPHA for channel in info["extrachannels"]):
        raise InputError("JPEG XL with extra channels other than alpha is not supported")
    codestream = content
    if content.startswith(CONTAINER_SIGNATURE):
        notes, codestream = get_gain_map_notes(content), b""
        for box_type, payload in iterate_boxes(content):
            if box_type == b"brob":
                boxes[bytes(payload[:4])] = imagecodecs.brotli_decode(payload[4:])
            elif box_type in (b"Exif", b"xml ", b"jbrd"):
                boxes[box_type] = bytes(payload)
            elif box_type in (b"jxlc", b"jxlp") and len(codestream) < MAX_HEADER_LENGTH:
                # A partial codestream begins with its index.
                codestream += payload[4 * (box_type == b"jxlp") :][:MAX_HEADER_LENGTH]
    exif = boxes.get(b"Exif", b"")
    metadata = extract_metadata(
        {"exif": exif[4 + int.from_bytes(exif[:4]) :], "xmp": boxes.get(b"xml ")}
    )
    is_srgb = info["transfer"] == SRGB_TRANSFER and info["primaries"] in (BT709_PRIMARIES, None)

    def decode() -> Array:
        pixels = imagecodecs.jpegxl_decode(content)
        is_integer = pixels.dtype.kind == "u"
        return expand_bit_depth(pixels, 2 ** info["bitspersample"] - 1) if is_integer else pixels

    template = Page(None, None if is_srgb else info["iccprofile"], metadata=metadata)
    is_lossless = not info["xyb"] and b"jbrd" not in boxes  # that box marks a recompressed JPEG
    header = Header(
        "JPEGXL",
        [info["shape"][:2]],
        4 * info["dtype"].itemsize,
        is_lossless,
        notes=notes,
        is_premultiplied=has_premultiplied_alpha(codestream),
    )
    return ImageFile(header, create_still_reader(template, 1, decode))
