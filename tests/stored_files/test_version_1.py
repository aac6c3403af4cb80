"""Files in format version 1, and the outputs that the release that wrote them computed."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from aris_deploy.training.state import TrainingState
from support import FP32_LIMIT, compute_max_error, load, run_cli

FIXTURES = Path(__file__).with_name("version_1")
EXPECTED = np.load(FIXTURES / "expected.npz")


@pytest.mark.parametrize("name", ["run/model.safetensors", "model.onnx"])
def test_stored_model_matches_stored_output(name):
    actual = load(FIXTURES / name, device="cpu")(EXPECTED["image"], 2.3)
    assert compute_max_error(actual, EXPECTED["step_6"]) <= FP32_LIMIT


def test_training_state_is_restored_whole_and_resumes(directory, monkeypatch):
    shutil.copytree(FIXTURES, directory, dirs_exist_ok=True)
    stored, restore = torch.load("run/state.pt"), TrainingState.restore

    def restore_and_save(state, path):
        restore(state, path)
        state.save(Path("restored.pt"))

    monkeypatch.setattr(TrainingState, "restore", restore_and_save)
    assert run_cli("train recipe.toml --steps 9") == 0
    expected, restored = (
        [content["step"], content["best_score"], content["weights"]]
        + [optimizer["state"] for optimizer in content["optimisers"]]
        for content in (stored, torch.load("restored.pt"))
    )
    torch.testing.assert_close(restored, expected, rtol=0, atol=0)
    resumed = torch.load("run/state.pt")
    assert resumed["step"] == resumed["optimisers"][0]["state"][0]["step"] == 9
    assert not any(map(torch.equal, resumed["weights"].values(), stored["weights"].values()))


def test_newer_setting_must_keep_its_default_on_resume(directory, capsys):
    shutil.copytree(FIXTURES, directory, dirs_exist_ok=True)
    assert run_cli("train recipe.toml --steps 9 --jpeg-share 0.5") == 1
    assert "differs in `jpeg_share`" in capsys.readouterr().err
