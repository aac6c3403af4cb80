"""Rows whose width is no power of two, held by a kernel as a tuple of 64-column chunks."""

import triton
import triton.language as tl

from aris_kernels.norm import reference

CHUNK = tl.constexpr(64)
EPSILON = tl.constexpr(reference.EPSILON)


@triton.constexpr_function
def count_chunks(width: int) -> int:
    return -(-width // 64)


@triton.jit
def get_columns(index: tl.tensor) -> tl.tensor:
    return tl.arange(0, CHUNK) + index * CHUNK


@triton.jit
def load_block(
    pointer: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Load from a row-major matrix, with zeros outside it."""
    mask = (rows[:, None] < row_count) & (columns[None, :] < WIDTH)
    return tl.load(pointer + rows[:, None] * WIDTH + columns[None, :], mask, 0.0)


@triton.jit
def store_block(
    pointer: tl.tensor,
    values: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    mask = (rows[:, None] < row_count) & (columns[None, :] < WIDTH)
    pointers = pointer + rows[:, None] * WIDTH + columns[None, :]
    tl.store(pointers, values.to(pointer.dtype.element_ty), mask)


@triton.jit
def load_row(pointer: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Load a vector as a float32 row, with zeros past `WIDTH`."""
    return tl.load(pointer + columns, columns < WIDTH, 0.0).to(tl.float32)[None, :]


@triton.jit
def normalize_chunks(
    chunks: tl.tuple, weight: tl.tensor, bias: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """LayerNorm over the first `WIDTH` columns of float32 chunks, in the weight's dtype."""
    total = tl.zeros_like(chunks[0])
    for index in tl.static_range(len(chunks)):
        total += tl.where(get_columns(index)[None, :] < WIDTH, chunks[index], 0.0)
    mean = tl.sum(total, 1)[:, None] / WIDTH
    squares = tl.zeros_like(total)
    for index in tl.static_range(len(chunks)):
        centered = tl.where(get_columns(index)[None, :] < WIDTH, chunks[index] - mean, 0.0)
        squares += centered * centered
    scale = tl.rsqrt(tl.sum(squares, 1)[:, None] / WIDTH + EPSILON)
    results: tl.tuple = ()
    for index in tl.static_range(len(chunks)):
        columns = get_columns(index)
        result = (chunks[index] - mean) * scale * load_row(weight, columns, WIDTH)
        results += ((result + load_row(bias, columns, WIDTH)).to(weight.dtype.element_ty),)
    return results


@triton.jit
def project_chunks(
    chunks: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    outputs: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> tl.tensor:
    """The columns `outputs` of a linear layer, in float32."""
    total = tl.zeros((chunks[0].shape[0], outputs.shape[0]), tl.float32)
    for index in tl.static_range(len(chunks)):
        factors = load_block(weight, outputs, get_columns(index), OUTPUTS, INPUTS)
        total = tl.dot(chunks[index], factors.T, total)
    return total + load_row(bias, outputs, OUTPUTS)
