"""The kernels as torch operators, and their self-checks."""

import importlib

import pytest
import torch

from aris_kernels import REFERENCE_OPS, KernelError, triton_operations
from aris_kernels.launch import Launch
from aris_kernels.selfcheck import compute_error_ratio, move_inputs
from aris_kernels.window_attention.reference import Windows
from support import CPU, DEVICE, KERNEL_ERROR_LIMITS, needs_cuda

local = pytest.importorskip("aris_kernels.local_attention.kernel")
OPS = triton_operations()


def create_local_inputs():
    inputs = local.create_test_inputs(torch.float32, (2, 3, 3, 16), (4, 4), 2, 8)
    return move_inputs(inputs, DEVICE, torch.float32)


def run_all_ops(ops, inputs):
    features, mlp = ops.local_attention(*inputs), inputs[-1]
    gain, row = mlp.gain_weight, mlp.gain_bias
    packed = ops.linear(features, (gain @ gain.T).repeat(3, 1), None, "gelu", None)
    bias = (gain @ gain.T)[None, :4, :4]
    attended = ops.window_attention(packed, bias, Windows(4, 4, 2, 2, 1, gain.device))
    hidden_states, normalized = ops.add_norm(features, attended, None, row, row)
    tokens = ops.norm(hidden_states, row, row).flatten(1, 2)[:, None]
    encoding = ops.fourier_codes(4, 4, tokens.dtype, tokens.device)
    tokens = ops.attention(tokens * encoding, tokens, tokens).reshape(2, 4, 4, 16)
    folded = ops.fold(tokens, normalized[..., :4], 0, 0, 8)[:, :4, :4].permute(0, 3, 1, 2)
    return ops.add_cubic(folded, inputs[0][..., :4].permute(0, 3, 1, 2), *inputs[3:5]) + 1


def test_custom_ops_pass_opcheck():
    *sources, rows, columns, weights = create_local_inputs()

    def create_leaf(*shape):
        return torch.randn(shape, device=DEVICE, requires_grad=True)

    for name, arguments in {
        "attention": (create_leaf(2, 3, 5, 24), create_leaf(2, 3, 4, 24), create_leaf(2, 3, 4, 24)),
        "fourier_codes": (3, 5, torch.float32, DEVICE),
        "local_attention": (*sources, *rows, *columns, *weights),
        "linear": (create_leaf(2, 3, 4, 5), create_leaf(6, 5, 3, 3), create_leaf(6), "gelu", None),
        "add_norm": (
            create_leaf(2, 3, 8),
            create_leaf(2, 3, 8),
            create_leaf(2, 1, 8),
            create_leaf(8),
            create_leaf(8),
        ),
        "window_attention": (create_leaf(2, 4, 4, 12), create_leaf(1, 4, 4), 2, 2, 1),
        "fold": (create_leaf(2, 2, 3, 16), create_leaf(2, 5, 5, 4), 0, 0, 6),
        "add_cubic": (create_leaf(2, 3, 4, 4), create_leaf(2, 3, 3, 3), *rows[:2], *columns[:2]),
    }.items():
        checks = "test_schema", "test_faketensor", "test_autograd_registration"
        report = torch.library.opcheck(
            getattr(torch.ops.aris, name).default, arguments, test_utils=checks
        )
        assert set(report.values()) == {"SUCCESS"}


def test_custom_ops_compile_without_graph_breaks():
    inputs = create_local_inputs()
    compiled = torch.compile(run_all_ops, fullgraph=True)
    error = compute_error_ratio(compiled(OPS, inputs), run_all_ops(REFERENCE_OPS, inputs))
    assert error <= KERNEL_ERROR_LIMITS[torch.float32]


@needs_cuda
def test_custom_ops_in_cuda_graph_replay_match_reference():
    inputs = create_local_inputs()
    run_all_ops(OPS, inputs)  # compiles and checks the kernels, which a capture cannot
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run_all_ops(OPS, inputs)
    inputs[0].mul_(-1)
    graph.replay()
    assert (
        compute_error_ratio(result, run_all_ops(REFERENCE_OPS, inputs))
        <= KERNEL_ERROR_LIMITS[torch.float32]
    )


@pytest.mark.parametrize(
    "name",
    [
        "attention",
        "fourier",
        "local_attention",
        "linear",
        "norm",
        "window_attention",
        "fold",
        "cubic",
    ],
)
@pytest.mark.parametrize("error_factor", [1.001, float("nan")])
def test_self_check_with_wrong_result_raises_on_every_call(monkeypatch, name, error_factor):
    importlib.import_module(f"aris_kernels.{name}.kernel").self_check.cache_clear()
    run = Launch.run

    def run_with_error(launch):
        return run(launch) * (error_factor if launch.kernel.__name__ == f"{name}_kernel" else 1)

    monkeypatch.setattr(Launch, "run", run_with_error)
    for _ in range(2):
        with pytest.raises(KernelError, match=f"'{name}' on {DEVICE} .* differs"):
            run_all_ops(OPS, create_local_inputs())


@pytest.mark.skipif(DEVICE != CPU, reason="needs Triton's interpreter")
def test_self_check_detects_wrong_bf16_matmul_of_interpreter():
    query = torch.ones(1, 1, 4, 16, dtype=torch.bfloat16)
    with pytest.raises(KernelError, match="bfloat16"):
        OPS.attention(query, query, query)


def test_self_check_preserves_global_rng_state():
    local.self_check.cache_clear()
    state = torch.get_rng_state()
    OPS.local_attention(*create_local_inputs())
    assert torch.equal(state, torch.get_rng_state())
