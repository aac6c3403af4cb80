"""Loads and stores of NHWC pixels in the register layout of the tensor cores.

In an MMA operand or accumulator, a thread holds two rows and every fourth pair of columns. These
helpers permute a block's pixels and channels so that those are two adjacent pixels and 16
contiguous bytes. The compiler then moves data between global memory and the tensor cores with no
pass through shared memory and no barrier. Weights get the same channel permutation, so the result
is correct in whichever layout the compiler picks.

A *fragment* holds one pixel of each pair, as (channel groups * pairs, channels per group). A
*matrix* holds both, as (pixels, channels), in the permuted order.
"""

import triton
import triton.language as tl

from aris_kernels.launch import Config


def create_strip_config(block_width: int, programs_per_sm: int) -> Config:
    """Return the configuration of a persistent kernel in which a warp holds 16 pixels."""
    settings = {"BLOCK_WIDTH": block_width, "PROGRAMS_PER_SM": programs_per_sm}
    num_warps = block_width // 16
    # The registers that let that many programs share a multiprocessor.
    max_registers = min(65536 // (programs_per_sm * num_warps * 32) // 8 * 8, 255)
    return triton.Config(settings, num_warps=num_warps, num_stages=1, maxnreg=max_registers)


@triton.constexpr_function
def _get_group_size(channels: int) -> int:
    return min(channels, 32)  # four threads of eight half-precision values


@triton.jit
def get_even_pixels(PIXELS: tl.constexpr, CHANNELS: tl.constexpr) -> tl.tensor:
    """The first pixel of the pair in each row of a fragment, as a column vector."""
    rows = tl.arange(0, CHANNELS // _get_group_size(CHANNELS) * PIXELS // 2)
    return (rows % (PIXELS // 2) * 2)[:, None]


@triton.jit
def get_channel_offsets(PIXELS: tl.constexpr, CHANNELS: tl.constexpr) -> tl.tensor:
    """The channel of each element of a fragment."""
    GROUP: tl.constexpr = _get_group_size(CHANNELS)
    groups = tl.arange(0, CHANNELS // GROUP * PIXELS // 2) // (PIXELS // 2)
    return tl.max_contiguous(
        groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :], (1, GROUP // 4)
    )


@triton.jit
def permute_channels(matrix: tl.tensor) -> tl.tensor:
    """Reorder the columns from memory order to MMA order."""
    ROWS: tl.constexpr = matrix.shape[0]
    CHANNELS: tl.constexpr = matrix.shape[1]
    GROUP: tl.constexpr = _get_group_size(CHANNELS)
    split = matrix.reshape(ROWS, CHANNELS // GROUP, 4, GROUP // 8, 2)
    return split.permute(0, 1, 3, 2, 4).reshape(ROWS, CHANNELS)


@triton.jit
def restore_channels(matrix: tl.tensor) -> tl.tensor:
    """The inverse of `permute_channels`."""
    ROWS: tl.constexpr = matrix.shape[0]
    CHANNELS: tl.constexpr = matrix.shape[1]
    GROUP: tl.constexpr = _get_group_size(CHANNELS)
    split = matrix.reshape(ROWS, CHANNELS // GROUP, GROUP // 8, 4, 2)
    return split.permute(0, 1, 3, 2, 4).reshape(ROWS, CHANNELS)


@triton.jit
def get_permuted_channels(CHANNELS: tl.constexpr) -> tl.tensor:
    """The channel of each column of a matrix."""
    GROUP: tl.constexpr = _get_group_size(CHANNELS)
    column = tl.arange(0, CHANNELS)
    within_group = column % 8 // 2 * (GROUP // 4) + column % GROUP // 8 * 2 + column % 2
    return column // GROUP * GROUP + within_group


@triton.jit
def join_fragments(even: tl.tensor, odd: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    GROUP: tl.constexpr = even.shape[1]
    PIXELS: tl.constexpr = 2 * even.numel // CHANNELS
    pairs = tl.join(even, odd).reshape(CHANNELS // GROUP, PIXELS // 16, 8, GROUP, 2)
    return permute_channels(pairs.permute(1, 4, 2, 0, 3).reshape(PIXELS, CHANNELS))


@triton.jit
def split_matrix(matrix: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The inverse of `join_fragments`."""
    PIXELS: tl.constexpr = matrix.shape[0]
    CHANNELS: tl.constexpr = matrix.shape[1]
    GROUP: tl.constexpr = _get_group_size(CHANNELS)
    pairs = restore_channels(matrix).reshape(PIXELS // 16, 2, 8, CHANNELS // GROUP, GROUP)
    return pairs.permute(3, 0, 2, 4, 1).reshape(PIXELS * CHANNELS // GROUP // 2, GROUP, 2).split()


@triton.jit
def get_matrix_pixels(PIXELS: tl.constexpr) -> tl.tensor:
    """The pixel of each row of a matrix."""
    row = tl.arange(0, PIXELS)
    return row // 16 * 16 + row % 8 * 2 + row % 16 // 8


@triton.jit
def load_weight(pointer: tl.tensor, row_offsets: tl.tensor, INPUTS: tl.constexpr) -> tl.tensor:
    """Load one row of `INPUTS` values per output, as the right operand of `tl.dot`."""
    rows = tl.load(pointer + row_offsets[:, None] + tl.arange(0, INPUTS)[None, :])
    return permute_channels(rows).T
