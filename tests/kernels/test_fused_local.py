"""The four kernels of the fused local path, each against its reference."""

from fractions import Fraction

import pytest
import torch
import torch.nn.functional as F

from aris_kernels.axis import Axis
from aris_kernels.chroma.reference import compute_chroma_range
from aris_kernels.differences import cpu_kernel as cpu_differences
from aris_kernels.differences.reference import compute_differences
from aris_kernels.linear.reference import convolve
from aris_kernels.local_decoder.reference import create_test_weights, decode_local
from aris_kernels.reconstruction import cpu_kernel as cpu_reconstruction
from aris_kernels.reconstruction.reference import reconstruct
from aris_kernels.selfcheck import create_noise_source, create_test_images, move_inputs
from implementations import assert_close, every_fused_dtype
from support import CPU, DEVICE, needs_cuda, needs_x86

conv3x3 = pytest.importorskip("aris_kernels.conv3x3.kernel")
differences = pytest.importorskip("aris_kernels.differences.kernel")
decoder = pytest.importorskip("aris_kernels.local_decoder.kernel")
reconstruction = pytest.importorskip("aris_kernels.reconstruction.kernel")

IMAGE_DTYPES = [torch.uint8, torch.uint16, torch.float16, torch.float32, torch.float64]


@every_fused_dtype
@pytest.mark.parametrize(
    ("shape", "outputs", "activation", "has_residual"),
    [
        ((1, 1, 1, 64), 64, "none", True),
        ((2, 5, 65, 64), 64, "relu", False),
        ((3, 2, 63, 32), 32, "none", True),
        ((1, 7, 129, 16), 64, "none", False),
        ((2, 3, 2, 64), 16, "none", False),
        pytest.param((3, 211, 333, 64), 64, "none", True, marks=needs_cuda),
    ],
)
def test_conv3x3_matches_reference(dtype, shape, outputs, activation, has_residual):
    noise = create_noise_source(dtype)
    residual = noise(*shape[:3], outputs) if has_residual else None
    inputs = noise(*shape), noise(outputs, shape[3], 3, 3, gain=0.05), None, activation, residual
    assert_close(conv3x3.convolve(*move_inputs(inputs, DEVICE, dtype)), convolve(*inputs), dtype)


def test_conv3x3_relu_propagates_nan():
    source = torch.zeros(1, 5, 5, 16, dtype=torch.float16, device=DEVICE)
    source[0, 2, 2, 3] = torch.nan
    result = conv3x3.convolve(source, source.new_ones(16, 16, 3, 3), None, "relu", None)
    assert result[0, 1:4, 1:4].isnan().all()
    assert result.isnan().sum() == 9 * 16


@pytest.mark.parametrize("image_dtype", IMAGE_DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(1, 3, 1, 1), (2, 3, 4, 131), (3, 1, 5, 2)], ids=str)
def test_differences_match_reference_on_strided_images(image_dtype, shape):
    images, planes = create_test_images(shape, image_dtype)
    strided = images.to(DEVICE).permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    actual, chroma_range = differences.extract_differences(strided, 8.0, torch.float16, True)
    planes = planes.expand(-1, 3, -1, -1)
    expected = F.pad(compute_differences(planes).movedim(1, -1) * 8, (0, 10))
    torch.testing.assert_close(actual.cpu().float(), expected, rtol=2**-10, atol=1e-5)
    expected_range = compute_chroma_range(planes)[:, 0]
    torch.testing.assert_close(chroma_range.cpu(), expected_range, rtol=1e-5, atol=1e-6)
    assert shape[1] == 3 or not chroma_range.any()


@every_fused_dtype
@pytest.mark.parametrize(
    ("shape", "sizes", "axes"),
    [
        ((1, 1, 1, 64), (4, 32, 128), (Axis.from_lengths(1, 2), Axis.from_lengths(1, 3))),
        ((2, 3, 40, 64), (4, 32, 128), (Axis.from_lengths(3, 2), Axis.from_lengths(40, 67))),
        ((1, 4, 5, 32), (2, 32, 64), (Axis.from_lengths(4, 4), Axis.from_lengths(5, 15))),
        (
            (2, 9, 9, 16),
            (4, 16, 16),
            (Axis(Fraction(23, 7), Fraction(2, 9), 3), Axis(Fraction(-1, 3), Fraction(19, 10), 5)),
        ),
    ],
)
def test_local_decoder_matches_reference(dtype, shape, sizes, axes):
    inputs = (
        create_noise_source(dtype)(*shape),
        axes,
        *create_test_weights(dtype, shape[3], *sizes),
    )
    assert_close(
        decoder.decode_local(*move_inputs(inputs, DEVICE, dtype)), decode_local(*inputs), dtype
    )


def reconstruct_in_triton(output, flag, detail, images, planes, axes, crop, chroma_limit):
    chroma_range = compute_chroma_range(planes).to(DEVICE) if chroma_limit else None
    inputs = detail.to(DEVICE, torch.float16), chroma_range, images.to(DEVICE)
    reconstruction.reconstruct(output, flag, *inputs, axes, crop, 0.125, True)


def reconstruct_on_x86(output, flag, detail, images, planes, axes, crop, chroma_limit):
    _, source = cpu_differences.extract_differences(images, 8.0, True)
    inputs = detail[..., :12], source
    cpu_reconstruction.reconstruct(output, flag, *inputs, axes, crop, 0.125, chroma_limit, True)


every_reconstruction = pytest.mark.parametrize(
    ("kernel", "device"),
    [
        pytest.param(reconstruct_in_triton, DEVICE, id="triton"),
        pytest.param(reconstruct_on_x86, CPU, id="x86", marks=needs_x86),
    ],
)


def run_reconstruction(kernel, device, detail, images, planes, axes, crop, chroma_limit):
    """Write into the middle of a larger array, and return that array and the non-finite flag."""
    shape = len(images), axes[0].length + 2, axes[1].length + 2, images.shape[1]
    padded_output = torch.zeros(shape, dtype=images.dtype, device=device).permute(0, 3, 1, 2)
    flag = torch.zeros((), dtype=torch.int32, device=device)
    kernel(padded_output[..., 1:-1, 1:-1], flag, detail, images, planes, axes, crop, chroma_limit)
    return padded_output.cpu().double(), bool(flag)


@every_reconstruction
@pytest.mark.parametrize(
    ("image_dtype", "max_value", "tolerance"),
    [(torch.uint8, 255, 0.501), (torch.uint16, 65535, 0.6), (torch.float32, 1, 2e-6)],
)
@pytest.mark.parametrize(
    ("shape", "size", "crop", "chroma_limit"),
    [
        ((1, 3, 1, 1), (3, 2), (0, 0), True),
        ((2, 3, 7, 50), (19, 133), (1, 2), True),
        ((1, 1, 2, 9), (17, 9), (3, 1), False),
    ],
)
def test_reconstruction_matches_reference_and_writes_only_its_output(
    kernel, device, image_dtype, max_value, tolerance, shape, size, crop, chroma_limit
):
    images, planes = create_test_images(shape, image_dtype)
    planes, axes = planes.expand(-1, 3, -1, -1), tuple(map(Axis.from_lengths, shape[2:], size))
    detail = create_noise_source(torch.float16)(
        shape[0], size[0] // 2 + 3, size[1] // 2 + 3, 16, gain=3
    )
    actual, non_finite = run_reconstruction(
        kernel, device, detail, images, planes, axes, crop, chroma_limit
    )
    expected = reconstruct(detail, planes, axes, crop, 0.125, chroma_limit)
    expected = expected if shape[1] == 3 else expected.mean(1, keepdim=True)
    assert (actual - F.pad(expected.clamp(0, 1) * max_value, (1,) * 4)).abs().max() <= tolerance
    assert not non_finite


@every_reconstruction
@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
def test_reconstruction_flags_non_finite_detail_before_clamping(kernel, device, value):
    images, planes = create_test_images((1, 3, 3, 3), torch.uint8)
    detail, axes = torch.zeros(1, 3, 3, 16), (Axis.from_lengths(3, 6),) * 2
    detail[0, 2, 1, 7] = value
    assert run_reconstruction(kernel, device, detail, images, planes, axes, (0, 0), True)[1]
