"""The arguments of every encoder, and the relaxation of Pillow's global limits."""

import io
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import IO, Any

from PIL import Image, PngImagePlugin

from aris_deploy.images.decoded import Page
from aris_deploy.images.pillow import to_pillow_image

DEFAULT_QUALITY = 95
MAX_METADATA_BYTES = 256 << 20


@dataclass(frozen=True)
class EncoderInput:
    """Pages that the format can store. Later pages are computed as they are iterated."""

    first_page: Page
    later_pages: Iterator[Page]
    page_count: int
    pixel_count: int  # of all pages
    loop_count: int
    quality: int | None  # None requests lossless encoding
    notes: set[str] = field(default_factory=set)  # to which the encoder adds its losses

    def iterate_pages(self) -> Iterator[Page]:
        return chain([self.first_page], self.later_pages)

    def save_with_pillow(self, file: IO[bytes], format_name: str, **options: Any) -> None:
        if self.page_count == 1:
            to_pillow_image(self.first_page.pixels).save(file, format_name, **options)
        else:
            frames = _FrameSequence(self.iterate_pages(), self.page_count)
            frames.save(file, format_name, save_all=True, loop=self.loop_count, **options)


class CheckedFile(io.BufferedRandom):
    """Given a descriptor, Pillow's encoders write to it directly and ignore short writes."""

    def fileno(self) -> int:
        raise io.UnsupportedOperation


class _FrameSequence(Image.Image):
    """A multi-frame image that holds one frame at a time, and so cannot rewind."""

    is_animated = True

    def __init__(self, pages: Iterator[Page], page_count: int) -> None:
        super().__init__()
        self._pages, self._index, self.n_frames = pages, -1, page_count
        self.seek(0)

    def seek(self, frame: int) -> None:
        if frame >= self.n_frames:
            raise EOFError
        if frame > self._index:
            page = next(self._pages)
            image, self._index = to_pillow_image(page.pixels), frame
            self.im, self._mode, self._size = image.im, image.mode, image.size
            self.info["duration"] = round(page.duration_ms or 0)

    def tell(self) -> int:
        return self._index


class _RelaxedLimits:
    """Lifts Pillow's limits while any thread decodes: scans and editors' metadata exceed them."""

    LIMITS = (
        (Image, "MAX_IMAGE_PIXELS", None),
        (PngImagePlugin, "MAX_TEXT_CHUNK", MAX_METADATA_BYTES),
        (PngImagePlugin, "MAX_TEXT_MEMORY", MAX_METADATA_BYTES),
    )

    def __init__(self) -> None:
        self._lock, self._user_count = threading.Lock(), 0
        self._previous: list[object] = []

    def __enter__(self) -> None:
        with self._lock:
            if self._user_count == 0:
                self._previous = [getattr(module, name) for module, name, _ in self.LIMITS]
                for module, name, value in self.LIMITS:
                    setattr(module, name, value)
            self._user_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._user_count -= 1
            if self._user_count == 0:
                for (module, name, _value), value in zip(self.LIMITS, self._previous, strict=True):
                    setattr(module, name, value)


relaxed_pillow_limits = _RelaxedLimits()
