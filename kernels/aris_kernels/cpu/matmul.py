"""The register-blocked matmul that the CPU kernels share."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from aris_kernels.cpu.language import Builder, Operand, Pointer, Value, Variable
from aris_kernels.cpu.launch import LANES, round_up

# 12 accumulators, two weight vectors and a broadcast input fit AVX2's 16 registers.
BLOCK_ROWS, PANEL_WIDTH = 6, 2 * LANES
UNROLL_FACTORS = 4, 3, 2, 1


def pack_panels(matrices: Tensor) -> Tensor:
    """Reorder (..., inputs, outputs) so that each panel of columns is contiguous.

    The result has the same shape. It is a view of columns that are padded to whole vectors.
    """
    padded = F.pad(matrices, (0, -matrices.shape[-1] % LANES))
    panels = [panel.flatten(-2) for panel in padded.split(PANEL_WIDTH, -1)]
    return torch.cat(panels, -1).view(padded.shape)[..., : matrices.shape[-1]]


def multiply_rows(
    builder: Builder,
    rows: Pointer,
    strides: tuple[int, int],
    row_count: Operand,
    weight: Pointer,
    shape: tuple[int, int],
    prefetch_distance: int = 0,
    is_packed: bool = True,
) -> Iterator[tuple[Value, Value, Value]]:
    """Emit `rows @ weight`, and yield each (row, first column, vector), with padding columns.

    Args:
        builder: The kernel's.
        rows: The left operand. It is read up to a multiple of `BLOCK_ROWS`.
        strides: Its elements per row, and per column.
        row_count: Its rows.
        weight: The right operand, with its columns padded to whole vectors.
        shape: The weight's (inputs, outputs).
        prefetch_distance: If not 0, the elements from `weight` to the next one that is used.
        is_packed: Whether `weight` is from `pack_panels`, and not row-major.
    """
    (inputs, outputs), (row_stride, column_stride) = shape, strides
    unroll = next(factor for factor in UNROLL_FACTORS if inputs % factor == 0)
    for column, lanes in builder.iterate_vectors(round_up(outputs, LANES), PANEL_WIDTH):
        panel = weight + column * (inputs if is_packed else 1)
        pitch = lanes if is_packed else round_up(outputs, LANES)
        for first in builder.iterate(0, row_count, BLOCK_ROWS):
            block = rows + first * row_stride
            totals = [Variable(builder.to_value(0.0, lanes)) for _ in range(BLOCK_ROWS)]
            for start in builder.iterate(0, inputs, unroll):
                if prefetch_distance:
                    # Successive row blocks fetch successive lines of the unrolled iterations.
                    (panel + (start + first // BLOCK_ROWS) * lanes + prefetch_distance).prefetch()
                for step in range(unroll):
                    factors = (panel + start * pitch + step * pitch).load(lanes)
                    operands = block + start * column_stride + step * column_stride
                    for row, total in enumerate(totals):
                        total.set(total.get() + factors * operands[row * row_stride])
            for row, total in enumerate(totals):
                yield first + row, column, total.get()
