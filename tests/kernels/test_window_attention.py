import pytest
import torch

from aris_kernels.selfcheck import create_noise_source
from aris_kernels.window_attention.reference import Windows
from implementations import assert_matches, every_implementation
from support import CPU


@every_implementation
@pytest.mark.parametrize(
    ("shape", "heads", "head_size", "partition"),
    [
        ((1, 16, 16), 1, 32, (16, 16, 8)),
        ((1, 16, 32), 1, 30, (16, 24, 0)),
        ((2, 16, 24), 2, 30, (8, 8, 4)),
        ((1, 7, 14), 3, 10, (7, 7, 3)),
        ((2, 4, 8), 2, 5, (4, 4, 0)),
    ],
    ids=str,
)
@pytest.mark.parametrize("is_table", [False, True])
def test_window_attention_matches_reference(
    implementation, dtype, shape, heads, head_size, partition, is_table
):
    noise = create_noise_source(dtype, seed=1)
    packed = noise(*shape, 3 * heads * head_size, gain=1.25)
    bias = (
        noise((partition[0] + partition[1] - 1) ** 2, heads)
        if is_table
        else noise(heads, partition[0] ** 2, partition[1] ** 2)
    )
    assert_matches(
        implementation,
        dtype,
        "window_attention",
        packed,
        bias,
        Windows(*shape[1:], *partition, CPU),
    )


@every_implementation
def test_window_attention_with_bias_above_finite_mask_matches_reference(implementation, dtype):
    packed, bias = create_noise_source(dtype)(1, 4, 4, 48, gain=0.5), torch.zeros(1, 16, 16)
    bias[..., 15] = 112  # a wrapped key whose bias exceeds the mask's penalty
    assert_matches(
        implementation, dtype, "window_attention", packed, bias, Windows(4, 4, 4, 4, 2, CPU)
    )
