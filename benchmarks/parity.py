"""Correctness on this device, before anything is timed."""

import os
import pkgutil
import shutil
import subprocess
import sys
from pathlib import Path

import aris_kernels
from aris_deploy.diagnosis.backends import probe_backends
from aris_deploy.diagnosis.parity import check_parity
from aris_deploy.runtime.backends.base import TORCH_BACKENDS
from benchmarks.bench import Bench

ROOT = Path(__file__).parents[1]
# A CPU's tests are CI's to run.
GPU_TESTS = (
    "tests/kernels/test_[!c]*.py",
    "tests/kernels/test_cu*.py",
    "tests/runtime/test_fused_path.py",
    "tests/runtime/test_gpu.py",
    "tests/runtime/test_memory.py",
    "tests/runtime/test_session.py",
    "tests/runtime/test_transfers.py",
)
SANITIZED_TESTS = ("tests/kernels/test_fused_local.py", "tests/kernels/test_fused_block.py")
# Without torch's allocator, each tensor is its own allocation, whose bounds the sanitizer knows.
SANITIZER = "env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", "--error-exitcode=1"


def _start_tests(path: object, *wrapper: str) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [*wrapper, sys.executable, "-m", "pytest", "-q", "--tb=line", "-rf", str(path)],
        cwd=ROOT,
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        text=True,
    )


def _delete_autotuning_results() -> None:
    """The tests share the GPU, so the configurations that they chose may not be the fastest."""
    from triton import knobs

    # Other programs share this cache. Each tunable kernel is named after its package.
    for package in pkgutil.iter_modules(aris_kernels.__path__):
        for path in Path(knobs.cache.dir).glob(f"*/{package.name}_kernel.autotune.json"):
            path.unlink()


def run(bench: Bench) -> None:
    patterns = bench.select_size(["tests/kernels/test_fold.py"], [], GPU_TESTS)
    paths = sorted(path.relative_to(ROOT) for pattern in patterns for path in ROOT.glob(pattern))
    # A process per file, since most of the time goes into compiling kernels.
    tests = {str(path): _start_tests(path) for path in paths}
    if bench.on_gpu and shutil.which("compute-sanitizer"):
        tests |= {
            f"compute-sanitizer, {path}": _start_tests(path, *SANITIZER) for path in SANITIZED_TESTS
        }
    elif bench.on_gpu:
        bench.report.add(case="compute-sanitizer", skipped="it is not on the PATH")
    usable = [
        status.backend
        for status in probe_backends(bench.hardware)
        if status.available and status.backend in TORCH_BACKENDS
    ]
    for result in check_parity(usable, bench.hardware):
        bench.report.add(case=result.subject, matches=result.passed, error=result.text)
    for name, process in tests.items():
        lines = process.communicate()[0].splitlines()
        failures = [line for line in lines if line.startswith("FAILED")]
        bench.report.add(
            case=name, matches=process.returncode == 0, error="\n".join(failures + lines[-1:])
        )
    if bench.on_gpu and not bench.hardware.triton_unavailable_reason:
        _delete_autotuning_results()
