import pytest
import torch

from aris_kernels import FUSED_OPS, REFERENCE_OPS
from aris_kernels.attention import blocked
from aris_kernels.selfcheck import compute_error_ratio, create_noise_source
from support import DEVICE, KERNEL_DTYPES, KERNEL_ERROR_LIMITS

kernel = pytest.importorskip("aris_kernels.attention.kernel")


def create_peaked_inputs(dtype, batch, heads, queries, keys, head_size):
    noise = create_noise_source(dtype, seed=1)
    query = noise(batch, heads, queries, head_size, gain=4)
    return query, noise(batch, heads, keys, head_size), noise(batch, heads, keys, head_size)


def assert_matches(dtype, *inputs):
    result = kernel.attention(*(tensor.to(DEVICE, dtype) for tensor in inputs))
    assert result.dtype == dtype
    expected = REFERENCE_OPS.attention(*(tensor.float().cpu() for tensor in inputs))
    assert compute_error_ratio(result, expected) <= KERNEL_ERROR_LIMITS[dtype]


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 1, 1, 96),
        (2, 3, 67, 256, 96),
        (1, 2, 129, 65, 96),
        (1, 1, 1025, 70, 96),
        (3, 2, 5, 130, 30),
        (1, 2, 33, 63, 64),
        (1, 1, 17, 35, 7),
        (1, 1, 17, 35, 200),
    ],
    ids=str,
)
def test_attention_matches_reference(dtype, shape):
    assert_matches(dtype, *create_peaked_inputs(dtype, *shape))


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_attention_with_one_dominant_key_returns_its_value(dtype):
    _, key, value = create_peaked_inputs(dtype, 1, 1, 1, 131, 96)
    key, value = key.to(DEVICE, dtype), value.to(DEVICE, dtype)
    assert (
        compute_error_ratio(kernel.attention(64 * key, key, value), value)
        <= KERNEL_ERROR_LIMITS[dtype]
    )


def test_attention_on_packed_transposed_and_broadcast_views_matches_reference():
    packed = create_noise_source(torch.float32)(2, 70, 3, 2, 24).to(DEVICE)
    query, key, value = packed.permute(2, 0, 3, 1, 4)
    assert_matches(torch.float32, query, key, value)
    assert_matches(torch.float32, query[:1].expand(2, -1, -1, -1), key, value.mT.contiguous().mT)


@pytest.mark.parametrize("axis", range(3))
def test_attention_with_offsets_beyond_32_bits_matches_reference(axis):
    # Unwritten pages use no memory. The stride itself fits 32 bits; twice the stride doesn't.
    storage = torch.empty(2**31 + 2**12, dtype=torch.float16, device=DEVICE)
    strides = [9 * 16, 3 * 16, 16, 1]
    strides[axis] = 2**30 + 16
    strided = storage.as_strided((3, 3, 3, 16), strides)
    strided.copy_(create_noise_source(torch.float16)(3, 3, 3, 16))
    assert_matches(torch.float16, strided, strided, strided)


def test_attention_rejects_mismatched_or_empty_inputs():
    query = torch.ones(1, 1, 4, 16, device=DEVICE)
    with pytest.raises(TypeError, match="key must have the same dtype as query"):
        kernel.attention(query, query.half(), query)
    with pytest.raises(ValueError, match=r"value must have shape \(1, 1, 4, 16\)"):
        kernel.attention(query, query, query[:, :, :3])
    with pytest.raises(ValueError, match="key must have at least 1 token"):
        kernel.attention(query, query[:, :, :0], query[:, :, :0])


@pytest.mark.parametrize("implementation", [FUSED_OPS, blocked], ids=["fused", "blocked"])
@pytest.mark.parametrize(
    "shape", [(2, 3, 20, 36, 30), (5, 3, 300, 700, 8), (1, 2, 700, 9000, 8)], ids=str
)
@pytest.mark.parametrize("offset", [0, 200, -200])
def test_library_attention_with_large_bias_matches_reference(implementation, shape, offset):
    bias = create_noise_source(torch.float32)(1, shape[1], 1, shape[3], gain=3) + offset
    inputs = (*create_peaked_inputs(torch.float32, *shape), bias)
    assert (
        compute_error_ratio(implementation.attention(*inputs), REFERENCE_OPS.attention(*inputs))
        <= KERNEL_ERROR_LIMITS[torch.float32]
    )
