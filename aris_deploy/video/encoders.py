"""Selecting an encoder, its pixel format and its options."""

import os
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from aris_deploy.core.errors import InputError
from aris_deploy.video.color import PixelLayout
from aris_deploy.video.containers import import_av
from aris_deploy.video.reading import VideoInfo

# By whether the container is WebM, and whether the samples have more than 8 bits. Few devices play
# 10-bit H.264, and PyAV's VP9 encoder has only 8 bits.
DEFAULT_CODECS = {
    (False, False): "libx264",
    (False, True): "libx265",
    (True, False): "libvpx-vp9",
    (True, True): "libsvtav1",
}
DEFAULT_CRF = 18
# These have a scale of 0 to 63 instead of 0 to 51.
DEFAULT_CRF_BY_CODEC = {"libvpx-vp9": 24, "libsvtav1": 24}
DEFAULT_OPTIONS = {"libvpx-vp9": {"cpu-used": "4", "row-mt": "1"}}
HDR_SIDE_DATA = ("MASTERING_DISPLAY_METADATA", "CONTENT_LIGHT_LEVEL")
HDR_PRIMARY_UNITS, HDR_LUMINANCE_UNITS = 50_000, 10_000


@dataclass(frozen=True)
class EncoderConfig:
    codec: str
    pixel_format: str
    layout: PixelLayout
    options: dict[str, str]
    has_constant_quality: bool
    notes: tuple[str, ...]


def configure_encoder(
    info: VideoInfo,
    muxer: str,
    codec_name: str | None,
    crf: float | None,
    codec_options: Mapping[str, object] | None,
) -> EncoderConfig:
    """Select the configuration that is nearest to the input's. It does not open the encoder.

    Raises:
        InputError: If there is no such encoder, or it has no such option.
    """
    av, source = import_av(), info.layout
    codec_name = codec_name or DEFAULT_CODECS[muxer == "webm", source.bit_depth > 8]
    try:
        codec = av.Codec(codec_name, "w")
    except ValueError:
        codec = None
    if codec is None or codec.type != "video":
        raise InputError(
            f"codec must be a video encoder of PyAV, such as libx264, got {codec_name!r}"
        )
    pixel_format, layout = _select_pixel_format(codec, source)
    notes = []
    if layout.bit_depth < source.bit_depth:
        notes.append(f"{codec.name} stores {layout.bit_depth} of the {source.bit_depth} bits")
    if source.has_alpha and not layout.has_alpha:
        notes.append(f"{codec.name} cannot store the alpha channel, so it is dropped")

    supported = av.CodecContext.create(codec).supported_options
    ranges = {option.name: option for option in (*supported.generic, *supported.private)}
    quality_options = _get_quality_options(codec.name, ranges, crf)
    options = DEFAULT_OPTIONS.get(codec.name, {}) | quality_options
    for name, value in (codec_options or {}).items():
        if name not in ranges:
            raise InputError(f"{codec.name} has no option {name!r}")
        options[name] = str(value)
    if codec.name == "libx265":
        parameters = ["log-level=none", *_get_hdr_parameters(info), options.get("x265-params")]
        options["x265-params"] = ":".join(filter(None, parameters))
    elif any(name in info.side_data for name in HDR_SIDE_DATA):
        notes.append("the HDR mastering display and light levels are kept only with libx265")
    if codec.name == "libsvtav1":
        os.environ.setdefault("SVT_LOG", "1")  # errors only; it has no option for this
    return EncoderConfig(
        codec.name, pixel_format, layout, options, bool(quality_options), tuple(notes)
    )


def _select_pixel_format(codec: Any, source: PixelLayout) -> tuple[str, PixelLayout]:
    subsampling = source.subsampling if source.is_yuv else (2, 2)
    # Few decoders read the alpha layer of HEVC.
    has_alpha = source.has_alpha and codec.name != "libx265"
    layouts = {
        pixel_format.name: layout
        for pixel_format in codec.video_formats or ()
        if (layout := PixelLayout.from_format(pixel_format)).is_yuv
    }
    if not layouts:
        raise InputError(f"codec must encode YUV frames from host memory, got {codec.name!r}")

    def measure_distance(name: str) -> tuple[object, ...]:
        layout = layouts[name]
        return (
            max(source.bit_depth - layout.bit_depth, 0) > 0,
            layout.has_alpha != has_alpha,
            abs(layout.bit_depth - source.bit_depth),
            layout.subsampling != subsampling,
        )

    name = min(layouts, key=measure_distance)
    return name, layouts[name]


def _get_quality_options(
    codec: str, supported: dict[str, Any], crf: float | None
) -> dict[str, str]:
    """Translate a constant rate factor to the encoder's own options."""
    names = (
        ["global_quality"]
        if codec.endswith("_qsv")
        else [name for name in ("crf", "cq", "qp_i", "qp_p", "qp_b") if name in supported]
    )
    if crf is not None and not names:
        raise InputError(f"{codec} has no constant quality mode, got crf={crf:g}")
    value = DEFAULT_CRF_BY_CODEC.get(codec, DEFAULT_CRF) if crf is None else crf
    return dict.fromkeys(names, f"{value:g}")


def _get_hdr_parameters(info: VideoInfo) -> list[str]:
    parameters, (display, light_level) = [], map(info.side_data.get, HDR_SIDE_DATA)
    if display:  # AVMasteringDisplayMetadata: red, green, blue, white, min and max luminance
        *fractions, has_primaries, has_luminance = struct.unpack_from("=22i", display)
        if has_primaries and has_luminance:
            units = [HDR_PRIMARY_UNITS] * 8 + [HDR_LUMINANCE_UNITS] * 2
            values = [
                round(unit * numerator / denominator)
                for unit, numerator, denominator in zip(
                    units, fractions[::2], fractions[1::2], strict=True
                )
            ]
            template = "master-display=G({2},{3})B({4},{5})R({0},{1})WP({6},{7})L({9},{8})"
            parameters.append(template.format(*values))
    if light_level:
        parameters.append("max-cll={},{}".format(*struct.unpack_from("=2I", light_level)))
    return parameters
