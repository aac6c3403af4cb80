"""Compiles every launch configuration for real architectures. No GPU is needed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import needs_triton

# sm_80 itself has 163 KiB, but sm_86 and sm_89 run the same configurations with 99.
SHARED_MEMORY = {80: 99 << 10, 86: 99 << 10, 90: 227 << 10}
KERNELS_WITHOUT_MATMUL = {"fourier_kernel", "norm_kernel", "fold_kernel", "cubic_kernel"}
KERNELS_WITHOUT_MATMUL |= {"differences_kernel", "offset_table_kernel", "reconstruction_kernel"}
FUSED_KERNEL_COUNT = 9


@needs_triton
@pytest.mark.parametrize(
    ("architecture", "dtypes"),
    [
        (80, ["float16", "float32"]),
        (86, []),
        (90, ["bfloat16"]),
        pytest.param(80, ["bfloat16"], marks=pytest.mark.exhaustive),
        pytest.param(90, ["float16", "float32"], marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
@pytest.mark.slow
def test_kernels_use_tensor_cores_and_fit_shared_memory(architecture, dtypes):
    script = Path(__file__).with_name("compile_kernels.py")
    command = [sys.executable, script, str(architecture), *dtypes]
    output = subprocess.check_output(command, env={**os.environ, "TRITON_INTERPRET": "0"})
    rows = [json.loads(line) for line in output.splitlines()]

    expected_count = FUSED_KERNEL_COUNT + 8 * len(dtypes) + ("float32" in dtypes)
    assert len({(row["kernel"], row["dtype"]) for row in rows}) == expected_count
    for row in rows:
        assert set(row["strides"]) <= {"i64"}, row
        assert row["shared"] <= SHARED_MEMORY[architecture], row
        assert (row["mma"] or row["wgmma"]) == (row["kernel"] not in KERNELS_WITHOUT_MATMUL), row
        if architecture == 90 and row["label"].startswith("head 96"):
            assert row["wgmma"], row
