"""The frame API, batches, and the `fit`, `padding` and `alpha` arguments."""

import importlib.util
import threading
from itertools import count, islice

import numpy as np
import pytest
import torch
from PIL import Image

import aris_deploy
from aris_deploy.diagnosis.backends import probe_backends
from aris_deploy.runtime import staging
from aris_deploy.runtime.backends.selection import inspect_hardware
from aris_deploy.runtime.plan import Planner
from support import (
    DEVICE,
    FP32_LIMIT,
    compute_max_error,
    create_image,
    find_min_budget,
    load,
    needs_cuda,
    record_calls,
)

UPSCALER = load("fast", backend="torch")


def create_frames(frame_count, height=12, width=16, channels=3):
    image = (create_image(height, width) * 255).astype(np.uint8)
    image = np.dstack([image, image[::-1, :, 0]])[..., :channels]
    return [np.roll(image, 3 * index, axis=1) for index in range(frame_count)]


def assert_within_one_level(actual, expected):
    actual, expected = np.asarray(actual, int), np.asarray(expected, int)
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= 1


@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize(
    "convert", [np.copy, Image.fromarray, lambda frame: torch.tensor(frame).permute(2, 0, 1)]
)
def test_session_matches_calls_for_each_frame_type(convert, batch_size):
    frames = [convert(frame) for frame in create_frames(5)]
    session = UPSCALER.create_session(input_size=(16, 12), size=(30, 17), batch_size=batch_size)
    assert (session.input_size, session.size) == ((16, 12), (30, 17))
    for frame, result in zip(frames, list(session.run_frames(iter(frames))), strict=True):
        expected = UPSCALER(frame, size=(30, 17))
        assert type(result) is type(expected)
        assert_within_one_level(result, expected)
        assert_within_one_level(session.run(frame), expected)
    assert list(session.run_frames([])) == []


def test_session_runs_the_global_family(small_global_model):
    upscaler, frames = load(small_global_model), create_frames(2)
    results = upscaler.create_session((16, 12), 2, batch_size=2).run_frames(frames)
    assert_within_one_level(list(results), [upscaler(frame, 2) for frame in frames])


def test_session_plans_once_and_writes_into_out(monkeypatch):
    (frame,), out = create_frames(1), np.zeros((24, 32, 3), np.uint8)
    expected, calls = UPSCALER(frame, 2), record_calls(monkeypatch, Planner, "plan_for_budget")
    session = UPSCALER.create_session((16, 12), 2)
    assert all(session.run(frame, out=out) is out for _ in range(3))
    assert_within_one_level(out, expected)
    assert len(calls) == 1


class HostStaging(staging.Staging):
    """Exercises the session's threads without a GPU. It tests nothing of CUDA."""

    def upload(self, pixels):
        return pixels.copy()

    def allocate_result(self, shape, source):
        return np.empty(shape, source.dtype)

    def wait_for_compute(self):
        pass

    def _allocate_pinned(self, shape, dtype):
        return np.empty(shape, dtype)

    def _copy_to_host(self, pixels, destination):
        destination[...] = pixels


@pytest.mark.parametrize("force_staging", [False, True])
@pytest.mark.parametrize("batch_size", [1, 3])
def test_run_frames_is_bounded_and_allows_a_reused_input_buffer(batch_size, force_staging):
    frames, counter, thread_count = create_frames(5), count(), threading.active_count()

    def generate_frames():
        buffer = np.empty_like(frames[0])
        for index in counter:
            buffer[...] = frames[index % 5]
            yield buffer

    session = UPSCALER.create_session((16, 12), 2, batch_size=batch_size)
    if force_staging:
        session._staging, session._can_stage = HostStaging(), lambda _: True
    results = session.run_frames(generate_frames())
    assert_within_one_level(list(islice(results, 5)), UPSCALER(np.stack(frames), 2))
    results.close()
    assert next(counter) <= 6 + 4 * batch_size
    assert threading.active_count() == thread_count


def test_invalid_frame_raises_after_the_earlier_results():
    session, frames = UPSCALER.create_session((16, 12), 2), create_frames(2)
    for invalid, message in ((frames[0][1:], "16x12, got 16x11"), (frames[0] / 255, "frame 2")):
        results = session.run_frames([*frames, invalid])
        assert len(list(islice(results, 2))) == 2
        with pytest.raises(aris_deploy.InputError, match=message):
            next(results)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_size": (16,), "scale": 2}, "input_size"),
        ({"input_size": (16, 0), "scale": 2}, "input_size"),
        ({"input_size": (16, 12)}, "either"),
        ({"input_size": (16, 12), "scale": 2, "fit": (9, 9)}, "either"),
        ({"input_size": (16, 12), "fit": (9, None)}, "fit must be"),
        ({"input_size": (16, 12), "scale": 2, "batch_size": 0}, "batch_size"),
        ({"input_size": (16, 12), "scale": 2, "padding": "mirror"}, "edge, wrap"),
        ({"input_size": (16, 12), "scale": 2, "alpha": True}, "separate"),
        ({"input_size": (16, 12), "scale": 10**5}, "limit"),
    ],
)
def test_invalid_arguments_are_rejected_at_creation(arguments, message):
    with pytest.raises(aris_deploy.InputError, match=message):
        UPSCALER.create_session(**arguments)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_batch_is_one_network_call(monkeypatch, channels):
    frames = create_frames(3, channels=channels)
    expected = [UPSCALER(frame, 1.5) for frame in frames]
    calls = [
        record_calls(monkeypatch, UPSCALER.backend, name) for name in ("run_local", "run_fused")
    ]
    assert_within_one_level(UPSCALER(np.stack(frames), 1.5), expected)
    assert [len(planes) for planes, *_ in calls[0] + calls[1]] == [3 if channels % 2 else 6]


@pytest.mark.parametrize(
    ("request_", "size"),
    [
        ({"fit": (40, 40)}, (40, 30)),
        ({"fit": (100, 9)}, (12, 9)),
        ({"fit": (47, 47), "multiple": 8}, (40, 32)),
        ({"fit": (40, 40), "box": (0, 0, 3, 12)}, (10, 40)),
    ],
)
def test_fit_preserves_the_aspect_ratio_within_the_bounds(request_, size):
    assert UPSCALER(Image.new("RGB", (16, 12)), **request_).size == size


@pytest.mark.parametrize(
    ("shape", "size", "channels"),
    [((20, 24), (72, 60), 3), ((20, 24), (31, 47), 4), ((3, 2), (4, 6), 1), ((20, 24), (9, 7), 3)],
)
def test_wrap_padding_equals_upscaling_the_tiled_image(shape, size, channels):
    image, (width, height) = np.random.default_rng(0).random((*shape, channels), "f4"), size
    repeats = 41 if min(shape) < 10 else 5
    tiled = UPSCALER(np.tile(image, (repeats, repeats, 1)), size=np.multiply(size, repeats))
    expected = tiled[repeats // 2 * height :, repeats // 2 * width :][:height, :width]
    assert compute_max_error(UPSCALER(image, size=size, padding="wrap"), expected) <= FP32_LIMIT
    tensor = UPSCALER(torch.tensor(image).permute(2, 0, 1), size=size, padding="wrap")
    assert compute_max_error(tensor.permute(1, 2, 0), expected) <= FP32_LIMIT
    assert compute_max_error(UPSCALER(image, size=size), expected) > 1


@pytest.mark.parametrize("scale", [0.5, 2])
def test_separate_alpha_does_not_affect_the_colors(scale):
    (frame,) = create_frames(1, channels=4)
    frame[:, :8, 3] = 0
    expected = np.dstack([UPSCALER(frame[..., :3], scale), UPSCALER(frame[..., 3], scale)])
    assert_within_one_level(UPSCALER(frame, scale, alpha="separate"), expected)


def test_progress_reports_every_block():
    upscaler, (frame,), reports = load("fast"), create_frames(1, 40, 70), []
    upscaler.max_memory = find_min_budget(upscaler, frame, 2)
    upscaler(frame, 2, progress=lambda *counts: reports.append(counts))
    assert len(set(reports)) > 2
    assert reports == sorted(reports)
    assert reports[-1] == (80 * 140, 80 * 140)


@needs_cuda
@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize("backend", ["auto", "torch", "onnx", "tensorrt"])
def test_gpu_session_matches_cpu_for_host_and_device_frames(backend, batch_size):
    if backend in ("onnx", "tensorrt") and not importlib.util.find_spec("cupy"):
        pytest.skip("needs CuPy")
    for status in probe_backends(inspect_hardware("cuda")):
        if status.backend == backend and not status.available:
            pytest.skip(f"needs the {backend} backend")
    frames = create_frames(2 * staging.MAX_PINNED_RESULTS + 1, 180, 320)
    expected = load("fast", device="cpu")(np.stack(frames), 1.5)
    upscaler = aris_deploy.load("fast", backend=backend, device="cuda")
    session = upscaler.create_session((320, 180), 1.5, batch_size=batch_size)
    assert_within_one_level(list(session.run_frames(frames)), expected)
    assert_within_one_level(session.run(frames[1]), expected[1])
    assert_within_one_level(session.run(frames[2], np.empty_like(expected[2])), expected[2])
    for device in ("cpu", DEVICE):
        tensors = (torch.tensor(frame, device=device).permute(2, 0, 1) for frame in frames)
        results = torch.stack(list(session.run_frames(tensors)))
        assert results.device == torch.device(device)
        assert_within_one_level(results.permute(0, 2, 3, 1).cpu(), expected)
    deep_frames = [frame.astype(np.uint16) * 257 for frame in frames]
    assert_within_one_level(np.rint(np.stack([*session.run_frames(deep_frames)]) / 257), expected)


@needs_cuda
def test_gpu_session_replays_one_graph_into_reused_pinned_buffers():
    upscaler, frames = aris_deploy.load("fast"), create_frames(4, 1080, 1920)
    session, addresses = upscaler.create_session((1920, 1080), size=(3840, 2160)), set()
    for result in session.run_frames(frames * 10):
        assert torch.from_numpy(result).is_pinned()
        addresses.add(result.ctypes.data)
    assert len(addresses) <= staging.MAX_PINNED_RESULTS
    assert len(upscaler.backend._graphs._captures) == 1
    assert_within_one_level(result, load("fast", backend="reference")(frames[-1], 2))
