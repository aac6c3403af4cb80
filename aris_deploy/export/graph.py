"""A network wrapper with tensor-valued sizes, so that one trace covers every size."""

from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from aris_deploy.models.layers import to_channels_first, to_channels_last
from aris_deploy.models.manifest import Manifest
from aris_deploy.models.network_base import Network
from aris_kernels import REFERENCE_OPS, Positions
from aris_kernels.local_attention import portable

FLOAT32_EPSILON = torch.finfo(torch.float32).eps
# The float32 operations between a box and a position's fraction.
OFFSET_ROUNDINGS = 4


def _multi_head_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Emit ONNX Runtime's attention operator, the only one that stores no score matrix."""
    heads = query.shape[1]
    query, key, value = (tensor.transpose(1, 2).flatten(2) for tensor in (query, key, value))
    attended = torch.onnx.ops.symbolic(
        "com.microsoft::MultiHeadAttention",
        (query, key, value),
        {"num_heads": heads},
        dtype=query.dtype,
        shape=query.shape,
        version=1,
    )
    return attended.unflatten(-1, (heads, -1)).transpose(1, 2)


class Strip(NamedTuple):
    first_row: Tensor
    row_count: int  # including the tail's halo
    valid_rows: Tensor  # indices into those rows


class ExportWrapper(nn.Module):
    """Wraps a converted network in the inputs and outputs of docs/export.md."""

    def __init__(self, network: Network, manifest: Manifest) -> None:
        super().__init__()
        self.network, self.manifest = network, manifest
        # TensorRT fuses the reference attention: scaled queries, matmul, softmax, matmul.
        ops = replace(REFERENCE_OPS, local_attention=portable.local_attention)
        if manifest.target == "onnxruntime":
            ops = replace(ops, attention=_multi_head_attention)
        self.ops = network.prepare_export(ops, max(manifest.max_output_shape))

    def forward(self, inputs: dict[str, Tensor]) -> Tensor | tuple[Tensor, Tensor]:
        """With strips, return the strip `inputs["strip"]`, and the whole output's height."""
        image, box = inputs["image"], inputs.get("box")
        if self.manifest.uint8:
            image = to_channels_first(image.float()) / 255
        height, width = self._get_output_shape(image, inputs.get("size"))
        # The output's edges on the input, along the rows, then columns.
        starts = image.new_zeros(2) if box is None else torch.stack([box[1], box[0]])
        ends = _to_float_tensor(*image.shape[2:]) if box is None else torch.stack([box[3], box[2]])
        strip = self._locate_strip(inputs["strip"], height) if "strip" in inputs else None
        shape = strip.row_count if strip else height, width

        def locate_axis(axis: int, cell: int) -> Positions:
            edges = torch.arange((shape[axis] + cell - 1) // cell) * cell
            if strip and axis == 0:
                edges = edges + strip.first_row
            return _locate_cells(edges, cell, starts[axis], ends[axis], (height, width)[axis])

        pixels = self.network.render_symbolic(
            image, shape, lambda cell: (locate_axis(0, cell), locate_axis(1, cell)), self.ops
        )
        if strip:
            pixels = pixels.index_select(2, strip.valid_rows)
        if self.manifest.uint8:
            pixels = to_channels_last((pixels.clamp(0, 1) * 255).round()).to(torch.uint8)
        return (pixels, torch.full((1,), height)) if strip else pixels

    def _locate_strip(self, index: Tensor, height: int) -> Strip:
        """All strips have one size. Each lies within the output, so the tail pads only there."""
        spec, count = self.manifest.config.spec, self.manifest.limits.strip_count
        assert count
        scale, halo = spec.tail_scale, spec.tail_halo
        query_count = (height + scale - 1) // scale
        stride = (query_count + count - 1) // count
        length: Any = torch.sym_min(stride + 2 * halo, query_count)
        torch._check(length >= 2)
        first_query = torch.minimum(
            (index * stride - halo).clamp(min=0), torch.full((), query_count - length)
        )
        rows = torch.arange(stride * scale) + (index * stride - first_query) * scale
        valid_rows = torch.minimum(rows, torch.full((), length * scale - 1))
        return Strip(first_query * scale, length * scale, valid_rows)

    def _get_output_shape(self, image: Tensor, size: Tensor | None) -> tuple[int, int]:
        if size is None:
            scale = Fraction(str(self.manifest.limits.fixed_scale))
            numerator, denominator = 2 * scale.numerator, 2 * scale.denominator
            height, width = (
                (length * numerator + denominator // 2) // denominator for length in image.shape[2:]
            )
            return height, width
        height, width = size[0].item(), size[1].item()  # type: ignore[assignment]
        spec = self.manifest.config.spec
        for length in (height, width):
            # Prevents the tracer from specializing on a size of 1. It adds no graph node.
            torch._check(length >= 2 * max(spec.output_step, spec.tail_scale))
        return height, width


def _locate_cells(edges: Tensor, cell: int, start: Tensor, end: Tensor, length: int) -> Positions:
    """Return the centers of cells that begin at the output pixels `edges`.

    `length` output pixels span `start` to `end`. The whole input pixels are counted in integers:
    float32 would misplace the last column of a 1080p frame by 1e-4, and TensorRT has no float64.
    """
    extent, denominator = end - start, torch.full((), 2 * length)
    numerators = 2 * edges + cell
    products = numerators * extent.floor().long()
    quotients = products // denominator
    remainders = (products - quotients * denominator).float()
    remainders = remainders + numerators.float() * (extent - extent.floor())
    offsets = remainders / denominator.float() + (start - start.floor() - 0.5)
    # Edges that are not integers were rounded to float32, in proportion to their size.
    is_rounded = (start != start.floor()) | (end != end.floor())
    tolerance = FLOAT32_EPSILON * (OFFSET_ROUNDINGS + is_rounded * (start.abs() + end.abs()))
    local = Positions.from_centers(offsets, extent * (2 * cell) / denominator.float(), tolerance)
    return local._replace(floor_index=(quotients + start.floor().long()).int() + local.floor_index)


def _to_float_tensor(*sizes: int) -> Tensor:
    return torch.stack([torch.scalar_tensor(size, dtype=torch.int64) for size in sizes]).float()
