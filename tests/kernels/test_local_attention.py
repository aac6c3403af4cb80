import pytest
import torch
import torch.nn.functional as F

from aris_kernels import FUSED_OPS
from aris_kernels.local_attention import reference
from aris_kernels.selfcheck import compute_error_ratio, move_inputs
from support import DEVICE, KERNEL_DTYPES, KERNEL_ERROR_LIMITS

kernel = pytest.importorskip("aris_kernels.local_attention.kernel")


@pytest.mark.parametrize("implementation", [kernel, FUSED_OPS], ids=["kernel", "fused"])
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize(
    ("shape", "grid", "heads", "hidden"),
    [
        ((1, 1, 1, 64), (1, 1), 4, 32),
        ((2, 5, 7, 64), (7, 33), 4, 32),
        ((1, 9, 13, 64), (5, 7), 4, 32),
        ((1, 3, 6, 64), (3, 6), 4, 32),
        ((1, 2, 3, 60), (9, 65), 3, 20),
        ((1, 4, 2, 4), (3, 5), 2, 5),
    ],
    ids=str,
)
def test_local_attention_matches_reference(implementation, dtype, shape, grid, heads, hidden):
    inputs = kernel.create_test_inputs(dtype, shape, grid, heads, hidden)
    result = implementation.local_attention(*move_inputs(inputs, DEVICE, dtype))
    assert result.dtype == dtype
    assert (
        compute_error_ratio(result, reference.local_attention(*inputs))
        <= KERNEL_ERROR_LIMITS[dtype]
    )


def test_reference_with_zero_values_equals_bilinear_interpolation():
    features, keys, values, *rest = kernel.create_test_inputs(
        torch.float32, (1, 5, 7, 8), (12, 9), 2, 4
    )
    result = reference.local_attention(features, keys, 0 * values, *rest)
    expected = F.interpolate(features.permute(0, 3, 1, 2), (12, 9), mode="bilinear")
    assert compute_error_ratio(result.permute(0, 3, 1, 2), expected) <= 1e-5


def test_reference_is_continuous_where_neighbors_change():
    *sources, rows, _, weights = kernel.create_test_inputs(
        torch.float32, (1, 4, 4, 8), (5, 2), 2, 4
    )
    equal_positions = reference.Positions(torch.tensor([0, 1]), torch.tensor([1.0, 0.0]), 0.5)
    result = reference.local_attention(*sources, rows, equal_positions, weights)
    assert compute_error_ratio(result[:, :, 0], result[:, :, 1]) <= 1e-5


def test_local_attention_rejects_keys_of_wrong_shape():
    inputs = kernel.create_test_inputs(torch.float32, (1, 4, 4, 8), (5, 5), 2, 4)
    features, keys, *rest = move_inputs(inputs, DEVICE, torch.float32)
    with pytest.raises(ValueError, match=r"keys must have shape \(1, 4, 4, 8\)"):
        kernel.local_attention(features, keys[:, :3], *rest)
