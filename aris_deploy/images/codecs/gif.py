"""GIF, with libvips: Pillow's palettes and background disposal differ from other decoders'."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from aris_deploy.images import libvips
from aris_deploy.images.codecs.base import CheckedFile, EncoderInput
from aris_deploy.images.codecs.generic import extract_metadata
from aris_deploy.images.decoded import Header, ImageFile, Page


def open_gif(path: Path, image: Image.Image) -> ImageFile:
    import pyvips

    strip = libvips.load_image(path, n=-1, fail_on="truncated")
    height, width, metadata = strip.get_page_height(), strip.width, extract_metadata(image.info)
    frame_count = strip.height // height

    def read_pages() -> Iterator[Page]:
        region = pyvips.Region.new(strip)
        for index, delay in enumerate(strip.get("delay")[:frame_count]):
            content = region.fetch(0, index * height, width, height)
            pixels = np.frombuffer(content, np.uint8).reshape(height, width, -1)
            yield Page(pixels, None, delay if frame_count > 1 else None, metadata=metadata)

    shapes = [(height, width)] * frame_count
    return ImageFile(Header("GIF", shapes, 4, True, frame_count > 1, strip.get("loop")), read_pages)


def encode_gif(file: CheckedFile, source: EncoderInput) -> None:
    import pyvips

    source.notes.add("GIF stores 256 colors per frame and no partial transparency")
    (height, width, channels), delays = source.first_page.pixels.shape, []
    # libvips takes an animation as one tall image, so the frames pass through a file.
    with tempfile.TemporaryDirectory(dir=Path(file.name).parent) as directory:
        if source.page_count == 1:
            strip = libvips.from_array(source.first_page.pixels)
        else:
            with (path := Path(directory, "frames")).open("wb") as frames:
                for page in source.iterate_pages():
                    frames.write(np.ascontiguousarray(page.pixels))
                    delays.append(round(page.duration_ms or 0))
            strip = pyvips.Image.rawload(
                str(path), width, height * len(delays), channels, revalidate=True
            ).copy(interpretation="srgb" if channels > 2 else "b-w")
            strip.set_type(pyvips.GValue.gint_type, "page-height", height)
            strip.set_type(pyvips.GValue.gint_type, "loop", source.loop_count)
            strip.set_type(pyvips.GValue.array_int_type, "delay", delays)
        file.write(strip.gifsave_buffer(keep_duplicate_frames=True))
        strip.invalidate()  # or the operation cache keeps the frames
