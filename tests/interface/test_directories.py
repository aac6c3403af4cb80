"""Directory inputs: tree mirroring, resuming, and execution on Ray."""

import errno
import io
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

import aris_deploy
from aris_deploy.batch import local, steps
from aris_deploy.batch.ledger import LEDGER_NAME
from aris_deploy.cli import upscale
from aris_deploy.images.sample import draw_sample
from aris_deploy.system.atomic import write_atomically
from support import record_calls, run_cli

pytestmark = pytest.mark.usefixtures("directory")

UPSCALER = aris_deploy.load("fast")


def write_images(*names, size=(12, 8)):
    test_image = draw_sample(size)
    for index, name in enumerate(names):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        test_image.rotate(index).save(name)


def read_tree(directory):
    files = (path for path in Path(directory).rglob("*") if path.is_file())
    files = (path for path in files if path.name != LEDGER_NAME)
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def test_directory_is_mirrored_with_one_model_load_despite_corrupt_file(monkeypatch, capsys):
    write_images("in/a.PNG", "in/写真/deep/b.jpeg", "in/z.gif")
    for name in ("notes.txt", "corrupt.png", "._a.PNG"):
        Path("in", name).write_text("not an image")
    Path("in/写真/loop").symlink_to("..")
    load_calls, load = [], upscale.load
    monkeypatch.setattr(
        upscale, "load", lambda **settings: load_calls.append(1) or load(**settings)
    )
    assert run_cli("upscale in -o out --scale 2") == 1
    assert set(read_tree("out")) == {"a.PNG", "写真/deep/b.jpeg", "z.gif"}
    errors = capsys.readouterr().err
    assert "corrupt.png: not a readable" in errors
    assert "._a" not in errors
    assert len(load_calls) == 1


def test_outputs_are_unique_and_never_used_as_inputs():
    write_images("in/a.png", "in/a.jpg", "in/b.jpg")
    for _ in range(2):
        assert run_cli("upscale in -o in/large --scale 2 --format png") == 0
        assert set(read_tree("in/large")) == {"a.png", "a.jpg.png", "b.png"}
    before = read_tree("in")
    assert run_cli("upscale in -o in --scale 2 --overwrite") == 1
    assert read_tree("in") == before


def test_unrecorded_output_is_an_error_without_overwrite(capsys):
    write_images("in/a.png", "in/b.png")
    write_images("out/a.png", size=(24, 16))
    before = read_tree("out")["a.png"]
    for _ in range(2):
        assert run_cli("upscale in -o out --scale 2") == 1
    errors = capsys.readouterr().err
    assert "1 of 2 outputs already exist" in errors
    assert errors.count("a.png exists") == 2
    assert read_tree("out")["a.png"] == before
    assert run_cli("upscale in -o out --scale 3 --overwrite") == 0
    assert Image.open("out/a.png").size == (36, 24)


@pytest.mark.parametrize(
    "meeting",
    [
        {("decode_input", "0"), ("decode_input", "1")},
        {("upscale_image", "0"), ("decode_input", "1")},
        {("write_output", "0"), ("write_output", "1"), ("upscale_image", "2")},
    ],
)
def test_steps_of_different_images_run_concurrently(monkeypatch, meeting):
    write_images("in/0.png", "in/1.png", "in/2.png")
    monkeypatch.setattr(local, "count_cores", lambda: 2)
    barrier = threading.Barrier(len(meeting), timeout=30)

    def patch_step(name):
        step = getattr(steps, name)

        def run_after_barrier(state, *arguments, **options):
            if (name, stem := state.result.job.source.stem) in meeting:
                barrier.wait()
            elif (name, stem) == ("decode_input", "0"):
                time.sleep(0.2)  # a result that is ready is passed on before more work is queued
            return step(state, *arguments, **options)

        monkeypatch.setattr(steps, name, run_after_barrier)

    for name in ("decode_input", "upscale_image", "write_output"):
        patch_step(name)
    assert get_outcomes() == ["written"] * 3


def get_outcomes(source="in", **options):
    results = aris_deploy.upscale_files(
        source, "out", **{"scale": 2, "upscaler": UPSCALER} | options
    )
    return [result.error or ("skipped" if result.skipped else "written") for result in results]


def write_solid_image(name, color):
    Path(name).parent.mkdir(exist_ok=True)
    Image.new("RGB", (6, 6), color).save(name)


def get_color(name):
    return tuple(np.rint(np.asarray(Image.open(name))[3, 3] / 255))


def test_full_disk_aborts_run_and_rerun_completes_it(monkeypatch, capsys):
    write_images(*(f"in/{index:02}.png" for index in range(60)), size=(4, 4))
    encode_pages, calls = steps.encode_pages, []

    def encode_until_disk_full(path, *arguments):
        calls.append(path)
        if len(calls) > 2:
            path.write_bytes(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        encode_pages(path, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(steps, "encode_pages", encode_until_disk_full)
        assert run_cli("upscale in -o out --scale 2 --model fast") == 1
    assert "No space left" in capsys.readouterr().err
    assert len(read_tree("out")) == 2
    assert len(calls) < 40
    assert get_outcomes().count("skipped") == 2
    assert set(read_tree("out")) == set(read_tree("in"))


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "webp", "avif", "bmp", "gif", "ppm"])
def test_short_write_is_an_error_and_leaves_no_file(suffix):
    Path("in").mkdir()
    noise = np.random.default_rng(0).integers(0, 256, (24, 24, 3), np.uint8)
    Image.fromarray(noise).save("in/a.png")
    assert get_outcomes(format=suffix) == ["written"]
    size, limits = Path(f"out/a.{suffix}").stat().st_size, resource.getrlimit(resource.RLIMIT_FSIZE)
    for max_size in (size // 2, size - 1):
        shutil.rmtree("out")
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_size, limits[1]))
        try:
            outcomes = get_outcomes(format=suffix)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert outcomes == [f"cannot write out/a.{suffix}: File too large"]
        assert list(Path("out").iterdir()) == []


def test_changed_input_is_redone():
    write_solid_image("in/a.bmp", "red")
    write_solid_image("other/a.bmp", "lime")
    assert get_outcomes() + get_outcomes() == ["written", "skipped"]
    times = Path("in/a.bmp").stat()
    write_solid_image("in/a.bmp", "blue")
    os.utime("in/a.bmp", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert (get_outcomes(), get_color("out/a.bmp")) == (["written"], (0, 0, 1))
    assert (get_outcomes("other"), get_color("out/a.bmp")) == (["written"], (0, 1, 0))
    assert (get_outcomes(), get_color("out/a.bmp")) == (["written"], (0, 0, 1))


def test_changed_model_or_options_are_redone():
    write_images("in/a.jpg")
    shutil.copy(aris_deploy.models.BUNDLED_MODELS["classical"], "model.safetensors")
    changes = [
        {"upscaler": aris_deploy.load("model.safetensors")},
        {"upscaler": aris_deploy.load("fast", consistent=True)},
        {"scale": 3},
        {"scale": 4, "box": (0, 0, 6, 4)},
        {"quality": 50},
        {"padding": "wrap"},
        {},
    ]
    for options in changes:
        assert get_outcomes(**options) + get_outcomes(**options) == ["written", "skipped"]
    shutil.copy(aris_deploy.models.BUNDLED_MODELS["fast"], "model.safetensors")
    same_weights = aris_deploy.load("model.safetensors", max_memory="1GiB")
    assert get_outcomes(scale=2.0, upscaler=same_weights) == ["skipped"]


def test_finished_run_reads_no_image_and_loads_no_model(monkeypatch):
    write_images("in/a.png", "in/deep/b.png")
    get_outcomes()
    for name in ("in", "out"):  # a copy has new inodes and times
        shutil.copytree(Path(name).rename("original"), name, copy_function=shutil.copyfile)
        shutil.rmtree("original")
    with Path("out", LEDGER_NAME).open("ab") as ledger:
        ledger.write(b'\n["a line that a kill interru')
    assert get_outcomes() == ["skipped"] * 2
    monkeypatch.setattr(upscale, "load", lambda **_: pytest.fail("loaded the model"))
    monkeypatch.setattr(steps, "open_image", lambda *_: pytest.fail("opened an image"))
    assert run_cli("upscale in -o out --scale 2 --model fast") == 0


def test_modified_output_is_an_error_and_is_kept():
    write_solid_image("in/a.png", "red")
    get_outcomes()
    Image.new("RGB", (12, 12), "blue").save("out/a.png")
    for options in ({}, {"scale": 3}):
        assert "was modified" in get_outcomes(**options)[0]
    assert get_color("out/a.png") == (0, 0, 1)
    assert get_outcomes(overwrite=True) + get_outcomes() == ["written", "skipped"]


def test_new_input_with_a_colliding_name_gets_its_own_output():
    write_solid_image("in/a.jpg", "red")
    get_outcomes(format="png")
    write_solid_image("in/a.png", "blue")
    assert get_outcomes(format="png") == ["written"] * 2
    assert (get_color("out/a.jpg.png"), get_color("out/a.png")) == ((1, 0, 0), (0, 0, 1))


@pytest.mark.parametrize("create_link", [os.link, os.symlink])
def test_output_that_is_a_link_to_an_input_is_rejected(create_link):
    write_images("in/a.png")
    Path("out").mkdir()
    create_link(Path("in/a.png").absolute(), "out/a.png")
    for source, output in (("in", "out"), ("in/a.png", "out/a.png"), ("out/a.png", "in/a.png")):
        with pytest.raises(aris_deploy.InputError, match="is an input"):
            aris_deploy.upscale_files(source, output, scale=2, overwrite=True)


def test_replaced_output_keeps_its_permissions():
    write_images("in/a.png")
    get_outcomes()
    for mode, options in ((0o600, {"overwrite": True}), (0o664, {"scale": 3})):
        Path("out/a.png").chmod(mode)
        assert get_outcomes(**options) == ["written"]
        assert Path("out/a.png").stat().st_mode & 0o777 == mode


@pytest.mark.parametrize("overwrite", [False, True])
def test_concurrent_runs_both_succeed(overwrite):
    write_images(*(f"in/{index}.png" for index in range(20)), size=(4, 4))
    with ThreadPoolExecutor(2) as executor:
        first, second = executor.map(lambda _: get_outcomes(overwrite=overwrite), range(2))
    assert {*first, *second} <= {"written", "skipped"}
    assert get_outcomes() == ["skipped"] * 20
    assert len(list(Path("out").iterdir())) == 21


def test_finished_writer_leaves_the_temporary_file_of_another():
    with write_atomically(Path("a.png")) as first:
        first.write_text("first")
        with write_atomically(Path("a.png")) as second:
            second.write_text("second")
    assert read_tree(".") == {"a.png": b"first"}


def test_unencodable_names_and_unlistable_directories_do_not_stop_a_run(monkeypatch, capsys):
    names = ["画像.png", os.fsdecode(b"\xff.png"), "z.png"]
    write_images(*(f"in/{name}" for name in names), "in/private/a.png")
    scandir = os.scandir

    def deny_private(path):  # permission bits do not restrict root
        if "private" in str(path):
            raise PermissionError(errno.EACCES, "Permission denied")
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", deny_private)
        patch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
        assert run_cli("upscale in -o out --scale 2 --model fast") == 1
    assert "private: cannot be listed: Permission denied" in capsys.readouterr().err
    assert set(read_tree("out")) == set(names)
    assert get_outcomes().count("skipped") == 3


def test_unreadable_images_are_named_and_each_note_is_logged_once(capsys):
    write_images("in/a.png", "in/b.png", "in/c.tga")
    Path("in/c.tga").rename("in/c")
    Path("in/scene.exr").write_bytes(b"\x76\x2f\x31\x01")
    Path("in/README").write_text("text")
    os.mkfifo("in/pipe.png")
    assert run_cli("upscale in -o out --scale 2 --format gif --model fast") == 1
    assert set(read_tree("out")) == {"a.gif", "b.gif", "c.gif"}
    errors = capsys.readouterr().err
    assert "scene.exr: not a readable image" in errors
    assert "1 of 4 files failed" in errors
    assert errors.count("256 colors") == errors.count("a.gif and 2 more") == 1


def start_upscale_process(*options):
    """Start the command in a subprocess, and return the process after its first output exists."""
    command = [sys.executable, "-m", "aris_deploy", "upscale", "in", "-o", "out", "--scale", "3"]
    # A shell's background jobs ignore SIGINT, and child processes inherit that.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = psutil.Popen([*command, *options], stderr=subprocess.PIPE, text=True)
    signal.signal(signal.SIGINT, previous_handler)
    while process.poll() is None and not list(Path("out").glob("*.png")):
        time.sleep(0.005)
    return process


@pytest.fixture
def expected(directory):
    write_images(*(f"in/{index}.png" for index in range(24)), size=(90, 60))
    assert run_cli("upscale in -o expected --scale 3") == 0
    return read_tree("expected")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_rerun_after_signal_processes_only_remaining_files(expected, monkeypatch, signal_number):
    process = start_upscale_process()
    process.send_signal(signal_number)
    assert "Traceback" not in process.communicate()[1]
    completed_count = len(list(Path("out").glob("*.png")))
    assert 0 < completed_count < len(expected)
    decode_calls = record_calls(monkeypatch, steps, "open_image")
    assert run_cli("upscale in -o out --scale 3") == 0
    assert len(decode_calls) == len(expected) - completed_count
    assert read_tree("out") == expected


@pytest.mark.slow
def test_ray_matches_local_output_after_worker_is_killed(expected):
    pytest.importorskip("ray")
    process = start_upscale_process("--ray", "local", "--workers", "2")
    commands = {child: " ".join(child.cmdline()) for child in process.children(recursive=True)}
    assert not any("UsageStatsHead" in command for command in commands.values())
    workers = [child for child, command in commands.items() if "ray::Worker" in command]
    active_worker = max(workers, key=lambda worker: worker.cpu_times().user)
    active_worker.kill()
    assert len(list(Path("out").glob("*.png"))) < len(expected)
    errors = process.communicate(timeout=300)[1]
    assert process.returncode == 0, errors
    assert read_tree("out") == expected
