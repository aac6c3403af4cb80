import pytest
import torch

from aris_deploy.core.geometry import AxisGrid
from aris_deploy.models.backbones.config import ConvConfig, HatConfig
from aris_deploy.models.config import ModelConfig
from aris_deploy.models.families.global_.config import GlobalConfig
from aris_deploy.models.families.local.config import LocalConfig
from aris_deploy.models.seeded import create_seeded_network
from aris_kernels import FUSED_OPS, REFERENCE_OPS, triton_operations
from aris_kernels.selfcheck import compute_error_ratio, create_noise_source
from support import DEVICE, KERNEL_DTYPES, KERNEL_ERROR_LIMITS, get_tile_grids, needs_triton

TINY_HAT = HatConfig(4, 12, 1, 2, 2, 4, 16, overlapping_window=6, conv_width=4, gate_width=2)


@needs_triton
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1, 2, 96), (2, 2, 67, 130, 96), (1, 3, 70, 5, 30), (1, 1, 17, 35, 200)],
    ids=str,
)
def test_attention_gradients_match_reference(dtype, shape):
    (*batch_shape, queries, keys, head_size), noise = shape, create_noise_source(dtype, seed=1)
    inputs = (
        noise(*batch_shape, queries, head_size, gain=2),
        noise(*batch_shape, keys, head_size),
        noise(*batch_shape, keys, head_size),
    )
    output_gradient = noise(*batch_shape, queries, head_size)

    def compute_gradients(attention, *device_and_dtype):
        leaves = [tensor.to(*device_and_dtype).requires_grad_() for tensor in inputs]
        return torch.autograd.grad(
            attention(*leaves), leaves, output_gradient.to(*device_and_dtype)
        )

    expected = compute_gradients(REFERENCE_OPS.attention, "cpu", torch.float64)
    for actual, expected_gradient in zip(
        compute_gradients(triton_operations().attention, DEVICE, dtype), expected, strict=True
    ):
        assert compute_error_ratio(actual, expected_gradient) <= KERNEL_ERROR_LIMITS[dtype]


@needs_triton
def test_attention_gradient_with_padded_keys_and_large_negative_logits_is_finite():
    query = torch.full((1, 1, 3, 16), 6.0, device=DEVICE, requires_grad=True)
    key, value = (create_noise_source(torch.float32)(2, 1, 1, 5, 16, gain=0.1) - 6).to(DEVICE)
    (gradient,) = torch.autograd.grad(triton_operations().attention(query, key, value).sum(), query)
    assert gradient.isfinite().all()


@pytest.mark.parametrize(
    "implementation", [lambda: FUSED_OPS, pytest.param(triton_operations, marks=needs_triton)]
)
@pytest.mark.parametrize(
    ("config", "grids"),
    [
        (ModelConfig(TINY_HAT, GlobalConfig(12, 3, 2, 1, 2, 16), (2,)), get_tile_grids(5, 12)),
        (
            ModelConfig(ConvConfig(16, 1), LocalConfig(2, 8, 16)),
            (AxisGrid.from_lengths(12, 19),) * 2,
        ),
    ],
    ids=["global", "local"],
)
def test_network_weight_gradients_match_reference(implementation, config, grids):
    network = create_seeded_network(config).requires_grad_()
    images = create_noise_source(torch.float32)(2, 3, 12, 12, gain=0.2)

    def compute_gradients(ops, device):
        result = network.to(device)(images.to(device), grids, ops=ops)
        return torch.autograd.grad(result.square().mean(), network.parameters())

    names, expected = dict(network.named_parameters()), compute_gradients(REFERENCE_OPS, "cpu")
    with torch.backends.cudnn.flags(enabled=False):  # cuDNN would round to TF32
        actual = compute_gradients(implementation(), DEVICE)
    for name, result, expected_gradient in zip(names, actual, expected, strict=True):
        assert compute_error_ratio(result, expected_gradient) <= 1e-3, name
