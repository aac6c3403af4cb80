"""Videos that ffmpeg generates, with the results checked by ffprobe and by decoding them."""

import io
import json
import resource
import shlex
import shutil
import subprocess
import sys
import threading
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from file_support import create_pixels, load_fast_model, run_job
from PIL import Image

import aris_deploy
from aris_deploy.batch import streams, videos
from aris_deploy.runtime.session import Session
from aris_deploy.video.writing import VideoWriter
from support import compute_psnr, run_cli

pytest.importorskip("av")
pytestmark = pytest.mark.usefixtures("directory")

SOURCE = "-f lavfi -i testsrc2=size=32x24:rate=25:duration=0.4"
AUDIO = "-f lavfi -i sine=duration=0.6"
COLOR_KEYS = ("pix_fmt", "color_range", "color_space", "color_primaries", "color_transfer")


def run_tool(name, arguments, content=None):
    if not shutil.which(name):
        pytest.skip(f"needs {name} on the PATH")
    command = [name, "-v", "error", *shlex.split(arguments)]
    result = subprocess.run(command, input=content or b"", capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
    return result.stdout


def list_files():
    return sorted(path.name for path in Path().iterdir())


def run_ffmpeg(arguments, content=None):
    return run_tool("ffmpeg", f"-y {arguments}", content)


def probe(path, options=""):
    return json.loads(run_tool("ffprobe", f"-of json -show_streams {options} {path}"))


def probe_timestamps(path):
    frames = probe(path, "-select_streams v:0 -show_frames")["frames"]
    return [float(frame["pts_time"]) for frame in frames]


def probe_packets(path, stream):
    packets = probe(path, f"-select_streams {stream} -show_packets -show_data_hash md5")["packets"]
    return [packet["data_hash"] for packet in packets], [
        float(packet["pts_time"]) for packet in packets
    ]


def decode_to_rgb(path):
    stream = probe(path)["streams"][0]
    flags = "-sws_flags bicubic+accurate_rnd+full_chroma_int"
    content = run_ffmpeg(f"-i {path} {flags} -fps_mode passthrough -pix_fmt rgb24 -f rawvideo -")
    is_rotated = any(data.get("rotation", 0) % 180 for data in stream.get("side_data_list", ()))
    shape = (stream["height"], stream["width"])[:: -1 if is_rotated else 1]
    return np.frombuffer(content, np.uint8).reshape(-1, *shape, 3)


def convert_video(source, output, **options):
    result = run_job(source, output, **options)
    assert result.error is None
    stream = probe(output)["streams"][0]
    assert result.shape == (stream["height"], stream["width"])
    return stream, "; ".join(result.notes)


@pytest.mark.parametrize(
    ("source", "output", "codec"),
    [
        ("in.mp4", "out.mp4", "h264"),
        ("in.mkv", "out.mov", "h264"),
        ("in.mov", "out.mkv", "h264"),
        ("in.mkv", "out.webm", "vp9"),
    ],
)
@pytest.mark.parametrize("timing", ["N*40", "500+N*N*13"])
def test_every_frame_and_timestamp_is_kept(source, output, codec, timing):
    run_ffmpeg(
        f"{SOURCE} -vf settb=1/1000,setpts={timing} -fps_mode passthrough "
        f"-enc_time_base 1/1000 -bf 0 {source}"
    )
    assert convert_video(source, output)[0]["codec_name"] == codec
    assert len(probe_timestamps(source)) == 10
    assert probe_timestamps(output) == pytest.approx(probe_timestamps(source), abs=1e-6)
    durations = [
        float(probe(path, "-show_format")["format"]["duration"]) for path in (source, output)
    ]
    assert timing != "N*40" or durations == [0.4, 0.4]


def test_frames_match_upscaling_them_as_images(capsys):
    run_ffmpeg(f"{SOURCE} -pix_fmt yuv444p -crf 0 in.mp4")
    assert (
        run_cli("upscale in.mp4 -o out.mp4 --size 48x36 --model fast --codec libx264 --crf 0") == 0
    )
    expected = load_fast_model()(decode_to_rgb("in.mp4"), 1.5)
    assert compute_psnr(decode_to_rgb("out.mp4") / 255, expected / 255) > 48
    assert "10 frames at" in capsys.readouterr().out


@pytest.mark.parametrize(("source", "output"), [("mkv", "mkv"), ("mp4", "mp4"), ("mp4", "mkv")])
def test_other_streams_chapters_and_tags_are_copied(source, output):
    Path("in.srt").write_text("1\n00:00:00,100 --> 00:00:00,300\nHello\n")
    Path("tags.txt").write_text(
        ";FFMETADATA1\ntitle=Harbor\nlocation=+48.8577+002.2950/\n"
        "[CHAPTER]\nTIMEBASE=1/1000\nSTART=0\nEND=200\ntitle=Opening\n"
    )
    Path("font.ttf").write_bytes(b"glyphs")
    Image.fromarray(create_pixels()).save("cover.png")
    options = "-map 0 -map 1 -map 1 -c:a aac -metadata:s:a:1 language=deu -disposition:a:1 comment"
    options += (
        " -map 2 -c:s " + {"mkv": "ass", "mp4": "mov_text"}[source] if source == output else ""
    )
    if source == "mkv":
        options += " -attach font.ttf -metadata:s:t:0 mimetype=font/ttf"
        options += " -attach cover.png -metadata:s:t:1 mimetype=image/png"
    else:
        options += " -map 4 -c:v:1 copy -disposition:v:1 attached_pic"
    paths = f"in.{source}", f"out.{output}"
    inputs = f"{SOURCE} {AUDIO} -i in.srt -i tags.txt -i cover.png"
    run_ffmpeg(f"{inputs} -map_metadata 3 -map_chapters 3 {options} {paths[0]}")
    assert not convert_video(*paths)[1]

    def describe_streams(path):
        return sorted(
            (
                stream["codec_type"],
                stream.get("codec_name", ""),
                stream.get("tags", {}).get("language", "und"),
                *(stream["disposition"][key] for key in ("comment", "attached_pic")),
            )
            for stream in probe(path)["streams"]
            if stream["codec_type"] != "data"
        )

    assert describe_streams(paths[1]) == describe_streams(paths[0])
    for stream in ("a:0", "a:1", "s:0")[: 2 + (source == output)]:
        (hashes, times), (expected_hashes, expected_times) = (
            probe_packets(path, stream) for path in paths[::-1]
        )
        assert (hashes, times) == (expected_hashes, pytest.approx(expected_times, abs=1e-3))
    assert probe_timestamps(paths[1]) == pytest.approx(probe_timestamps(paths[0]), abs=1e-3)
    result, content = probe(paths[1], "-show_chapters -show_format"), Path(paths[1]).read_bytes()
    assert [chapter["tags"]["title"] for chapter in result["chapters"]] == ["Opening"]
    assert result["format"]["tags"]["title"] == "Harbor"
    assert "48.8577" not in str(result)
    assert Path("cover.png").read_bytes() in content
    assert (b"glyphs" in content) == (source == "mkv")
    convert_video(*paths, metadata="all")
    assert "+48.8577" in str(probe(paths[1], "-show_format"))


@pytest.mark.parametrize(
    ("inputs", "output", "options", "message"),
    [
        (f"{AUDIO} -c:a aac", "out.webm", "", "webm cannot hold stream 1 (audio, aac)"),
        ("-i in.srt", "out.mp4", "", "mp4 cannot hold stream 1 (subtitle, "),
        ("-attach in.srt -metadata:s:t mimetype=a/b", "out.webm", "", "(attachment"),
        ("-vf setfield=tff -flags +ildct+ilme", "out.mkv", "", "is interlaced"),
        ("-vf setfield=bff -flags +ildct -c:v mpeg2video", "out.mkv", "", "is interlaced"),
        (f"{AUDIO} -vn", "out.mkv", "", "no video stream"),
        ("", "out.webm", "--codec libx264", "webm cannot hold video of codec libx264"),
        ("", "out.mp4", "--codec aac", "must be a video encoder"),
        ("", "out.mp4", "--codec h265", "must be a video encoder"),
        ("", "out.mp4", "--codec mpeg4 --crf 5", "no constant quality"),
        ("", "out.mp4", "--crf 99", "crf must be"),
        ("", "out.mp4", "--codec-option speeed=1", "no option 'speeed'"),
        ("", "out.png", "", "must end in one of .mp4"),
    ],
)
def test_unusable_request_fails_before_the_model_is_loaded(
    monkeypatch, capsys, inputs, output, options, message
):
    Path("in.srt").write_text("1\n00:00:00,100 --> 00:00:00,300\nHello\n")
    run_ffmpeg(f"{SOURCE} {inputs} in.mkv")
    monkeypatch.setattr("aris_deploy.cli.upscale.load", lambda **_: pytest.fail("loaded the model"))
    assert run_cli(f"upscale in.mkv -o {output} --scale 2 {options}") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert list_files() == ["in.mkv", "in.srt"]


def test_encoder_that_cannot_be_opened_is_named():
    run_ffmpeg(f"{SOURCE} in.mkv")
    assert (
        "libx264 cannot encode 64x48"
        in run_job("in.mkv", "out.mp4", codec_options={"preset": "x"}).error
    )
    assert list_files() == ["in.mkv"]


@pytest.mark.parametrize(
    ("size", "tags", "expected", "output"),
    [
        ("32x24", None, ("yuv420p", "tv", "smpte170m", "smpte170m", "smpte170m"), "out.mp4"),
        ("16x576", None, ("yuv420p", "tv", "bt470bg", "bt470bg", "smpte170m"), "out.mkv"),
        ("1280x16", None, ("yuv420p", "tv", "bt709", "bt709", "bt709"), "out.mov"),
        ("32x24", True, ("yuv420p", "tv", "bt709", "bt709", "bt709"), "out.webm"),
        ("32x24", True, ("yuv422p", "pc", "bt709", "bt709", "iec61966-2-1"), "out.mp4"),
        ("32x24", True, ("yuv420p10le", "tv", "bt2020nc", "bt2020", "smpte2084"), "out.mp4"),
        ("32x32", True, ("yuv420p10le", "pc", "bt2020nc", "bt2020", "arib-std-b67"), "out.webm"),
    ],
)
def test_color_tags_and_sample_values_are_kept(size, tags, expected, output):
    pixel_format, (width, height) = expected[0], map(int, size.split("x"))
    dtype, values = ("<u2", (701, 430, 601)) if "10" in pixel_format else ("u1", (150, 90, 170))
    chroma_count = width * height // (2 if "422" in pixel_format else 4)
    frame = np.repeat(values, (width * height, chroma_count, chroma_count)).astype(dtype)
    parameters = "-color_range {0} -vf setparams=range={0}:colorspace={1}"
    parameters += ":color_primaries={2}:color_trc={3}"
    run_ffmpeg(
        f"-f rawvideo -pix_fmt {pixel_format} -s {size} -i - "
        f"{parameters.format(*expected[1:]) if tags else ''} -c:v ffv1 in.mkv",
        frame.tobytes(),
    )
    assert not tags or tuple(map(probe("in.mkv")["streams"][0].get, COLOR_KEYS)) == expected
    stream, _ = convert_video("in.mkv", output, crf=1)
    stream["pix_fmt"] = stream["pix_fmt"].replace("yuvj", "yuv")  # a decoder's name for full range
    assert tuple(stream.get(key) for key in COLOR_KEYS) == expected
    samples = np.frombuffer(run_ffmpeg(f"-i {output} -f rawvideo -"), dtype)
    assert np.abs(samples - frame.repeat(4).astype(int)).max() <= 1


def test_rgb_input_keeps_its_colors_and_hdr10_metadata_is_kept():
    run_ffmpeg("-f lavfi -i color=0xC83214:32x24:duration=0.1,format=rgb24 -c:v png rgb.mov")
    assert convert_video("rgb.mov", "out.mp4", crf=0)[0]["pix_fmt"] == "yuv420p"
    assert (
        np.abs(decode_to_rgb("out.mp4") - decode_to_rgb("rgb.mov")[0, 0, 0].astype(int)).max() <= 2
    )
    display = "G(13250,34500)B(7500,3000)R(34000,16000)WP(15635,16450)L(10000000,50)"
    parameters = f"log-level=none:master-display={display}:max-cll=1000,400"
    run_ffmpeg(f"{SOURCE} -pix_fmt yuv420p10le -c:v libx265 -x265-params {parameters} hdr.mkv")
    assert convert_video("hdr.mkv", "out.mp4")[0]["codec_tag_string"] == "hvc1"
    expected, actual = (
        [
            data
            for data in probe(path, "-show_frames")["frames"][0]["side_data_list"]
            if len(data) > 1
        ]
        for path in ("hdr.mkv", "out.mp4")
    )
    assert (actual, len(expected)) == (expected, 2)
    assert "only with libx265" in convert_video("hdr.mkv", "out.mp4", codec="libx264")[1]
    assert "stores 8 of the 10 bits" in convert_video("hdr.mkv", "out.mkv", codec="mpeg4")[1]


@pytest.mark.parametrize(
    "transform", ["90", "180", "270", "0 -display_hflip", "90 -display_hflip", "90 -display_vflip"]
)
def test_rotation_is_applied_as_by_ffmpeg(transform):
    run_ffmpeg(f"{SOURCE} -frames:v 1 -pix_fmt yuv444p stored.mp4")
    run_ffmpeg(f"-display_rotation {transform} -i stored.mp4 -c copy in.mp4")
    stream, _ = convert_video("in.mp4", "out.mp4", scale=1, crf=0)
    assert "side_data_list" not in stream
    assert compute_psnr(decode_to_rgb("out.mp4") / 255 + 1e-9, decode_to_rgb("in.mp4") / 255) > 45


@pytest.mark.parametrize("suffix", ["mp4", "webm"])
@pytest.mark.parametrize(
    ("ratio", "options", "size", "expected_ratio"),
    [
        ("4/3", {"size": (64, 36)}, (64, 36), 1),
        ("4/3", {"size": (None, 36)}, (64, 36), 1),
        ("4/3", {"fit": (64, 64)}, (64, 36), 1),
        ("4/3", {"size": (48, 36)}, (48, 36), Fraction(4, 3)),
        ("4/3", {"scale": 3}, (96, 72), Fraction(4, 3)),
        ("1", {"scale": 1.3}, (42, 32), 1),
        ("1", {"size": (51, 37)}, (52, 38), 1),
        ("1", {"fit": (51, 51)}, (50, 38), 1),
    ],
)
def test_size_respects_the_sample_aspect_ratio_and_the_pixel_format(
    suffix, ratio, options, size, expected_ratio
):
    run_ffmpeg(f"{SOURCE} -frames:v 1 -vf setsar={ratio} in.mp4")
    stream, notes = convert_video("in.mp4", f"out.{suffix}", **{"scale": None} | options)
    assert (stream["width"], stream["height"]) == size
    assert Fraction(stream["sample_aspect_ratio"].replace(":", "/")) == expected_ratio
    assert ("even sizes" in notes) == (ratio == "1")


@pytest.mark.parametrize(
    "options",
    ["in.mp4", "-movflags +faststart in.mp4", "-movflags frag_keyframe in.mp4", "in.mkv", "in.avi"],
)
def test_truncated_input_is_an_error(options):
    run_ffmpeg(f"{SOURCE} -vf noise=alls=50:allf=t -q:v 1 {options}")
    content = (path := Path(options.split()[-1])).read_bytes()
    for fraction in (0.1, 0.6, 0.9):
        path.write_bytes(content[: int(len(content) * fraction)])
        assert "truncated" in run_job(path, "out.mp4").error
        assert list_files() == [path.name]


@pytest.mark.parametrize("output", ["out.mp4", "out.mkv"])
def test_short_write_or_interruption_leaves_no_file(monkeypatch, output):
    run_ffmpeg(f"{SOURCE} in.mp4")
    convert_video("in.mp4", output)
    size, limits = Path(output).stat().st_size, resource.getrlimit(resource.RLIMIT_FSIZE)
    Path(output).unlink()
    for max_size in (size // 2, size - 1):
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_size, limits[1]))
        try:
            error = run_job("in.mp4", output).error
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert error == f"cannot write {output}: File too large"

    def interrupt(*_):
        raise KeyboardInterrupt

    thread_count = threading.active_count()
    monkeypatch.setattr(VideoWriter, "write_frame", interrupt)
    assert run_cli(f"upscale in.mp4 -o {output} --scale 2 --model fast") == 130
    assert (list_files(), threading.active_count()) == (["in.mp4"], thread_count)


def test_directory_runs_videos_beside_images_and_resumes(monkeypatch):
    Path("in").mkdir()
    run_ffmpeg(f"{SOURCE} in/a.mov in/b.avi -c:v libx264 in/c.ts")
    Path("in/script.ts").write_text("let a = 1;")
    Image.fromarray(create_pixels()).save("in/d.png")

    def run_directory(**options):
        return aris_deploy.upscale_files(
            "in", "out", scale=2, upscaler=load_fast_model(), **options
        )

    results = run_directory(format="jpg", max_frames=5)
    assert [(result.job.output.name, result.frame_count) for result in results] == [
        ("a.mov", 10),
        ("b.mkv", 10),
        ("c.mkv", 10),
        ("d.jpg", 1),
    ]
    assert all(result.skipped for result in run_directory(format="jpg"))
    monkeypatch.setitem(sys.modules, "av", None)
    *failed, image = run_directory(format="jpg", crf=30)
    assert all("aris-deploy[video]" in result.error for result in failed)
    assert image.error is None


def test_stages_overlap_and_hold_a_bounded_number_of_frames(monkeypatch):
    run_ffmpeg("-f lavfi -i testsrc2=size=16x16:duration=2 in.mkv")
    decode_frames, render, write_frame = (
        videos.decode_frames,
        Session._render,
        VideoWriter.write_frame,
    )
    threads, backlog, backlogs = set(), [], []

    def track_decoding(*arguments):
        for frame in decode_frames(*arguments):
            threads.add(("decode", threading.get_ident()))
            backlog.append(None)
            backlogs.append(len(backlog))
            yield frame

    def track_rendering(*arguments):
        threads.add(("render", threading.get_ident()))
        return render(*arguments)

    def track_writing(*arguments):
        threads.add(("write", threading.get_ident()))
        backlog.pop()
        write_frame(*arguments)

    monkeypatch.setattr(videos, "decode_frames", track_decoding)
    monkeypatch.setattr(Session, "_render", track_rendering)
    monkeypatch.setattr(VideoWriter, "write_frame", track_writing)
    assert run_job("in.mkv", "out.mkv").frame_count == 50
    assert len({identifier for _, identifier in threads}) == len(threads) == 3
    assert 1 < max(backlogs) <= 12


def test_video_passes_through_standard_streams(monkeypatch, capsysbinary):
    content = run_ffmpeg(f"{SOURCE} -f matroska -")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    assert run_cli("upscale - -o - --scale 2 --model fast") == 0
    Path("out.mkv").write_bytes(capsysbinary.readouterr().out)
    assert decode_to_rgb("out.mkv").shape == (10, 48, 64, 3)


@pytest.mark.parametrize(("extra_bytes", "exit_code"), [(0, 0), (7, 1)])
def test_raw_frames_are_filtered_in_order(monkeypatch, capsysbinary, extra_bytes, exit_code):
    frames = create_pixels(shape=(5 * 6, 8)).reshape(5, 6, 8, 3)
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO(frames.tobytes() + bytes(extra_bytes)))
    )
    assert run_cli("upscale --raw 8x6 --scale 1.5 --model fast --precision fp32") == exit_code
    output = capsysbinary.readouterr()
    actual = np.frombuffer(output.out, np.uint8).reshape(5, 9, 12, 3)
    assert np.abs(actual - load_fast_model()(frames, 1.5).astype(int)).max() <= 1
    assert b"12x9" in output.err
    assert (b"7 bytes into a frame" in output.err) == bool(extra_bytes)
    assert run_cli("upscale in.rgb --raw 8x6 --scale 2") == 2


def test_raw_result_is_written_before_the_next_frame_is_read(monkeypatch):
    written, inputs = threading.Semaphore(0), [b"", bytes(48), bytes(48)]

    def read_after_previous_result(_):
        assert len(inputs) == 3 or written.acquire(timeout=30)
        return inputs.pop()

    stdin = SimpleNamespace(isatty=bool, buffer=SimpleNamespace(read=read_after_previous_result))
    monkeypatch.setattr(sys, "stdin", stdin)
    monkeypatch.setattr(streams, "write_standard_output", lambda _: written.release())
    assert run_cli("upscale --raw 4x4 --scale 2 --model fast") == 0


def test_frames_hidden_by_an_edit_list_stay_hidden():
    run_ffmpeg(f"{SOURCE} {AUDIO} whole.mp4")
    run_ffmpeg("-ss 0.2 -i whole.mp4 -c copy in.mp4")
    convert_video("in.mp4", "out.mp4")
    assert probe_timestamps("out.mp4") == probe_timestamps("in.mp4") == [0, 0.04, 0.08, 0.12, 0.16]
    assert probe_packets("out.mp4", "a") == probe_packets("in.mp4", "a")


def test_alpha_is_kept_by_an_encoder_that_has_it():
    run_ffmpeg("-f lavfi -i color=red@0.5:16x16:duration=0.04,format=rgba -c:v png in.mov")
    convert_video("in.mov", "out.mov", codec="prores_ks")
    pixels = np.frombuffer(run_ffmpeg("-i out.mov -pix_fmt rgba -f rawvideo -"), np.uint8)
    assert np.abs(pixels.reshape(-1, 4) - [255, 0, 0, 127]).max() <= 2
    assert "alpha" in convert_video("in.mov", "out.mp4")[1]
