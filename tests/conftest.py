import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

# Triton reads this when a kernel is defined, so it is set before any kernel is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    with suppress(ImportError):
        from triton.runtime.interpreter import interpreter_builder as builder

        # Overflow checks take a third of the interpreter's time, and only debug mode reads them.
        builder.options = replace(builder.options, sanitize_overflow=False)
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # some tests import ONNX Runtime themselves
# Divide the cores among xdist workers to avoid oversubscription.
if worker_count := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    thread_count = max((os.cpu_count() or 1) // int(worker_count), 1)
    torch.set_num_threads(thread_count)
    os.environ["OMP_NUM_THREADS"] = str(thread_count)

SHARED = Path(os.environ.get("ARIS_SHARED", Path(__file__).parents[2] / "shared"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["ARIS_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def shared():
    if not (SHARED / "released").is_dir():
        pytest.skip("needs the reference outputs and test sets: set ARIS_SHARED to their path")
    return SHARED


@pytest.fixture(scope="session")
def released(shared):
    """The authors' outputs, by file name."""
    return {path.stem: np.load(path) for path in (shared / "released").glob("*.npz")}


@pytest.fixture(scope="session")
def released_checkpoint(shared, tmp_path_factory):
    path = tmp_path_factory.mktemp("released") / "HAT_ARIS.pt"
    subprocess.run([sys.executable, shared / "released/seeded_checkpoint.py", path], check=True)
    yield path
    path.unlink()


@pytest.fixture(scope="session")
def small_global_model(tmp_path_factory):
    from aris_deploy.models.checkpoint import save_network
    from aris_deploy.models.seeded import create_seeded_network
    from support import SMALL_GLOBAL

    path = tmp_path_factory.mktemp("models") / "global.safetensors"
    save_network(create_seeded_network(SMALL_GLOBAL), path)
    return path


@pytest.fixture(scope="session")
def small_local_model(tmp_path_factory):
    """The default model. Without a GPU, only two blocks, since Triton's interpreter is slow."""
    from aris_deploy.models.checkpoint import load_network, save_network

    network, path = load_network(), tmp_path_factory.mktemp("models") / "local.safetensors"
    if not torch.cuda.is_available():
        del network.backbone.blocks[2:]
        network.config = replace(
            network.config, backbone=replace(network.config.backbone, blocks=2)
        )
    save_network(network, path)
    return path


@pytest.fixture(params=["local", "global"])
def small_model(request):
    return request.getfixturevalue(f"small_{request.param}_model")
