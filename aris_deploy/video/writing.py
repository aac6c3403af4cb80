"""Encoding frames into a container, beside the streams that are copied."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

from aris_deploy.core.errors import InputError
from aris_deploy.core.geometry import Shape
from aris_deploy.video.color import LEFT_CHROMA
from aris_deploy.video.containers import MUXERS, import_av, open_input, open_output
from aris_deploy.video.copying import StreamCopier, select_tags
from aris_deploy.video.encoders import EncoderConfig
from aris_deploy.video.reading import Timing, VideoInfo

# For encoders without a constant quality mode, whose default is 200 kbit/s at any size.
BITS_PER_PIXEL = 0.25


class VideoWriter:
    def __init__(self, output: Any, stream: Any, copier: StreamCopier, time_base: Fraction) -> None:
        self._output, self._stream, self._copier, self._time_base = (
            output,
            stream,
            copier,
            time_base,
        )
        self._durations: dict[int, int] = {}  # by timestamp, of the frames inside the encoder

    def write_frame(self, frame: Any, timing: Timing) -> None:
        frame.pts, frame.time_base = timing.timestamp, self._time_base
        self._durations[timing.timestamp] = timing.duration
        self._write_packets(self._stream.encode(frame))

    def finish(self) -> None:
        self._write_packets(self._stream.encode(None))
        self._copier.copy_until()

    def _write_packets(self, packets: list[Any]) -> None:
        for packet in packets:
            packet.duration = self._durations.pop(packet.pts, 0)
            self._copier.copy_until(packet.dts * packet.time_base)
            self._output.mux(packet)


@contextmanager
def create_video(
    path: Path,
    info: VideoInfo,
    encoder: EncoderConfig,
    shape: Shape,
    sample_aspect_ratio: Fraction,
    metadata_mode: str,
) -> Iterator[VideoWriter]:
    """Write a container by the suffix of `path`, with the other streams of the file of `info`.

    Raises:
        InputError: If the encoder cannot be opened.
        OSError: If encoding or writing fails.
    """
    av, muxer = import_av(), MUXERS[path.suffix.lower()]
    with open_input(info.path) as source, _translate_errors():
        output = open_output(path, muxer)
        try:
            stream = _add_video_stream(output, info, encoder, shape, sample_aspect_ratio)
            template = source.streams[info.stream_index]
            stream.metadata.update(select_tags(template.metadata, metadata_mode, is_stream=True))
            stream.disposition = template.disposition
            writer = VideoWriter(
                output, stream, StreamCopier(source, output, info, metadata_mode), info.time_base
            )
            output.start_encoding()
            yield writer
            writer.finish()
        except BaseException:
            with suppress(av.FFmpegError):  # it would hide the cause
                output.close()
            raise
        output.close()


def _add_video_stream(
    output: Any,
    info: VideoInfo,
    encoder: EncoderConfig,
    shape: Shape,
    sample_aspect_ratio: Fraction,
) -> Any:
    stream = output.add_stream(encoder.codec, info.frame_rate, encoder.options)
    context, (height, width) = stream.cctx, shape
    context.width, context.height, context.pix_fmt = width, height, encoder.pixel_format
    context.time_base = stream.time_base = info.time_base
    context.sample_aspect_ratio = sample_aspect_ratio
    context.chroma_sample_location, context.thread_type = LEFT_CHROMA, "AUTO"
    info.color_space.apply_tags(context)
    bit_rate = round(BITS_PER_PIXEL * width * height * info.frame_rate)
    context.bit_rate = 0 if encoder.has_constant_quality else bit_rate
    if context.codec.canonical_name == "hevc" and output.format.name != "matroska":
        context.codec_tag = "hvc1"  # Apple's players reject the default, hev1
    try:
        context.open()
    except import_av().FFmpegError as error:
        raise InputError(
            f"{encoder.codec} cannot encode {width}x{height} {encoder.pixel_format} with "
            f"{encoder.options} on this machine: {error.strerror}"
        ) from error
    return stream


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except import_av().FFmpegError as error:
        raise OSError(error.errno, error.strerror) from error
