"""The x86 kernels, each against its reference, at both vector widths."""

import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest
import torch

from aris_kernels import REFERENCE_OPS, WINOGRAD, Axis
from aris_kernels.chroma.reference import compute_chroma_range
from aris_kernels.cpu import launch, matmul
from aris_kernels.differences.cpu_kernel import extract_differences
from aris_kernels.differences.reference import compute_differences
from aris_kernels.linear import winograd
from aris_kernels.local_decoder import cpu_kernel as decoder
from aris_kernels.local_decoder.reference import create_test_weights, decode_local
from aris_kernels.selfcheck import create_noise_source, create_test_images
from implementations import assert_close
from support import needs_x86

pytestmark = needs_x86


@pytest.fixture(scope="module", params=[8, 16], ids=["AVX2 width", "AVX-512 width"])
def lanes(request):
    """LLVM splits or joins vectors for the host, so either width runs on any processor."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        for name, module in list(sys.modules.items()):
            if name.startswith("aris_kernels.") and hasattr(module, "LANES"):
                monkeypatch.setattr(module, "LANES", request.param)
        monkeypatch.setattr(matmul, "PANEL_WIDTH", 2 * request.param)
        launch._compile_kernel.cache_clear()
        yield
    launch._compile_kernel.cache_clear()


@pytest.fixture
def noise():
    return create_noise_source(torch.float32)


@pytest.mark.parametrize(
    "shape", [(3, 1, 1), (1, 4, 8), (3, 7, 13), (2, 18, 5), (1, 3, 61)], ids=str
)
@pytest.mark.parametrize(("inputs", "outputs"), [(5, 3), (24, 44)])
def test_convolution_with_tasks_across_images_matches_reference(
    lanes, noise, shape, inputs, outputs
):
    features, weight = noise(*shape, inputs), noise(outputs, inputs, 3, 3)
    epilogue = noise(outputs), "relu", noise(*shape, outputs)
    expected = REFERENCE_OPS.convolve(features, weight, *epilogue)
    packed = winograd.pack(weight)
    assert_close(winograd.convolve(features, packed, *epilogue), expected, torch.float32)
    winograd.convolve(features, packed, *epilogue, out=epilogue[2])
    assert_close(epilogue[2], expected, torch.float32)


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 8, 4), (2, 7, 13), (3, 17, 22)], ids=str)
@pytest.mark.parametrize("activation", ["none", "relu", "gelu"])
def test_convolution_gradients_match_reference(lanes, noise, shape, activation):
    inputs = noise(*shape, 33), noise(40, 33, 3, 3, gain=0.1), noise(40), noise(*shape, 40)
    output_gradient = noise(*shape, 40)

    def compute_result_and_gradients(ops, dtype):
        leaves = [tensor.to(dtype).requires_grad_() for tensor in inputs]
        result = ops.convolve(*leaves[:3], activation, leaves[3])
        return result.detach(), *torch.autograd.grad(result, leaves, output_gradient.to(dtype))

    for actual, expected in zip(
        compute_result_and_gradients(WINOGRAD, torch.float32),
        compute_result_and_gradients(REFERENCE_OPS, torch.float64),
        strict=True,
    ):
        assert_close(actual, expected, torch.float32)


def test_relu_propagates_nan():
    features = torch.zeros(1, 9, 9, 5)
    features[0, 2, 2, 3] = torch.nan
    result = winograd.convolve(features, winograd.pack(torch.ones(3, 5, 3, 3)), None, "relu", None)
    assert result[0, 1:4, 1:4].isnan().all()
    assert not result[0, 4:].any()


def test_subnormals_are_flushed_only_inside_a_kernel():
    features, weight = torch.full((1, 40, 40, 5), 1e-40), winograd.pack(torch.ones(3, 5, 3, 3))
    assert not winograd.convolve(features, weight, None, "none", None).view(torch.int32).any()
    # Large enough for every thread to take a part.
    assert (features.repeat(64, 1, 1, 1) * 2).view(torch.int32).all()


def test_concurrent_calls_do_not_share_scratch(noise):
    batches, weight = noise(8, 1, 60, 60, 5), winograd.pack(noise(3, 5, 3, 3))

    def convolve(features):
        return winograd.convolve(features, weight, None, "none", None)

    with ThreadPoolExecutor(4) as pool:
        assert torch.cat(list(pool.map(convolve, batches))).equal(convolve(batches[:, 0]))


@pytest.mark.parametrize("options", [{"dtype": torch.float16}, {"device": "meta"}], ids=str)
def test_tensors_that_a_kernel_cannot_read_are_rejected(options):
    features, weight = torch.ones(1, 4, 4, 5, **options), torch.ones(36, 5, 8, **options)
    with pytest.raises(TypeError, match="a CPU kernel cannot read"):
        winograd.convolve(features, weight, None, "none", None)


def test_features_of_the_wrong_width_are_rejected():
    weight = winograd.pack(torch.ones(3, 5, 3, 3))
    with pytest.raises(ValueError, match=r"features must have shape \(1, 4, 4, 5\)"):
        winograd.convolve(torch.ones(1, 4, 4, 4), weight, None, "none", None)


@pytest.mark.parametrize(
    ("shape", "sizes", "axes"),
    [
        ((1, 1, 1, 64), (4, 32, 128), (Axis.from_lengths(1, 2), Axis.from_lengths(1, 3))),
        ((2, 23, 40, 64), (4, 32, 128), (Axis.from_lengths(23, 69), Axis.from_lengths(40, 67))),
        ((1, 31, 5, 32), (1, 32, 64), (Axis.from_lengths(31, 37), Axis.from_lengths(5, 15))),
        (
            (2, 9, 12, 16),
            (16, 16, 16),
            (Axis(Fraction(23, 7), Fraction(2, 9), 3), Axis(Fraction(4, 3), Fraction(19, 10), 5)),
        ),
    ],
)
@pytest.mark.parametrize("gain", [1, 20])  # 20 saturates the softmax
def test_decoder_matches_reference(lanes, noise, shape, sizes, axes, gain):
    inputs = noise(*shape, gain=gain), axes, *create_test_weights(torch.float32, shape[3], *sizes)
    result = decoder.decode_local(*inputs[:2], decoder.pack_decoder(*inputs[2:]))
    assert_close(result, decode_local(*inputs), torch.float32)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(1, 3, 1, 1), (2, 3, 4, 31), (3, 1, 5, 2)], ids=str)
def test_differences_match_reference_on_strided_images(dtype, shape):
    images, planes = create_test_images(shape, dtype)
    differences, source = extract_differences(images.mT.contiguous().mT, 8.0, True)
    planes = planes.expand(-1, 3, -1, -1)
    torch.testing.assert_close(differences.movedim(-1, 1), compute_differences(planes) * 8)
    expected_source = torch.cat([planes, compute_chroma_range(planes)], 1)
    torch.testing.assert_close(source.movedim(-1, 1), expected_source)
