"""LIIF's fused decoder against its reference."""

import pytest
import torch

from aris_deploy.models.families.implicit.config import MAX_KERNEL_WIDTH
from aris_kernels.local_ensemble import reference
from aris_kernels.selfcheck import compute_error_ratio
from implementations import every_fused_dtype
from support import DEVICE, KERNEL_ERROR_LIMITS

pytest.importorskip("triton")
from aris_kernels.local_ensemble import kernel


@every_fused_dtype
@pytest.mark.parametrize(
    ("shape", "counts", "layer_count"),
    [((1, 3, 4, 256), (5, 9), 3), ((2, 1, 5, 80), (3, 7), 1), ((1, 2, 2, 16), (1, 1), 2)],
)
def test_kernel_matches_reference(dtype, shape, counts, layer_count):
    inputs = kernel.create_test_inputs(dtype, shape, counts, layer_count)
    expected = reference.local_ensemble(*inputs)
    launch = kernel.describe_launch(*kernel.move_test_inputs(inputs, DEVICE, dtype))
    for config in launch.configs[80]:
        launch.output.fill_(torch.nan)
        actual = launch.with_config(config).run()
        assert actual.shape == expected.shape
        assert compute_error_ratio(actual, expected) <= KERNEL_ERROR_LIMITS[dtype]


def test_non_finite_feature_reaches_output():
    inputs = kernel.create_test_inputs(torch.float16, (1, 2, 2, 16), (2, 2), 1)
    inputs[0][0, 0, 0, 0] = torch.nan
    actual = kernel.local_ensemble(*kernel.move_test_inputs(inputs, DEVICE, torch.float16))
    assert actual[0, 0, 0].isnan().all()


def test_mismatched_width_is_rejected():
    projected, *others = kernel.create_test_inputs(torch.float32, (1, 2, 2, 16), (2, 2), 1)
    with pytest.raises(ValueError, match=r"position must have shape \(4, 8\)"):
        kernel.describe_launch(projected[..., :8], *others)


def test_memory_model_has_kernel_width_limit():
    assert MAX_KERNEL_WIDTH == kernel.MAX_WIDTH
