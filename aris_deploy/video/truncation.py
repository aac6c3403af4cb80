"""Detecting a truncated file before decoding it. FFmpeg just stops at the end of the data."""

from pathlib import Path
from typing import IO, Any

from aris_deploy.core.errors import InputError
from aris_deploy.video.containers import EBML_SIGNATURE

SEGMENT_ID = b"\x18\x53\x80\x67"
TOP_LEVEL_BOXES = (b"ftyp", b"moov", b"mdat", b"moof", b"free", b"wide", b"uuid", b"sidx", b"styp")


def check_complete(path: Path, container: Any) -> None:
    """Raise InputError if the container's index or header refers to bytes past the file's end."""
    with path.open("rb") as file:
        prefix = file.read(256)
        ends = [_find_end_of_boxes(file) if prefix[4:8] == b"ftyp" else _get_declared_size(prefix)]
    for stream in container.streams:
        if len(stream.index_entries):
            ends.append(stream.index_entries[-1].pos + stream.index_entries[-1].size)
    if max(ends) > (size := path.stat().st_size):
        raise InputError(f"is truncated: expected at least {max(ends):,} bytes, got {size:,}")


def _find_end_of_boxes(file: IO[bytes]) -> int:
    """Walk the top level of an MP4 or MOV file. Cameras may append other data after it."""
    end = file.seek(0)
    while len(header := file.read(16)) >= 8 and header[4:8] in TOP_LEVEL_BOXES:
        length = int.from_bytes(header[:4])
        if (length := int.from_bytes(header[8:]) if length == 1 else length) < 8:
            break  # 0 extends to the end of the file
        end = file.seek(min(end + length, 2**40))
    return end


def _get_declared_size(prefix: bytes) -> int:
    """Return 0 if it is unknown, as in a file that was written to a pipe."""
    if prefix.startswith(b"RIFF"):
        size = int.from_bytes(prefix[4:8], "little")
        return 0 if size == 2**32 - 1 else size + 8
    if not prefix.startswith(EBML_SIGNATURE) or SEGMENT_ID not in prefix[:-12]:
        return 0
    # The leading zeros of an EBML integer give its length, and all ones mean unknown.
    start = prefix.index(SEGMENT_ID) + len(SEGMENT_ID)
    length = 9 - prefix[start].bit_length()
    mask = 2 ** (7 * length) - 1
    size = int.from_bytes(prefix[start : start + length]) & mask
    return 0 if size == mask else start + length + size
