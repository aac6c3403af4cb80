"""The fused kernels of a window transformer's block, each against its reference."""

import pytest

from aris_kernels.affine import Affine
from aris_kernels.block_output.reference import compute_block_output
from aris_kernels.channel_gate.reference import compute_channel_gate
from aris_kernels.norm_linear.reference import norm_linear
from aris_kernels.selfcheck import create_noise_source, move_inputs
from implementations import assert_close, every_fused_dtype
from support import DEVICE

block_output = pytest.importorskip("aris_kernels.block_output.kernel")
channel_gate = pytest.importorskip("aris_kernels.channel_gate.kernel")
projection = pytest.importorskip("aris_kernels.norm_linear.kernel")


@every_fused_dtype
@pytest.mark.parametrize(
    ("shape", "norm_width", "outputs"), [((1, 1, 1, 12), 12, 96), ((2, 5, 13, 192), 180, 576)]
)
def test_norm_linear_matches_reference(dtype, shape, norm_width, outputs):
    noise = create_noise_source(dtype, seed=1)
    layers = Affine.create_random(noise, norm_width), Affine.create_random(noise, outputs, shape[3])
    inputs = (noise(*shape) + 4).to(dtype).float(), *layers
    results = projection.norm_linear(*move_inputs(inputs, DEVICE, dtype))
    for actual, expected in zip(results, norm_linear(*inputs), strict=True):
        assert_close(actual, expected, dtype)


@every_fused_dtype
@pytest.mark.parametrize(
    ("shape", "widths", "has_branch"),
    [((3, 1, 1), (60, 64, 96, 120), False), ((2, 5, 13), (180, 192, 192, 368), True)],
)
def test_block_output_matches_reference(dtype, shape, widths, has_branch):
    inputs = block_output.create_test_inputs(dtype, shape, widths, has_branch)
    actual = block_output.compute_block_output(*move_inputs(inputs, DEVICE, dtype))
    assert_close(actual, compute_block_output(*inputs), dtype)


@every_fused_dtype
@pytest.mark.parametrize(
    ("shape", "widths"),
    [((2, 1, 1), (4, 12, 2)), ((1, 2, 5), (4, 12, 2)), ((3, 17, 19), (64, 192, 16))],
)
def test_channel_gate_matches_reference(dtype, shape, widths):
    inputs = channel_gate.create_test_inputs(dtype, shape, widths)
    actual = channel_gate.compute_channel_gate(*move_inputs(inputs, DEVICE, dtype), 0.01)
    assert_close(actual, compute_channel_gate(*inputs, 0.01), dtype)
