import pytest
import torch

from aris_kernels import triton_operations
from aris_kernels.linear import reference
from aris_kernels.selfcheck import create_noise_source
from implementations import assert_matches, every_implementation
from support import DEVICE, needs_triton


@every_implementation
@pytest.mark.parametrize(
    ("shape", "outputs", "activation", "has_bias", "has_residual"),
    [
        ((1, 1, 1, 1), 1, "none", False, False),
        ((2, 9, 15, 70), 133, "gelu", True, False),
        ((1, 1, 131, 6), 64, "relu", True, False),
        ((3, 7, 1, 64), 12, "none", False, True),
        ((1, 5, 4, 33), 128, "leaky_relu", True, True),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["linear", "convolve"])
def test_linear_and_convolve_match_reference(
    name, implementation, dtype, shape, outputs, activation, has_bias, has_residual
):
    noise, taps = create_noise_source(dtype, seed=1), (3, 3) * (name == "convolve")
    weight = noise(outputs, shape[-1], *taps, gain=shape[-1] ** -0.5)
    bias = noise(outputs) if has_bias else None
    residual = noise(*shape[:-1], outputs) if has_residual else None
    assert_matches(implementation, dtype, name, noise(*shape), weight, bias, activation, residual)


@pytest.mark.parametrize("shape", [(1, 1, 1, 6), (3, 7, 1, 5), (2, 9, 15, 8)], ids=str)
@pytest.mark.parametrize("has_bias", [False, True])
def test_convolution_by_matmuls_matches_reference(shape, has_bias):
    noise = create_noise_source(torch.float32)
    inputs = noise(*shape), noise(7, shape[-1], 3, 3), noise(7) if has_bias else None
    for epilogue in ("none", None), ("relu", noise(*shape[:-1], 7)):
        expected = reference.convolve(*inputs, *epilogue)
        torch.testing.assert_close(reference.convolve_by_matmuls(*inputs, *epilogue), expected)


@needs_triton
def test_linear_relu_propagates_nan():
    source = torch.full((1, 16), torch.nan, device=DEVICE)
    weight = torch.ones(16, 16, device=DEVICE)
    assert triton_operations().linear(source, weight, None, "relu", None).isnan().all()


@needs_triton
def test_linear_rejects_residual_of_wrong_shape():
    source = torch.ones(4, 16, device=DEVICE)
    with pytest.raises(ValueError, match=r"residual must have shape \(4, 4\) .* got \(4, 16\)"):
        triton_operations().linear(source, source, None, "none", source)
