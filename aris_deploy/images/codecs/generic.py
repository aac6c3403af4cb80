"""Decoding with Pillow. The modules of the formats with special cases build on this one."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from aris_deploy.core.resampling import Array
from aris_deploy.images.decoded import Header, ImageFile, Page, get_oriented_shape, orient_page
from aris_deploy.images.metadata.color import ColorTags
from aris_deploy.images.metadata.exif import parse_exif
from aris_deploy.images.metadata.iptc import RESOURCE_ID
from aris_deploy.images.metadata.record import (
    COMMENT_KEYWORD,
    Metadata,
    Resolution,
    get_exif_resolution,
)
from aris_deploy.images.pillow import extract_pixels

# The later frames of these are previews, gain maps or layers of the first.
SINGLE_IMAGE_FORMATS = ("MPO", "PSD")
PAGED_FORMATS = ("DCX",)


def extract_metadata(info: dict[Any, Any]) -> Metadata:
    """Convert the `info` of a Pillow image."""
    tags, resolution = parse_exif(info.get("exif") or b""), None
    if min(density := info.get("dpi", (0, 0))) > 0:
        resolution = Resolution(float(density[0]), float(density[1]))
    elif min(density := info.get("aspect", (0, 0))) > 0 and density[0] != density[1]:
        resolution = Resolution(density[0], density[1], is_per_inch=False)
    comment = info.get("comment")
    return Metadata(
        tags,
        bytes(info.get("xmp") or b""),
        info.get("photoshop", {}).get(RESOURCE_ID, b""),
        ((COMMENT_KEYWORD, comment.decode("latin-1")),) if isinstance(comment, bytes) else (),
        resolution or get_exif_resolution(tags),
    )


def open_with_pillow(
    path: Path,
    image: Image.Image,
    metadata: Metadata | None = None,
    color_tags: ColorTags | None = None,
    **header_fields: Any,
) -> ImageFile:
    """Describe `image`, which Pillow has opened from `path` and not yet decoded."""
    metadata, name = metadata or extract_metadata(image.info), str(image.format)
    frame_count = 1 if name in SINGLE_IMAGE_FORMATS else getattr(image, "n_frames", 1)
    # An animated PNG may begin with a default image that is not part of the animation.
    indices = range(1 if frame_count > 1 and image.info.get("default_image") else 0, frame_count)
    shape = get_oriented_shape(image.height, image.width, metadata.get_orientation())
    header = Header(
        "JPEG" if name == "MPO" else name,
        [shape] * len(indices),
        4,
        is_animation=len(indices) > 1 and name not in PAGED_FORMATS,
        loop_count=image.info.get("loop", 0),
    )
    header = replace(header, **header_fields)
    template = Page(None, None, None, color_tags or ColorTags(), metadata)
    return ImageFile(header, partial(_read_frames, path, header, indices, template))


def create_still_reader(
    template: Page, orientation: int, decode: Callable[[], Array]
) -> Callable[[], Iterator[Page]]:
    """Return `ImageFile.read_pages` for one page, whose pixels are the result of `decode()`."""

    def read_pages() -> Iterator[Page]:
        pixels = np.atleast_3d(decode())
        yield orient_page(replace(template, pixels=pixels), orientation)

    return read_pages


def _read_frames(path: Path, header: Header, indices: range, template: Page) -> Iterator[Page]:
    with Image.open(path, formats=[header.format_name]) as image:
        for index in indices:
            if index:
                image.seek(index)
            image.load()
            pixels, info = extract_pixels(image)
            page = replace(
                template,
                pixels=np.atleast_3d(pixels),
                icc_profile=info.get("icc_profile"),
                duration_ms=image.info.get("duration", 0) if header.is_animation else None,
            )
            yield orient_page(page, template.metadata.get_orientation())
