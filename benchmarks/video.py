"""Sessions and video: overhead, a compact peer, the pipeline's rate, memory and flicker."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from functools import partial
from importlib import import_module
from itertools import repeat
from pathlib import Path
from typing import Any
from unittest.mock import patch

import av
import numpy as np
import torch

import aris_deploy
from aris_deploy.batch.jobs import Job
from aris_deploy.batch.options import UpscaleOptions
from aris_deploy.batch.videos import plan_video
from aris_deploy.evaluation.baselines import lanczos
from aris_deploy.images.sample import draw_sample
from aris_deploy.models import BUNDLED_MODELS
from aris_deploy.runtime.backends.onnx import import_onnxruntime
from aris_deploy.video.color import FrameConverter
from aris_deploy.video.reading import decode_frames
from aris_deploy.video.writing import create_video
from benchmarks.bench import Bench
from benchmarks.files import create_photo, limit_torch_threads, measure_seconds
from benchmarks.meters import measure_peak_memory

Size = tuple[int, int]
Upscale = Callable[[np.ndarray], np.ndarray]

SCALE = 2
NOISE_LEVELS = 3
SHARED = Path(os.environ.get("ARIS_SHARED", Path(__file__).parents[2] / "shared"))
PEER_CHECKPOINT = SHARED / "checkpoints/2xParimgCompact.pth"


def run(bench: Bench) -> None:
    upscaler = aris_deploy.load("fast", device=bench.device)
    _run_peers(bench, upscaler)
    if not bench.on_gpu:
        _run_overhead(bench, upscaler)
    _run_pipelines(bench, upscaler)
    _run_memory(bench, upscaler)
    _run_flicker(bench)


def _consume(items: Iterable[object]) -> None:
    deque(items, maxlen=0)


def _load_peer() -> torch.nn.Module:
    """Real-ESRGAN's compact network. Without the checkpoint, random weights run as fast."""
    if PEER_CHECKPOINT.exists():
        return import_module("spandrel").ModelLoader().load_from_file(PEER_CHECKPOINT).model.eval()
    return import_module("spandrel.architectures.Compact").Compact(upscale=SCALE).eval()


def _create_torch_peer(network: torch.nn.Module, bench: Bench, **conversion: Any) -> Upscale:
    network = deepcopy(network).to(bench.device, **conversion)

    @torch.inference_mode()
    def upscale(frame: np.ndarray) -> np.ndarray:
        image = torch.tensor(frame, device=bench.device).permute(2, 0, 1)[None] / 255
        result = network(image.to(**conversion))[0].float().clamp(0, 1).mul(255).round()
        return result.byte().permute(1, 2, 0).cpu().numpy()

    return upscale


def _create_onnx_peer(network: torch.nn.Module, bench: Bench, size: Size) -> Upscale:
    path, runtime = bench.scratch / "compact.onnx", import_onnxruntime()
    torch.onnx.export(network, (torch.zeros(1, 3, *size[::-1]),), path, verbose=False)
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def upscale(frame: np.ndarray) -> np.ndarray:
        image = frame.transpose(2, 0, 1)[None].astype(np.float32) / 255
        (result,) = session.run(None, {session.get_inputs()[0].name: image})
        return np.rint(result[0].clip(0, 1) * 255).astype(np.uint8).transpose(1, 2, 0)

    return upscale


def _run_peers(bench: Bench, upscaler: aris_deploy.Upscaler) -> None:
    """From a uint8 frame on the host to one. The methods take turns, and the median turn counts."""
    size, frame_count, turns = bench.select_size(
        ((32, 18), 2, 1), ((320, 180), 5, 3), ((1920, 1080), 30, 3)
    )
    frame, network = create_photo(size), _load_peer()
    session = upscaler.create_session(size, SCALE)
    peers = {
        "compact, PyTorch fp32": _create_torch_peer(network, bench, dtype=torch.float32),
        f"compact, PyTorch {bench.precision} channels-last": _create_torch_peer(
            network, bench, dtype=bench.dtype, memory_format=torch.channels_last
        ),
    }
    if not bench.on_gpu:
        peers["compact, ONNX Runtime"] = _create_onnx_peer(network, bench, size)
    expected = dict.fromkeys(peers, peers["compact, PyTorch fp32"](frame))
    methods: dict[str, Callable[[Iterable[np.ndarray]], Iterator[np.ndarray]]] = {
        "ours, session": session.run_frames,
        **{name: partial(map, upscale) for name, upscale in peers.items()},
    }
    expected["ours, session"] = upscaler(frame, SCALE)
    results = {name: list(method([frame] * 2))[-1] for name, method in methods.items()}
    times: dict[str, list[float]] = {name: [] for name in methods}
    for _ in range(turns):
        for name, method in methods.items():
            frames = method(repeat(frame, frame_count))
            times[name].append(measure_seconds(partial(_consume, frames), time.perf_counter)[1])
    for name, seconds in times.items():
        bench.report.add(
            case="peers",
            input="{}x{}".format(*size),
            method=name,
            fps=frame_count / float(np.median(seconds)),
            matches=bool(np.abs(results[name].astype(int) - expected[name]).mean() < 1),
        )


def _run_overhead(bench: Bench, upscaler: aris_deploy.Upscaler) -> None:
    """The share of the time outside the backend's pass over a frame."""
    size, frame_count = bench.select_size(((32, 18), 2), ((320, 180), 20))
    frames, session = [create_photo(size)] * frame_count, upscaler.create_session(size, SCALE)
    backend, buffer, network_seconds = upscaler.backend, session.run(frames[0]), []
    call_name = "run_fused" if backend.capabilities.has_fused_path else "run_local"
    run_network = getattr(backend, call_name)

    def time_network(*arguments: Any) -> Any:
        result, seconds = measure_seconds(partial(run_network, *arguments), time.perf_counter)
        network_seconds.append(seconds)
        return result

    for name, results in (
        ("run", map(partial(session.run, out=buffer), frames)),
        ("run_frames", session.run_frames(frames)),
    ):
        network_seconds.clear()
        with patch.object(backend, call_name, time_network):
            _, seconds = measure_seconds(partial(_consume, results), time.perf_counter)
        bench.report.add(
            case="overhead",
            input="{}x{}".format(*size),
            method=name,
            frame_s=seconds / frame_count,
            overhead=seconds / sum(network_seconds) - 1,
            matches=len(network_seconds) == frame_count,
        )


def _write_clip(path: Path, size: Size, frame_count: int) -> Path:
    """A horizontal pan over the noisy test image."""
    photo = create_photo(size)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 25, {"preset": "ultrafast", "crf": "18"})
        stream.cctx.width, stream.cctx.height = size
        for index in range(frame_count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(photo, index, axis=1))))
        container.mux(stream.encode(None))
    return path


def _upscale_clip(source: Path, upscaler: aris_deploy.Upscaler, **options: Any) -> int:
    output = source.with_name("output.mp4")
    (result,) = aris_deploy.upscale_files(
        source, output, upscaler=upscaler, overwrite=True, **options
    )
    return result.frame_count


def _run_pipelines(bench: Bench, upscaler: aris_deploy.Upscaler) -> None:
    """The model and the encoder get one thread each, so that each stage can have a core."""
    cases = bench.select_size(
        [((32, 18), SCALE, "ultrafast", 3)],
        [((160, 90), SCALE, "medium", 120), ((320, 180), 1, "placebo", 300)],
        [((1280, 720), 1.5, "ultrafast", 60)],
    )
    for size, scale, preset, frame_count in cases:
        source = _write_clip(bench.scratch / "clip.mp4", size, frame_count)
        options = {"scale": scale, "codec_options": {"preset": preset, "threads": 1}}
        with limit_torch_threads(1):
            stage_seconds = _time_stages(source, upscaler, UpscaleOptions(**options))
            written_count, seconds = measure_seconds(
                partial(_upscale_clip, source, upscaler, **options), time.perf_counter
            )
        bench.report.add(
            case="pipeline",
            input="{}x{}".format(*size),
            scale=scale,
            preset=preset,
            **{f"{stage}_fps": frame_count / value for stage, value in stage_seconds.items()},
            fps=frame_count / seconds,
            share=max(stage_seconds.values()) / seconds,
            matches=written_count == frame_count,
        )


def _time_stages(
    source: Path, upscaler: aris_deploy.Upscaler, options: UpscaleOptions
) -> dict[str, float]:
    """Run each stage alone over the whole clip."""
    output, seconds = source.with_name("stages.mp4"), {}
    plan = plan_video(Job(source, output), options)
    info, session = plan.info, upscaler.create_session(plan.info.shape[::-1], **plan.request)
    converter = FrameConverter(info.color_space, info.layout)

    def run_stage(name: str, items: Iterable[Any]) -> list[Any]:
        results, seconds[name] = measure_seconds(partial(list, items), time.perf_counter)
        return results

    def encode_frames(frames: list[Any]) -> Iterator[None]:
        with create_video(
            output, info, plan.encoder, plan.shape, plan.sample_aspect_ratio, "safe"
        ) as writer:
            yield from map(writer.write_frame, frames, timings)

    timings, frames = zip(
        *run_stage("decode", decode_frames(info, info.layout, set())), strict=True
    )
    _consume(map(session.run, frames[:2]))
    upscaled = run_stage("upscale", map(session.run, frames))
    pixel_formats = repeat(plan.encoder.pixel_format)
    run_stage(
        "encode",
        encode_frames(run_stage("convert", map(converter.from_rgb, upscaled, pixel_formats))),
    )
    return seconds


def _run_memory(bench: Bench, upscaler: aris_deploy.Upscaler) -> None:
    size, frame_counts = bench.select_size(((32, 18), (2, 4)), ((96, 54), (100, 1000)))
    _upscale_clip(_write_clip(bench.scratch / "clip.mp4", size, 2), upscaler, scale=SCALE)
    for frame_count in frame_counts:
        source = _write_clip(bench.scratch / "clip.mp4", size, frame_count)
        written_count, peak = measure_peak_memory(
            partial(_upscale_clip, source, upscaler, scale=SCALE), torch.device("cpu")
        )
        bench.report.add(
            case="memory",
            input="{}x{}".format(*size),
            frames=frame_count,
            peak_mib=peak >> 20,
            matches=written_count == frame_count,
        )


def _run_flicker(bench: Bench) -> None:
    """The mean absolute difference of consecutive frames of a static scene, in 8-bit levels."""
    size, frame_count = bench.select_size(((32, 18), 2), ((160, 90), 6))
    scene = np.asarray(draw_sample(size))
    noise = np.random.default_rng(0).normal(0, NOISE_LEVELS, (frame_count, *scene.shape))
    frames = np.rint(scene + noise).clip(0, 255).astype(np.uint8)
    methods: dict[str, Upscale] = {
        "input": np.asarray,
        "Lanczos": partial(lanczos, size=(SCALE * size[0], SCALE * size[1])),
    }
    for name in BUNDLED_MODELS:
        methods[name] = aris_deploy.load(name, device=bench.device).create_session(size, SCALE).run
    if PEER_CHECKPOINT.exists():
        methods["compact"] = _create_torch_peer(_load_peer(), bench, dtype=torch.float32)
    for name, upscale in methods.items():
        results = np.array([upscale(frame) for frame in frames], int)
        bench.report.add(
            case="flicker",
            method=name,
            levels=float(np.abs(np.diff(results, axis=0)).mean()),
            matches=np.array_equal(upscale(frames[0]), results[0]),  # equal frames must not flicker
        )
