"""The benchmark suite at tiny sizes, and the docs' tables against its stored results."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.__main__ import SECTIONS, _is_our_failure
from benchmarks.bench import Bench, Method
from benchmarks.images import compare_bytes

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_tiny_run_passes_in_every_section(tmp_path):
    command = [sys.executable, "-m", "benchmarks", "--tiny", "--device", "cpu", "--results"]
    # Checking the kernels in the interpreter takes minutes, and tests/kernels does it.
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    subprocess.run([*command, tmp_path], cwd=ROOT, env=environment, check=True)
    sections = {
        path.stem: json.loads(path.read_text())["rows"] for path in tmp_path.glob("*/*.json")
    }
    assert sections.keys() == SECTIONS.keys()
    assert [row for rows in sections.values() for row in rows if not row.get("matches")] == []
    assert {"torch.compile", "onnx", "eager fp32"} <= {row["method"] for row in sections["tiles"]}


def test_failed_or_late_row_does_not_affect_others(tmp_path):
    def run_section(seconds):
        bench = Bench("section", "cpu", True, seconds, tmp_path, None)
        methods = {
            "broken": Method(lambda: lambda: 1 / 0, lambda _: (True, "")),
            "wrong": Method(lambda: lambda: 3, lambda result: (result == 4, "by 1")),
        }
        bench.run_case({"case": "sum"}, lambda: methods)
        return json.loads(bench.report.path.read_text())["rows"]

    broken, wrong = run_section(600)
    assert "ZeroDivisionError" in broken["failed"]
    assert (wrong["matches"], wrong["runs"]) == (False, 1)
    assert run_section(-1) == [{"case": "sum", "skipped": "out of time"}]


def test_docs_tables_match_stored_results(tmp_path, monkeypatch):
    publish = pytest.importorskip("benchmarks.publish")
    (tmp_path / "figures").mkdir()
    monkeypatch.setattr(publish, "DOCS", tmp_path)
    for path in (ROOT / "docs").glob("*.md"):
        assert publish.publish_tables(path.read_text()) == path.read_text(), path.name


@pytest.mark.parametrize(
    ("row", "is_failure"),
    [
        ({"method": "tensorrt", "matches": False}, True),
        ({"method": "tensorrt", "failed": "not installed"}, False),
        ({"method": "eager fp32", "matches": False}, False),
        ({"method": "ours", "failed": "out of memory"}, True),
    ],
)
def test_wrong_export_fails_the_run_but_missing_one_does_not(row, is_failure):
    assert _is_our_failure(row) == is_failure


def test_byte_results_are_judged_at_their_own_precision():
    expected = np.linspace(0.1, 0.9, 1000)
    assert compare_bytes((expected * 255).round(), expected, "fp32")[0]
    shifted = (expected * 255 + 0.7).round()
    assert compare_bytes(shifted, expected, "bf16")[0]
    assert not compare_bytes(shifted, expected, "fp16")[0]
