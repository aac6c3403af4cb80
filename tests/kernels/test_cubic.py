import pytest
import torch

from aris_deploy.core.geometry import AxisGrid
from aris_deploy.core.resampling import resample
from aris_kernels import REFERENCE_OPS, Positions, triton_operations
from aris_kernels.selfcheck import compute_error_ratio, create_noise_source
from support import DEVICE, needs_triton


@pytest.mark.parametrize(
    "implementation", [lambda: REFERENCE_OPS, pytest.param(triton_operations, marks=needs_triton)]
)
@pytest.mark.parametrize(
    ("source", "output"), [((1, 1), (1, 3)), ((2, 50), (17, 133)), ((9, 3), (9, 31))]
)
def test_add_cubic_matches_runtime_resampling(implementation, source, output):
    noise = create_noise_source(torch.float32)
    images, detail = noise(2, 3, *source), noise(2, 3, *output)
    rows, columns = (
        positions.to(DEVICE) for positions in map(Positions.from_lengths, source, output)
    )
    result = implementation().add_cubic(detail.to(DEVICE), images.to(DEVICE), rows, columns)
    grids = tuple(map(AxisGrid.from_lengths, source, output))
    expected = detail + resample(torch, images, grids, tuple(map(range, output)))
    assert compute_error_ratio(result, expected) <= 1e-6
