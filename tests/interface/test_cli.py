import io
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest.mock import ANY

import numpy as np
import pytest
import torch
from PIL import Image

import aris_deploy
from aris_deploy.batch import progress
from aris_deploy.images.sample import draw_sample
from aris_deploy.models.checkpoint import save_network
from aris_deploy.models.config import ModelConfig
from aris_deploy.models.seeded import create_seeded_network
from support import load, run_cli


@pytest.fixture(autouse=True)
def write_photo(directory):
    draw_sample((30, 20)).save("photo.png")


def run_upscale(line):
    return run_cli(f"upscale {line}")


def test_cli_output_matches_api_output(capsys):
    assert run_upscale("photo.png -o upscaled.png --scale 2.7") == 0
    upscaler = aris_deploy.load()
    assert np.array_equal(Image.open("upscaled.png"), upscaler(Image.open("photo.png"), 2.7))
    output = capsys.readouterr().out
    assert output.startswith("upscaled.png: 81x54")
    assert str(upscaler.backend) in output


def test_all_options_are_passed_to_upscaler(small_global_model):
    options = "--backend reference --device cpu --precision fp32 --max-memory 1GiB --tiling paper"
    draw_sample((75, 20)).save("wide.png")
    geometry = "--size 90x31 --box 2,3,70.5,20 --direct"
    assert (
        run_upscale(f"wide.png -o out.png --model {small_global_model} {options} {geometry}") == 0
    )
    upscaler = load(
        small_global_model, backend="reference", device="cpu", tiling="paper", direct=True
    )
    expected = upscaler(Image.open("wide.png"), size=(90, 31), box=(2, 3, 70.5, 20))
    assert np.array_equal(Image.open("out.png"), expected)


def test_multiple_inputs_continue_after_corrupt_file(directory, capsys):
    Path("corrupt.png").write_text("not an image")
    draw_sample((8, 8)).save("other.JPG")
    assert run_upscale("photo.png corrupt.png other.JPG -o out --scale 2") == 1
    assert sorted(path.name for path in directory.glob("out/[!.]*")) == ["other.JPG", "photo.png"]
    assert "corrupt.png" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("missing.png -o out.png --scale 2", "missing.png: cannot be read: No such file"),
        ("truncated.png -o out.png --scale 2", "truncated.png: cannot be read"),
        ("other.pt -o out.png --scale 2", "not a readable image"),
        (". -o out.png --scale 2", "must be a directory"),
        ("photo.png -o out.jpg --scale 2 --quality 0", "1 to 100"),
        ("photo.png -o out/ --scale 2 --format avi", "must end in"),
        ("photo.png -o out.png --scale 2 --max-pixels 1e3", "limit is 1,000"),
        ("photo.png -o out.png --scale 0", "above 0"),
        ("photo.png -o out.png --scale nan", "above 0"),
        ("photo.png -o out.png --scale -2", "above 0"),
        ("photo.png -o out.png --scale big", "--scale"),
        ("photo.png -o out.png --scale 2,5", "decimal point, as in 2.5"),
        ("photo.png -o out.png --scale x2x", "200%"),
        ("photo.png -o out.png --fit 100x", "a width and a height"),
        ("photo.png -o out.png --scale 2 --metadata gps", "--metadata"),
        ("photo.png -o ./photo.png --scale 2 --overwrite", "is an input"),
        ("photo.png truncated.png -o - --scale 2", "one file"),
        ("photo.png -o out.png", "required"),
        ("photo.png -o out.png --size 0x5", "1 pixel or more"),
        ("photo.png -o out.png --size 12", "1024x768"),
        ("photo.png -o out.png --scale 2 --box 0,0,99,5", "inside the 30x20 image"),
        ("photo.png -o out.png --scale 99999 --max-pixels 1e15", "is free"),
        ("photo.png -o out.webp --size 20000x5", "16383"),
        ("photo.png -o out.xyz --scale 2", "must end in"),
        ("photo.png -o truncated.png/out.png --scale 2", "truncated.png"),
        ("photo.png -o photo.png --scale 2", "--overwrite"),
        ("photo.png truncated.png -o out.png --scale 2", "must be a directory"),
        ("photo.png ./photo.png -o out --scale 2", "both"),
        ("photo.png -o out.png --scale 2 --model missing.pt", "no such model file"),
        ("photo.png -o out.png --scale 2 --model other.pt", "another network"),
        ("photo.png -o out.png --scale 2 --model nan.safetensors --precision fp32", "not finite"),
        ("photo.png -o out.png --scale 2 --backend triton --device cpu", "not available"),
        ("photo.png -o out.png --scale 2 --backend tensorrt --device cpu", "CUDA device"),
        ("photo.png -o out.png --scale 2 --device cuda:99", "not available"),
        ("photo.png -o out.png --scale 2 --max-memory 1MiB", "the minimum is"),
        ("photo.png -o out.png --scale 2 --max-memory much", "512MiB"),
    ],
)
def test_invalid_input_prints_one_line_and_modifies_no_file(
    directory, capsys, monkeypatch, line, expected_message
):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    Path("truncated.png").write_bytes(Path("photo.png").read_bytes()[:200])
    torch.save({"weight": torch.ones(1)}, "other.pt")
    network = create_seeded_network(ModelConfig())
    network.backbone.stem.weight.fill_(float("nan"))
    save_network(network, "nan.safetensors")
    before = {path: path.read_bytes() for path in directory.iterdir()}

    assert run_upscale(line) != 0
    output = capsys.readouterr()
    (message,) = output.err.splitlines()
    assert expected_message in message
    assert not output.out
    assert {path: path.read_bytes() for path in directory.iterdir()} == before


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ("--size 100x", (100, 67)),
        ("--size x50 --multiple 16", (80, 48)),
        ("--size 96\N{MULTIPLICATION SIGN}54", (96, 54)),
        ("--fit 90x40", (60, 40)),
        ("--scale 2x", (60, 40)),
        ("--scale X2", (60, 40)),
        ("--scale 115%", (35, 23)),
    ],
)
def test_size_notations_give_the_expected_size(options, size):
    assert run_upscale(f"photo.png -o out.png --model fast {options}") == 0
    assert Image.open("out.png").size == size


def test_padding_and_alpha_are_passed_to_upscaler():
    pixels = np.random.default_rng(0).integers(0, 256, (8, 9, 4), np.uint8)
    pixels[:, :4, 3] = 0
    Image.fromarray(pixels).save("packed.png")
    expected = aris_deploy.load("fast")(pixels, 2, padding="wrap", alpha="separate")
    for name, channels in (("out.png", 4), ("out.webp", 4), ("out.bmp", 3)):
        options = "--scale 2 --padding wrap --alpha separate --model fast"
        assert run_upscale(f"packed.png -o {name} {options}") == 0
        assert np.abs(np.asarray(Image.open(name), int) - expected[..., :channels]).max() <= 1


@pytest.mark.parametrize(
    ("source", "options", "expected_format"),
    [("JPEG", "", "JPEG"), ("TGA", "", "PNG"), ("PNG", "--format tif", "TIFF")],
)
def test_standard_streams_carry_only_the_image(
    monkeypatch, capsysbinary, source, options, expected_format
):
    Image.open("photo.png").save(content := io.BytesIO(), source)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content.getvalue())))
    assert run_upscale(f"- -o - --scale 2 --model fast {options}") == 0
    output = capsysbinary.readouterr()
    result = Image.open(io.BytesIO(output.out))
    assert (result.format, np.asarray(result).shape) == (expected_format, (40, 60, 3))
    assert output.err.startswith(b"-: 60x40")
    assert b"60x40" not in output.out

    assert run_upscale("- -o - --scale 2") == 1  # standard input is now empty
    assert capsysbinary.readouterr() == (b"", ANY)


def test_large_image_shows_a_progress_bar_only_on_a_terminal(monkeypatch, capsys):
    draw_sample((1000, 8)).save("wide.png")
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    for is_terminal in (False, True):
        monkeypatch.setattr(sys.stderr, "isatty", partial(bool, is_terminal))
        assert run_upscale("wide.png -o out.png --scale 2 --model fast --overwrite") == 0
        assert ("pixel/s" in capsys.readouterr().err) == is_terminal


def test_overwrite_replaces_existing_output():
    Path("upscaled.png").write_text("old")
    assert run_upscale("photo.png -o upscaled.png --scale 2 --overwrite") == 0
    assert Image.open("upscaled.png").size == (60, 40)


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "aris_deploy", "upscale", "--help"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "aris_deploy.runtime.executor" in imported
    assert "torch" not in imported
    assert "--scale" in run.stdout


def test_fixed_scale_model_needs_no_size():
    compact = pytest.importorskip("spandrel.architectures.Compact")
    torch.save(compact.Compact(num_feat=4, num_conv=1, upscale=3).state_dict(), "model.pth")
    assert run_upscale("photo.png -o out.png --model model.pth") == 0
    (result,) = aris_deploy.upscale_files("photo.png", "out/", upscaler=load("model.pth"))
    assert Image.open("out.png").size == result.shape[::-1] == (90, 60)
    with pytest.raises(aris_deploy.InputError, match="no fixed scale"):
        aris_deploy.upscale_files("photo.png", "other.png")
