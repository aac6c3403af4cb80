"""Probing a video, and decoding it to upright RGB frames."""

import struct
from collections.abc import Generator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from aris_deploy.core.errors import InputError
from aris_deploy.core.geometry import Shape
from aris_deploy.core.resampling import Array
from aris_deploy.video.color import ColorSpace, FrameConverter, PixelLayout
from aris_deploy.video.containers import import_av, open_input
from aris_deploy.video.truncation import check_complete

PROGRESSIVE_FIELD_ORDERS = (0, 1)  # unknown, progressive
DEFAULT_FRAME_RATE = Fraction(25)
# Side data that viewers would miss, by FFmpeg's name.
SIDE_DATA_NAMES = {
    "A53_CC": "closed captions inside the video stream",
    "DOVI_METADATA": "Dolby Vision metadata",
    "DYNAMIC_HDR_PLUS": "HDR10+ metadata",
    "ICC_PROFILE": "the ICC profile",
    "SPHERICAL": "the spherical projection",
    "STEREO3D": "the stereo 3D layout",
}


class Timing(NamedTuple):
    """In units of `VideoInfo.time_base`."""

    timestamp: int
    duration: int


class Orientation(NamedTuple):
    """The stored pixels are cropped, flipped, and then transposed."""

    rows: slice
    columns: slice
    steps: tuple[int, int]
    is_transposed: bool

    def apply(self, pixels: Array) -> Array:
        pixels = pixels[self.rows, self.columns][:: self.steps[0], :: self.steps[1]]
        return pixels.swapaxes(0, 1) if self.is_transposed else pixels


@dataclass(frozen=True)
class VideoInfo:
    path: Path
    stream_index: int
    stored_size: tuple[int, int]
    orientation: Orientation
    shape: Shape  # upright
    sample_aspect_ratio: Fraction  # upright
    layout: PixelLayout
    color_space: ColorSpace
    side_data: dict[str, bytes]  # of the first frame
    time_base: Fraction
    frame_rate: Fraction  # the average
    estimated_frame_count: int  # 0 if it is unknown
    notes: tuple[str, ...]


def probe_video(path: Path) -> VideoInfo:
    """Describe the main video stream by its first frame.

    Raises:
        InputError: If the file is unreadable, truncated or interlaced, or has no video stream.
    """
    with open_input(path) as container:
        check_complete(path, container)
        stream = _select_stream(container)
        if (frame := next(container.decode(stream), None)) is None:
            raise InputError("has no video frames")
        # On a DVD, progressive film has a field order too.
        has_fields = stream.cctx.field_order not in PROGRESSIVE_FIELD_ORDERS
        if frame.interlaced_frame or (has_fields and stream.cctx.name != "mpeg2video"):
            raise InputError("is interlaced: deinterlace it first, as with ffmpeg -vf bwdif")
        side_data = {kind.name: bytes(entry) for kind, entry in frame.side_data.items()}
        orientation = _get_orientation(frame, side_data, stream.cctx.coded_side_data)
        height = len(range(frame.height)[orientation.rows])
        width = len(range(frame.width)[orientation.columns])
        ratio = _to_fraction(stream.sample_aspect_ratio) or Fraction(1)
        frame_rate = _to_fraction(stream.average_rate or stream.guessed_rate) or DEFAULT_FRAME_RATE
        dropped = [name for key, name in SIDE_DATA_NAMES.items() if key in side_data]
        if any(key.lower() == "alpha_mode" for key in stream.metadata):
            dropped.append("the WebM alpha channel")
        return VideoInfo(
            path,
            stream.index,
            (frame.width, frame.height),
            orientation,
            (width, height) if orientation.is_transposed else (height, width),
            1 / ratio if orientation.is_transposed else ratio,
            PixelLayout.from_format(frame.format),
            ColorSpace.from_frame(frame),
            side_data,
            _to_fraction(stream.time_base),
            frame_rate,
            stream.frames or round((container.duration or 0) * frame_rate / import_av().time_base),
            tuple(f"the output lacks {name}" for name in dropped),
        )


def decode_frames(
    info: VideoInfo, layout: PixelLayout, notes: set[str]
) -> Generator[tuple[Timing, Array]]:
    """Yield each frame as upright RGB at the depth of `layout`, with increasing timestamps.

    Raises:
        InputError: If a packet or a frame is corrupt.
    """
    converter, previous = FrameConverter(info.color_space, layout), None
    default_duration = max(round(1 / info.frame_rate / info.time_base), 1)
    with open_input(info.path) as container:
        stream = container.streams[info.stream_index]
        stream.cctx.thread_type = "AUTO"
        for packet in container.demux(stream):
            frames = [] if packet.is_corrupt else packet.decode()
            if packet.is_corrupt or any(
                frame.is_corrupt or frame.decode_error_flags for frame in frames
            ):
                seconds = float(previous.timestamp * info.time_base) if previous else 0
                raise InputError(f"is truncated or corrupt after {seconds:.2f} s")
            for frame in frames:
                if (timestamp := frame.best_effort_timestamp) is None:
                    timestamp = sum(previous) if previous else 0
                elif previous and timestamp <= previous.timestamp:
                    notes.add("timestamps that do not increase are moved past the previous frame")
                    timestamp = previous.timestamp + 1
                if frame.interlaced_frame:
                    notes.add("some frames are interlaced, and their combing is enlarged")
                if (frame.width, frame.height) != info.stored_size:
                    notes.add("frames of other sizes are first resampled to the first frame's")
                previous = Timing(timestamp, frame.duration or default_duration)
                yield previous, info.orientation.apply(converter.to_rgb(frame, info.stored_size))


def is_cover_art(stream: Any) -> bool:
    return bool(stream.disposition & import_av().stream.Disposition.attached_pic)


def _select_stream(container: Any) -> Any:
    streams = [stream for stream in container.streams.video if not is_cover_art(stream)]
    if not streams:
        raise InputError("has no video stream")
    if streams[0].cctx is None:
        raise InputError("has a video codec that this build of FFmpeg cannot decode")
    return streams[0]


def _get_orientation(
    frame: Any, side_data: dict[str, bytes], stream_side_data: dict[str, bytes]
) -> Orientation:
    top, bottom, left, right = struct.unpack(
        "<4I", stream_side_data.get("frame_cropping", bytes(16))
    )
    # The display matrix maps (x, y) to (xx * x + yx * y, xy * x + yy * y).
    xx, xy, yx, yy = 1, 0, 0, 1
    if matrix := side_data.get("DISPLAYMATRIX"):
        xx, xy, _, yx, yy = struct.unpack_from("=5i", matrix)
    if (xx or yy) and (xy or yx):
        raise InputError(f"is rotated by {frame.rotation} degrees, not by a multiple of 90")
    return Orientation(
        slice(top, frame.height - bottom),
        slice(left, frame.width - right),
        (-1 if yx + yy < 0 else 1, -1 if xx + xy < 0 else 1),
        bool(xy),
    )


def _to_fraction(value: Any) -> Fraction:
    return Fraction(value.numerator, value.denominator) if value else Fraction(0)
