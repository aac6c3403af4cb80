"""Helpers that compare an implementation of an operation with the reference."""

import pytest
import torch

from aris_kernels import FUSED_OPS, ONEDNN_OPS, REFERENCE_OPS, triton_operations
from aris_kernels.selfcheck import compute_error_ratio, move_inputs
from aris_kernels.window_attention.reference import Windows
from support import CPU, DEVICE, KERNEL_ERROR_LIMITS, needs_cuda, needs_triton, needs_x86

CPU_CAPABILITIES = torch.cpu.get_capabilities()
needs_fast_bf16 = pytest.mark.skipif(
    not CPU_CAPABILITIES.get("avx512_bf16"), reason="needs AVX-512 BF16"
)

every_implementation = pytest.mark.parametrize(
    ("implementation", "dtype"),
    [
        pytest.param("triton", torch.float32, marks=needs_triton),
        pytest.param("triton", torch.float16, marks=needs_triton),
        pytest.param("triton", torch.bfloat16, marks=needs_cuda),
        ("fused", torch.float32),
        pytest.param("onednn", torch.float32, marks=needs_x86),
        pytest.param("onednn", torch.bfloat16, marks=needs_fast_bf16),
    ],
    ids=str,
)


# On a GPU the fused kernels take only half precision.
every_fused_dtype = pytest.mark.parametrize(
    "dtype", [torch.float16, torch.float32 if DEVICE == CPU else torch.bfloat16], ids=str
)


def assert_close(actual, expected, dtype):
    assert (actual.dtype, actual.shape) == (dtype, expected.shape)
    assert compute_error_ratio(actual, expected) <= KERNEL_ERROR_LIMITS[dtype]


@torch.no_grad()
def assert_matches(implementation, dtype, name, *inputs):
    ops = (
        triton_operations()
        if implementation == "triton"
        else {"fused": FUSED_OPS, "onednn": ONEDNN_OPS}[implementation]
    )
    device = CPU if implementation == "onednn" else DEVICE
    arguments = move_inputs(inputs, device, dtype)
    if name in ("linear", "convolve"):
        arguments[1] = ops.pack(arguments[1])
    if isinstance(windows := arguments[-1], Windows):
        arguments[-1] = Windows(
            windows.height,
            windows.width,
            windows.window_size,
            windows.key_window_size,
            windows.shift,
            device,
        )
    # By default, cuDNN rounds float32 to TF32.
    with torch.backends.cudnn.flags(enabled=dtype != torch.float32):
        results, expected = getattr(ops, name)(*arguments), getattr(REFERENCE_OPS, name)(*inputs)
    if isinstance(expected, tuple):
        results, expected = torch.stack(results), torch.stack(expected)
    assert_close(results, expected, dtype)
