"""Fourier encoding in one Triton kernel, exact in every band without float64.

Every coordinate is a multiple of 2^-25, so it is an integer c. The phase of band k, in turns, is
c * frac(2^(k-25) / 2pi) modulo 1: one wrapping 64-bit product with a window of the bits of 1/2pi.
"""

import math
from functools import cache

import mpmath
import torch
import triton
import triton.language as tl
from torch import Tensor

from aris_kernels.fourier import reference
from aris_kernels.launch import Launch, check_dtype_and_device
from aris_kernels.selfcheck import verify_kernel

COORDINATE_BITS = tl.constexpr(25)
RADIANS_PER_UNIT = tl.constexpr(2 * math.pi / 2**32)
CELL_BLOCK = 8
BAND_BLOCK = 16
# A fused multiply-add would change some of this grid's coordinates.
SELF_CHECK_GRID_SIZE = 11


@cache
def compute_inverse_two_pi_words(bands: int) -> tuple[int, ...]:
    """Return 2^(bands - 1 - 25) / 2pi in fixed point, as 32-bit words, least significant first.

    Band k's factor is the 64 bits from bit `bands - 1 - k` up.
    """
    exponent = bands - 1 - COORDINATE_BITS.value + 64
    with mpmath.workprec(exponent + 64):
        bits = int(mpmath.ldexp(1, exponent) / (2 * mpmath.pi))
    return tuple(bits >> shift & 0xFFFFFFFF for shift in range(0, bits.bit_length(), 32))


@triton.jit
def _extract_band_factors(
    lowest_bit: tl.tensor, WORDS: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    factors = tl.zeros(lowest_bit.shape, tl.uint64)
    for index in tl.static_range(COUNT):
        word = tl.full(lowest_bit.shape, WORDS[index], tl.uint64)
        bit_offset = 32 * index - lowest_bit
        shift_count = tl.minimum(tl.abs(bit_offset), 63).to(tl.uint64)
        factors |= tl.where(
            bit_offset < 0, word >> shift_count, tl.where(bit_offset < 64, word << shift_count, 0)
        )
    return factors


@triton.jit
def _compute_angles(cells: tl.tensor, first: float, step: float, factors: tl.tensor) -> tl.tensor:
    """Return (cells, bands) angles in -pi..pi."""
    # Summed as integers and rounded to float32 after, so that no compiler can make one
    # multiply-add of it, which would change the bits that the high bands hash.
    unit: tl.constexpr = 2.0**48
    product = (cells.to(tl.float32) * step * unit).to(tl.int64)
    rounded_sum = (product + (tl.cast(first, tl.float32) * unit).to(tl.int64)).to(tl.float32)
    coordinates = rounded_sum.to(tl.int64) >> (48 - COORDINATE_BITS)
    turns = coordinates.to(tl.uint64, bitcast=True)[:, None] * factors[None, :]
    return (turns.to(tl.int64, bitcast=True) >> 32).to(tl.int32).to(tl.float32) * RADIANS_PER_UNIT


@triton.jit(do_not_specialize=["grid_size"])
def fourier_kernel(
    output: tl.tensor,
    grid_size: int,
    first: float,
    step: float,
    BANDS: tl.constexpr,
    WORDS: tl.constexpr,
    WORD_COUNT: tl.constexpr,
    CELL_BLOCK: tl.constexpr,
    BAND_BLOCK: tl.constexpr,
) -> None:
    # A block of cells needs sines and cosines only for its rows and its columns.
    band_blocks: tl.constexpr = (BANDS + BAND_BLOCK - 1) // BAND_BLOCK
    cell_blocks = tl.cdiv(grid_size, CELL_BLOCK)
    first_band = tl.program_id(0) % band_blocks * BAND_BLOCK
    block_index = tl.program_id(0) // band_blocks
    columns = block_index % cell_blocks * CELL_BLOCK + tl.arange(0, CELL_BLOCK)
    rows = block_index // cell_blocks * CELL_BLOCK + tl.arange(0, CELL_BLOCK)

    factors = _extract_band_factors(
        BANDS - 1 - first_band - tl.arange(0, BAND_BLOCK), WORDS, WORD_COUNT
    )
    y_angles, x_angles = (
        _compute_angles(rows, first, step, factors),
        _compute_angles(columns, first, step, factors),
    )
    sin_cos_y, sin_cos_x = tl.broadcast(
        tl.join(tl.sin(y_angles), tl.cos(y_angles))[:, None, :, :],
        tl.join(tl.sin(x_angles), tl.cos(x_angles))[None, :, :, :],
    )
    encoding = tl.reshape(tl.join(sin_cos_y, sin_cos_x), (CELL_BLOCK, CELL_BLOCK, 4 * BAND_BLOCK))

    rows, columns = rows[:, None, None], columns[None, :, None]
    channels = (4 * first_band + tl.arange(0, 4 * BAND_BLOCK))[None, None, :]
    offsets = (rows.to(tl.int64) * grid_size + columns) * (4 * BANDS) + channels
    mask = (rows < grid_size) & (columns < grid_size) & (channels < 4 * BANDS)
    tl.store(output + offsets, encoding, mask)


def _allocate_output(
    grid_size: int, bands: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    return torch.empty(grid_size * grid_size, 4 * bands, dtype=dtype, device=device)


def describe_launch(grid_size: int, bands: int, dtype: torch.dtype, device: torch.device) -> Launch:
    words = compute_inverse_two_pi_words(bands)
    return Launch(
        fourier_kernel,
        triton.cdiv(grid_size, CELL_BLOCK) ** 2 * triton.cdiv(bands, BAND_BLOCK),
        _allocate_output(grid_size, bands, dtype, device),
        (grid_size, -1 + 1 / grid_size, 2 / grid_size),
        {
            "BANDS": bands,
            "WORDS": words,
            "WORD_COUNT": len(words),
            "CELL_BLOCK": CELL_BLOCK,
            "BAND_BLOCK": BAND_BLOCK,
            "num_warps": 4,
        },
    )


@cache
def self_check(device: torch.device, dtype: torch.dtype, bands: int) -> None:
    verify_kernel(
        "fourier",
        device,
        dtype,
        lambda: describe_launch(SELF_CHECK_GRID_SIZE, bands, dtype, device).run(),
        lambda: reference.fourier_codes(
            SELF_CHECK_GRID_SIZE, bands, torch.float32, torch.device("cpu")
        ),
    )


@torch.library.custom_op("aris::fourier_codes", mutates_args=())
def fourier_codes(grid_size: int, bands: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`reference.fourier_codes`."""
    if grid_size < 1:
        raise ValueError(f"grid_size must be at least 1, got {grid_size}")
    if bands < 1:
        raise ValueError(f"bands must be at least 1, got {bands}")
    launch = describe_launch(grid_size, bands, dtype, device)
    check_dtype_and_device(dtype=launch.output)
    self_check(launch.output.device, dtype, bands)
    return launch.run()


fourier_codes.register_fake(_allocate_output)
