"""Serialization and validation of the export manifest."""

import json
from pathlib import Path

import pytest

from aris_deploy import CheckpointError
from aris_deploy.export.options import ExportOptions
from aris_deploy.models.config import ModelConfig
from aris_deploy.models.manifest import METADATA_KEY, Manifest
from support import SMALL_GLOBAL


def parse_with_changes(**changes):
    fields = json.loads(ExportOptions().create_manifest(ModelConfig()).to_json())
    return Manifest.from_json(json.dumps(fields | changes))


@pytest.mark.parametrize("config", [ModelConfig(), SMALL_GLOBAL], ids=["local", "global"])
@pytest.mark.parametrize(
    "options", [ExportOptions(), ExportOptions("tensorrt", "bf16", scale=2.0, uint8=True)]
)
def test_manifest_round_trips_through_json(config, options):
    manifest = options.create_manifest(config)
    parsed = Manifest.from_json(manifest.to_json())
    assert parsed == manifest
    assert parsed.to_json() == manifest.to_json()


def test_version_1_manifest_serializes_to_identical_json():
    model = pytest.importorskip("onnx").load(
        Path(__file__).parents[1] / "stored_files/version_1/model.onnx"
    )
    (text,) = (entry.value for entry in model.metadata_props if entry.key == METADATA_KEY)
    assert Manifest.from_json(text).to_json() == text


@pytest.mark.parametrize("text", ["", "Unnamed Network 0", "[]", "{}"])
def test_text_without_format_version_is_rejected(text):
    with pytest.raises(CheckpointError, match=r"\Awas not made by `aris export`\Z"):
        Manifest.from_json(text)


def test_other_format_version_is_reported_before_schema_errors():
    with pytest.raises(CheckpointError, match="version 2, and this release reads 1: upgrade"):
        parse_with_changes(format_version=2, limits=None)


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"uint8": "false"}, "uint8"),
        ({"precision": "fp8"}, "precision"),
        ({"trained_scales": [1, "8"]}, "trained_scales"),
        ({"limits": {"largest_side": "512"}}, "limits.largest_side"),
        ({"limits": {"unknown_limit": 1}}, "unknown_limit"),
    ],
)
def test_invalid_field_error_names_field(changes, field):
    with pytest.raises(CheckpointError, match=f"invalid manifest .*{field}"):
        parse_with_changes(**changes)
