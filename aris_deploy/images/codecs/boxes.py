"""The box structure that HEIF, AVIF, JPEG XL and JPEG 2000 share."""

from collections.abc import Iterator

from aris_deploy.images.decoded import GAIN_MAP_NOTE

GAIN_MAP_MARKERS = (b"tmap", b"aux:hdrgainmap")  # ISO 21496-1's brand, and Apple's image type


def iterate_boxes(content: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Yield the type and the payload of each top-level box."""
    offset, view = 0, memoryview(content)
    while offset + 8 <= len(content):
        length, start = int.from_bytes(view[offset : offset + 4]), offset + 8
        if length == 1:
            length, start = int.from_bytes(view[start : start + 8]), start + 8
        end = max(offset + length, start) if length else len(content)
        yield content[offset + 4 : offset + 8], view[start:end]
        offset = end


def get_gain_map_notes(content: bytes) -> tuple[str, ...]:
    for box_type, payload in iterate_boxes(content):
        is_index = box_type in (b"ftyp", b"meta")
        if box_type == b"jhgm" or (
            is_index and any(marker in bytes(payload) for marker in GAIN_MAP_MARKERS)
        ):
            return (GAIN_MAP_NOTE,)
    return ()
