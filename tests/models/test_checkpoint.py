import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from aris_deploy import CheckpointError
from aris_deploy.models import BUNDLED_MODELS
from aris_deploy.models.checkpoint import load_network, save_network
from aris_deploy.models.config import ModelConfig
from aris_deploy.models.seeded import create_seeded_network
from support import CUBIC_GLOBAL, SMALL_GLOBAL


def read_bundled_metadata():
    with safe_open(BUNDLED_MODELS["classical"], framework="pt") as file:
        return file.metadata()


@pytest.mark.parametrize("config", [ModelConfig(scales=(1.5, 4)), SMALL_GLOBAL, CUBIC_GLOBAL])
def test_save_and_load_preserve_config_and_weights(tmp_path, config):
    network = create_seeded_network(config)
    save_network(network, tmp_path / "model.safetensors")
    loaded = load_network(tmp_path / "model.safetensors")
    assert loaded.config == config
    torch.testing.assert_close(loaded.state_dict(), network.state_dict(), rtol=0, atol=0)


def test_metadata_describes_model():
    metadata = read_bundled_metadata()
    assert (metadata["format"], metadata["format_version"]) == ("aris-deploy", "1")
    assert json.loads(metadata["trained_scales"]) == [1, 8]
    assert json.loads(metadata["config"])["plugin"]["kind"] == "local"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "pt"}, "another network"),
        ({"format_version": "2"}, "upgrade aris-deploy"),
        ({"config": "{"}, "configuration is not valid"),
        ({"config": '{"backbone": {"kind": "other"}}'}, "configuration is not valid"),
        ({"trained_scales": "[]"}, "configuration is not valid"),
        ({"trained_scales": "[NaN, 4]"}, "configuration is not valid"),
        (
            {"config": '{"backbone": {"kind": "conv", "blocks": 5}, "plugin": {"kind": "local"}}'},
            f"{2 * (load_network().config.backbone.blocks - 5)} weights are missing",
        ),
    ],
)
def test_invalid_metadata_raises_specific_error(tmp_path, change, message):
    path = tmp_path / "model.safetensors"
    save_file(load_file(BUNDLED_MODELS["classical"]), path, read_bundled_metadata() | change)
    with pytest.raises(CheckpointError, match=message):
        load_network(path)


@pytest.mark.parametrize("name", ["model.pt", "model.safetensors", "model.onnx"])
@pytest.mark.parametrize("content", [None, b"", b"<html>quota exceeded</html>", b"PK\x03\x04cut"])
def test_missing_or_corrupt_file_raises_one_line_error(tmp_path, name, content):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(CheckpointError, match=rf"\A.*{name}: .*\Z"):
        load_network(tmp_path / name)


@pytest.mark.parametrize("content", [{"conv.weight": torch.ones(1)}, {"params": {}}, [1, 2]])
def test_other_network_checkpoint_is_rejected(tmp_path, content):
    torch.save(content, tmp_path / "other.pth")
    with pytest.raises(CheckpointError, match="another network"):
        load_network(tmp_path / "other.pth")


def test_legacy_format_is_read(tmp_path):
    torch.save(
        {"conv.weight": torch.ones(1)}, tmp_path / "old.pt", _use_new_zipfile_serialization=False
    )
    with pytest.raises(CheckpointError, match="another network"):
        load_network(tmp_path / "old.pt")


@pytest.mark.parametrize("is_zip", [True, False])
def test_pickled_code_is_not_executed(tmp_path, is_zip):
    class TouchOnUnpickle:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    content = {"sub_mean.weight": TouchOnUnpickle()}
    torch.save(content, tmp_path / "model.pt", _use_new_zipfile_serialization=is_zip)
    with pytest.raises(CheckpointError, match="never unpickled"):
        load_network(tmp_path / "model.pt")
    assert not (tmp_path / "touched").exists()


def test_released_layout_with_fewer_layers_loads_and_converts(released_checkpoint, tmp_path):
    state_dict = torch.load(released_checkpoint, weights_only=True)
    dropped = tuple(f"body.{prefix}coder.layers.{n}" for prefix in ("en", "de") for n in (3, 4, 5))
    remaining = {
        name: weight for name, weight in state_dict.items() if not name.startswith(dropped)
    }
    torch.save(remaining, tmp_path / "three.pt")
    network = load_network(tmp_path / "three.pt")
    assert (network.config.plugin.decoder_layers, network.config.scales) == (3, (2, 3, 4, 6, 8))
    save_network(network, tmp_path / "three.safetensors")
    assert load_network(tmp_path / "three.safetensors").config == network.config
