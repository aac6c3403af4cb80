"""Container formats: their suffixes, their signatures, and opening them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from aris_deploy.core.errors import ArisError, BackendError, InputError, get_first_line
from aris_deploy.system.imports import import_optional

# FFmpeg's muxer for each output suffix.
MUXERS = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": "matroska", ".webm": "webm"}
DEFAULT_SUFFIX = ".mkv"  # it holds nearly every codec
VIDEO_SUFFIXES = frozenset(MUXERS).union(
    (".avi", ".wmv", ".flv", ".mpg", ".mpeg", ".vob", ".m2ts", ".ogv", ".3gp", ".mxf", ".y4m")
)
TRANSPORT_STREAM_SUFFIXES = (".ts", ".mts")  # also those of TypeScript
# Playlist formats are absent, since they make FFmpeg open other files and URLs.
DEMUXERS = "mov,matroska,avi,asf,flv,mpeg,mpegts,ogg,mxf,yuv4mpegpipe,ivf,nut,gif,apng"
EBML_SIGNATURE = b"\x1a\x45\xdf\xa3"
STILL_IMAGE_BRANDS = (b"avif", b"avis", b"heic", b"heix", b"mif1", b"msf1", b"crx ")
SIGNATURE_LENGTH = 400


def import_av() -> Any:
    try:
        return import_optional("av", "video", "video")
    except BackendError as error:
        raise InputError(str(error)) from error  # the images of a run are unaffected


def detect_video_suffix(path: Path) -> str | None:
    """Return the suffix of a common container by the file's content, or None."""
    try:
        with path.open("rb") as file:
            prefix = file.read(SIGNATURE_LENGTH)
    except OSError:
        return None
    if prefix.startswith(EBML_SIGNATURE):
        return ".webm" if b"webm" in prefix[:48] else ".mkv"
    if prefix[4:8] == b"ftyp" and prefix[8:12] not in STILL_IMAGE_BRANDS:
        return ".mov" if prefix[8:12] == b"qt  " else ".mp4"
    if prefix[8:12] == b"AVI ":
        return ".avi"
    if prefix.startswith(b"YUV4MPEG2"):
        return ".y4m"
    # A transport stream repeats its sync byte in packets of 188 or 192 bytes.
    return ".m2ts" if b"GGG" in (prefix[::188], prefix[4::192]) else None


@contextmanager
def open_input(path: Path) -> Iterator[Any]:
    """Open a container, and raise FFmpeg's errors inside the context as `InputError`."""
    av = import_av()
    try:
        with av.open(path, "r", container_options={"format_whitelist": DEMUXERS}) as container:
            yield container
    except ArisError:
        raise
    except av.FFmpegError as error:
        cause = get_first_line(error.strerror)
        hint = "" if isinstance(error, OSError) else " (truncated, corrupt or not a video)"
        raise InputError(f"cannot be read{hint}: {cause}") from error


def open_output(destination: Path | IO[bytes], muxer: str) -> Any:
    # By default FFmpeg shifts all streams if one begins before 0, as AAC audio does.
    options = {"avoid_negative_ts": "disabled"}
    if muxer in ("mp4", "mov") and isinstance(destination, Path):
        options["movflags"] = "+faststart"
    return import_av().open(destination, "w", format=muxer, container_options=options)
