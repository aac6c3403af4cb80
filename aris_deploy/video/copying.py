"""Copying everything but the main video stream from one container to another."""

import io
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from aris_deploy.core.errors import InputError
from aris_deploy.video.containers import import_av, open_input, open_output
from aris_deploy.video.reading import VideoInfo, is_cover_art

PRIVATE_TAG = re.compile(r"location|gps|serial", re.IGNORECASE)
STALE_TAG = re.compile(
    r"encoder|major_brand|minor_version|compatible_brands|rotate|alpha_mode|stereo_mode"
    r"|(BPS|DURATION|NUMBER_OF_\w+|_STATISTICS_\w+)(-\w+)?",
    re.IGNORECASE,
)
# Players need these to select a stream, so every metadata mode keeps them.
FUNCTIONAL_TAGS = ("language", "title", "filename", "mimetype")


def select_tags(tags: dict[str, str], metadata_mode: str, is_stream: bool) -> dict[str, str]:
    if metadata_mode == "none":
        return {key: tags[key] for key in tags if is_stream and key.lower() in FUNCTIONAL_TAGS}
    return {
        key: value
        for key, value in tags.items()
        if not STALE_TAG.fullmatch(key) and (metadata_mode == "all" or not PRIVATE_TAG.search(key))
    }


def check_streams(info: VideoInfo, muxer: str, codec: str) -> list[str]:
    """Return notes on the streams that are not copied.

    Raises:
        InputError: If `muxer` cannot hold `codec`, or one of the streams to copy.
    """
    with open_output(io.BytesIO(), muxer) as output:
        try:
            output.add_stream(codec)
        except ValueError:
            raise InputError(f"{muxer} cannot hold video of codec {codec}") from None
    with open_input(info.path) as source:
        for stream in _get_copied_streams(source, info):
            if not _can_hold(muxer, stream):
                kind = "cover art" if is_cover_art(stream) else stream.type
                name = stream.cctx.codec.canonical_name if stream.cctx else stream.name
                suffix = ".mp4 or .mov" if muxer == "matroska" else ".mkv"
                raise InputError(
                    f"{muxer} cannot hold stream {stream.index} ({kind}, {name}): "
                    f"write {suffix}, or remove the stream"
                )
        # MP4 stores chapters and the timecode as data streams, which its muxer creates again.
        data_count = sum(
            stream.type in ("data", "unknown") and "timecode" not in stream.metadata
            for stream in source.streams
        )
        data_count -= bool(source.chapters()) and "mov" in source.format.name
    return [f"{data_count} data stream(s), such as telemetry, are dropped"] * (data_count > 0)


class StreamCopier:
    """It reads through its own demuxer, in step with the encoded video, so nothing is queued."""

    def __init__(self, source: Any, output: Any, info: VideoInfo, metadata_mode: str) -> None:
        self._output, self._streams = output, {}
        output.metadata.update(select_tags(source.metadata, metadata_mode, is_stream=False))
        output.set_chapters(source.chapters())
        # Matroska requires its attachments after the tracks.
        for stream in sorted(_get_copied_streams(source, info), key=_is_attachment):
            if (copy := _add_copy(output, stream, metadata_mode)).type != "attachment":
                self._streams[stream.index] = copy
        source.streams[info.stream_index].discard = import_av().stream.Discard.all
        self._packets = self._read_packets(source)
        self._next_packet = next(self._packets, None)

    def copy_until(self, seconds: float = math.inf) -> None:
        while (packet := self._next_packet) is not None:
            if (packet.dts or packet.pts or 0) * packet.time_base > seconds:
                return
            packet.stream = self._streams[packet.stream_index]
            self._output.mux(packet)
            self._next_packet = next(self._packets, None)

    def _read_packets(self, source: Any) -> Iterator[Any]:
        streams = [source.streams[index] for index in self._streams]
        for packet in source.demux(streams) if streams else ():
            if packet.size:  # the last ones are empty, to flush a decoder
                yield packet


def _get_copied_streams(source: Any, info: VideoInfo) -> list[Any]:
    return [
        stream
        for stream in source.streams
        if stream.index != info.stream_index and stream.type not in ("data", "unknown")
    ]


def _is_attachment(stream: Any) -> bool:
    return stream.type == "attachment" or is_cover_art(stream)


def _can_hold(muxer: str, stream: Any) -> bool:
    if _is_attachment(stream):  # other muxers drop them without an error
        return muxer == "matroska" or (muxer == "mp4" and is_cover_art(stream))
    try:
        with open_output(io.BytesIO(), muxer) as output:
            _add_copy(output, stream, "none")
            output.start_encoding()
    except (ValueError, import_av().FFmpegError):
        return False
    return True


def _add_copy(output: Any, stream: Any, metadata_mode: str) -> Any:
    if is_cover_art(stream) and output.format.name == "matroska":
        subtype = "jpeg" if stream.cctx.name == "mjpeg" else stream.cctx.name
        with open_input(Path(stream.container.name)) as source:
            content = bytes(next(source.demux(source.streams[stream.index])))
        name = stream.metadata.get("filename", f"cover.{subtype}")
        return output.add_attachment(name, f"image/{subtype}", content)
    copy = output.add_stream_from_template(stream, opaque=True)
    copy.metadata.clear()
    copy.metadata.update(select_tags(stream.metadata, metadata_mode, is_stream=True))
    copy.disposition = stream.disposition
    return copy
