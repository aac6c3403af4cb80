"""`aris eval` on the common layouts, with several data sets, models and other tools' outputs."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from aris_deploy.evaluation.baselines import BASELINES, lanczos
from aris_deploy.evaluation.datasets import find_dataset
from aris_deploy.evaluation.metrics import compute_psnr
from aris_deploy.evaluation.protocol import EvaluationSample, compute_mean_psnr, create_pair
from aris_deploy.images.sample import draw_sample
from support import run_cli, write_training_images

TARGETS = {name: draw_sample((50, 49)).rotate(angle) for name, angle in (("a", 0), ("a_1", 30))}
# Nearest-neighbor inputs score differently from those that the command would make.
INPUTS = {name: image.crop((0, 0, 48, 48)).resize((12, 12), 0) for name, image in TARGETS.items()}

pytestmark = pytest.mark.usefixtures("directory")


def write_images(pattern, images):
    for name, image in images.items():
        (path := Path(pattern.format(name))).parent.mkdir(parents=True, exist_ok=True)
        image.save(path)


def run_json(line, capsys):
    assert run_cli(f"eval {line} --json") == 0
    return [json.loads(text) for text in capsys.readouterr().out.splitlines()]


def score_lanczos_on_inputs():
    samples = (
        EvaluationSample(
            lanczos(np.asarray(INPUTS[name]), size=(48, 48)), np.asarray(target)[:48, :48], 4
        )
        for name, target in TARGETS.items()
    )
    return np.mean([sample.compute_score(compute_psnr) for sample in samples])


@pytest.mark.parametrize(
    ("targets", "inputs", "others"),
    [
        ("HR/{}", "LR_bicubic/X4/{}x4", "LR_unknown/X4/{}x4"),
        ("DIV2K_valid_HR/{}", "DIV2K_valid_LR_bicubic/X4/{}x4", None),
        ("GTmod12/{}", "LRbicx4/{}", "original/{}"),
        ("image_SRF_4/{}_SRF_4_HR", "image_SRF_4/{}_SRF_4_LR", "image_SRF_4/{}_SRF_4_SRCNN"),
        ("gt/{}", "lq/{}", "results/{}"),
        ("{}", "x4/{}", None),
        ("{}", "{}x4", None),
        ("{}_HR", "{}_LR", None),
    ],
)
def test_ready_made_inputs_are_used_and_never_scored(targets, inputs, others, capsys):
    write_images(f"set/{targets}.png", TARGETS)
    write_images(f"set/{inputs}.png", INPUTS)
    if others:
        write_images(f"set/{others}.png", dict.fromkeys(TARGETS, Image.new("RGB", (12, 12))))
    (result,) = run_json("set --scales 4,2 --model lanczos", capsys)
    assert result["4"]["psnr"] == pytest.approx(score_lanczos_on_inputs())
    assert result["4"]["protocol"] == {"input": "ready-made", "channels": "Y", "border": 4}
    assert result["2"]["protocol"]["input"] == "matlab"
    assert [scores["image_count"] for scores in result.values()] == [2, 2]


def test_benchmark_directory_scores_as_its_targets_do(shared, capsys):
    sets = f"{shared}/data/set5_matlab {shared}/data/test/Set5"
    for result in run_json(f"{sets} --scales 4 --model bicubic", capsys):
        assert result["4"]["psnr"] == pytest.approx(28.63, abs=0.01)


def test_plain_tree_is_one_data_set():
    write_images("set/birds/{}.png", TARGETS)
    write_images("set/1920x1080/other_{}_box2.png", TARGETS)
    assert len(find_dataset(Path("set")).targets) == 4


@pytest.mark.parametrize(
    ("patterns", "expected_message"),
    [
        (["Set5/HR/{}", "Set14/HR/{}"], "ambiguous which of Set14/HR, Set5/HR hold the targets"),
        (["large/{}", "small/{}"], "ambiguous which of large, small"),
        (["LR/{}"], "ambiguous which of LR"),
        (["HR/{}", "LR_mild/X4/{}", "LR_wild/X4/{}"], "LR_mild/X4, LR_wild/X4 hold the x4 inputs"),
        (["HR/{}", "LR/X4/a"], "has no input for a_1.png"),
        (["HR/{}", "LR/X4/{}"], "is 50x49, which is not 1/4 of its 50x49 target"),
    ],
)
def test_ambiguous_or_incomplete_layout_is_rejected(patterns, expected_message, capsys):
    for pattern in patterns:
        write_images(f"set/{pattern}.png", TARGETS)
    assert run_cli("eval set --scales 4 --model lanczos") == 1
    assert expected_message in capsys.readouterr().err


def test_other_tools_outputs_score_as_the_same_method_does(capsys):
    write_images("set/HR/{}.png", TARGETS)
    write_images("set/LR/X4/{}x4.png", INPUTS)
    results = {name: image.resize((48, 48), Image.LANCZOS) for name, image in INPUTS.items()}
    write_images("tool/{}x4_Tool.png", results)
    write_images("tool/{}x2_Tool.png", TARGETS)
    (result,) = run_json("set --scales 4 --outputs tool", capsys)
    assert result["4"]["psnr"] == pytest.approx(score_lanczos_on_inputs())

    write_images("small/{}.png", INPUTS)
    for line, expected_message in [
        ("--scales 3 --outputs tool", "one x3 output for a.png, got none"),
        ("--scales 2,4 --outputs small", "name each scale"),
        ("--scales 4 --outputs small", "is 12x12, but its target is 48x48"),
    ]:
        assert run_cli(f"eval set {line}") == 1
        assert expected_message in capsys.readouterr().err


def test_table_has_a_row_per_data_set_model_and_image(capsys):
    for name in ("one", "two"):
        write_images(name + "/{}.png", TARGETS)
    assert run_cli("eval one two --scales 2 --model fast --model nedi --per-image") == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert len(rows) == 2 * 2 * 3
    assert [row[3:4] + row[5:] for row in rows[:3]] == [
        ["1", "matlab", "fast", "one/a.png"],
        ["1", "matlab", "fast", "one/a_1.png"],
        ["2", "matlab", "fast", "one"],
    ]
    assert float(rows[2][1]) == pytest.approx((float(rows[0][1]) + float(rows[1][1])) / 2, abs=0.01)
    assert all(float(row[4]) > 0 for row in rows)


@pytest.mark.parametrize("degradation", ["jpeg:30", "webp:30", "noise:20", "nearest", "aliased"])
def test_degradation_lowers_the_score(degradation, capsys):
    write_images("set/{}.png", TARGETS)
    (clean,), (degraded,) = (
        run_json(f"set --scales 3 --model lanczos {option}", capsys)
        for option in ("", f"--degradation {degradation}")
    )
    assert degraded["3"]["psnr"] < clean["3"]["psnr"] - 0.1
    assert degraded["3"]["protocol"]["input"] == degradation


def test_plot_and_crops_are_written_and_bad_options_rejected(directory, capsys):
    pytest.importorskip("matplotlib")
    write_training_images(directory / "set")
    (model,) = run_json("set --scales 2,2.5 --plot scores.png --crops crops", capsys)
    (baseline,) = run_json("set --scales 2,2.5 --model bicubic", capsys)
    assert list(model) == ["2", "2.5"]
    for scale, scores in model.items():
        assert scores["model"] == "default"
        assert scores["psnr"] > baseline[scale]["psnr"] + 1
        assert baseline[scale]["ssim"] < scores["ssim"] < 1
    assert Image.open("scores.png").width > 500
    assert len(list((directory / "crops").iterdir())) == 3 * 2

    for line, expected_message in [
        ("--plot scores.png", "exists"),
        ("--scales 1", "above 1"),
        ("--scales 60", "too small"),
        ("--degradation jpeg:0", "1..100, got 'jpeg:0'"),
    ]:
        assert run_cli(f"eval set --model bicubic {line}") == 1
        assert expected_message in capsys.readouterr().err


@pytest.mark.parametrize("name", BASELINES)
@pytest.mark.parametrize("size", [(40, 32), (53, 47), (90, 21)])
def test_baseline_does_not_shift_a_ramp(name, size):
    ramp = np.indices((16, 20, 3))[:2].sum(0).astype(np.uint8) * 7
    rows, columns = (
        (np.arange(new) + 0.5) * old / new - 0.5
        for old, new in zip((16, 20), size[::-1], strict=True)
    )
    errors = BASELINES[name](ramp, size=size)[..., 0] - 7 * (rows[:, None] + columns)
    assert abs(errors[8:-8, 12:-12].mean()) < 0.3


def test_nedi_follows_an_aliased_edge_better_than_bicubic():
    canvas = Image.new("RGB", (480, 480))
    ImageDraw.Draw(canvas).ellipse((60, 60, 420, 420), "white")
    target = np.asarray(canvas.resize((120, 120), Image.LANCZOS))

    def subsample(image, size):
        return image[1::3, 1::3]

    nedi, bicubic = (
        compute_mean_psnr(BASELINES[name], [target], 3, subsample) for name in ("nedi", "bicubic")
    )
    assert nedi > bicubic + 0.3


def test_backprojection_downsamples_to_its_input():
    source, _ = create_pair(np.asarray(draw_sample((90, 60))), 3)

    def compute_error(name):
        return np.abs(
            create_pair(BASELINES[name](source, size=(90, 60)), 3)[0] - source.astype(int)
        ).mean()

    assert compute_error("backprojection") < 0.3 * compute_error("bicubic")
