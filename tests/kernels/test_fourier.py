import numpy as np
import pytest
import torch

from aris_kernels.fourier import reference
from aris_kernels.selfcheck import compute_error_ratio
from support import CPU, DEVICE, KERNEL_DTYPES, KERNEL_ERROR_LIMITS

kernel = pytest.importorskip("aris_kernels.fourier.kernel")

# A few float32 roundings. One wrong bit of a coordinate gives errors near 1.
ROUNDING_TOLERANCE = 1e-6


@pytest.mark.parametrize("grid_size", [16, 24, 37])
@pytest.mark.parametrize("implementation", [reference, kernel], ids=["reference", "kernel"])
def test_fourier_codes_match_released_encoding_in_all_144_bands(
    released, implementation, grid_size
):
    assert np.array_equal(
        reference.compute_cell_centers(grid_size), released["fourier"][f"coords_{grid_size}"]
    )
    encoding = implementation.fourier_codes(grid_size, 144, torch.float32, DEVICE)
    assert (
        compute_error_ratio(encoding, torch.tensor(released["fourier"][f"codes_{grid_size}"]))
        <= ROUNDING_TOLERANCE
    )


@pytest.mark.parametrize(
    ("grid_size", "bands"), [(1, 144), (2, 1), (3, 17), (9, 144), (10, 200), (67, 9)]
)
def test_fourier_codes_match_reference(grid_size, bands):
    encoding = kernel.fourier_codes(grid_size, bands, torch.float32, DEVICE)
    assert (
        compute_error_ratio(encoding, reference.fourier_codes(grid_size, bands, torch.float32, CPU))
        <= ROUNDING_TOLERANCE
    )


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_fourier_codes_round_to_requested_dtype(dtype):
    encoding, expected = (
        kernel.fourier_codes(9, 9, dtype, DEVICE),
        reference.fourier_codes(9, 9, torch.float32, CPU),
    )
    assert encoding.dtype == dtype
    assert compute_error_ratio(encoding, expected) <= KERNEL_ERROR_LIMITS[dtype]


def test_cell_centers_are_exact_in_fixed_point():
    for grid_size in range(1, 4097):
        units = reference.compute_cell_centers(grid_size).double() * 2**kernel.COORDINATE_BITS.value
        assert torch.equal(units, units.round()), grid_size


def test_self_check_grid_is_sensitive_to_fused_multiply_add():
    grid_size = kernel.SELF_CHECK_GRID_SIZE
    first, step = (float(np.float32(value)) for value in (-1 + 1 / grid_size, 2 / grid_size))
    fused = (first + step * torch.arange(grid_size, dtype=torch.float64)).float()
    assert not torch.equal(fused, reference.compute_cell_centers(grid_size))


def test_fourier_codes_reject_empty_grid():
    with pytest.raises(ValueError, match="grid_size must be at least 1, got 0"):
        kernel.fourier_codes(0, 4, torch.float32, DEVICE)
