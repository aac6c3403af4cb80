"""Matmuls and convolutions on x86, with packed weights and fused epilogues, for inference only.

These are the oneDNN operators that `torch.compile` emits, called without compilation. `pack`
selects MKL or our Winograd kernel where that is faster, and the packed layout records which.
"""

from typing import Any

import torch
from torch import Tensor

from aris_kernels.linear import reference, winograd
from aris_kernels.linear.reference import LEAKY_SLOPE

# The name, the scalars and the algorithm.
EPILOGUES: dict[str, tuple[Any, ...]] = {
    "none": ("none", [], ""),
    "relu": ("relu", [], ""),
    "gelu": ("gelu", [], "none"),
    "leaky_relu": ("leaky_relu", [LEAKY_SLOPE], ""),
}
# Padding, stride, dilation and groups.
CONVOLUTION_PARAMETERS = ([1, 1], [1, 1], [1, 1], 1)
# The packed layout is optimized for this height and width, and is valid for all others.
TYPICAL_SIZE = 48
# With AVX2, MKL's matmuls measured 15% faster than oneDNN's. It leaves AMD's AVX-512 unused.
PREFERS_MKL = torch.backends.mkl.is_available() and not torch.cpu.get_capabilities().get("avx512_f")


def pack(weight: Tensor) -> Tensor:
    """Convert an (outputs, inputs) or (outputs, inputs, 3, 3) weight to its fastest layout."""
    if weight.ndim == 2 and PREFERS_MKL:
        return weight.detach()
    if weight.ndim == 2:
        return torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_SIZE**2)
    if weight.dtype == torch.float32:
        packed = winograd.pack(weight)
        # Compile now: LLVM pages in about 40 MiB, which a call's memory budget does not cover.
        winograd.convolve(weight.new_zeros(1, 1, 1, weight.shape[1]), packed, None, "none", None)
        return packed
    typical_shape = [1, weight.shape[1], TYPICAL_SIZE, TYPICAL_SIZE]
    return torch.ops.mkldnn._reorder_convolution_weight(
        weight, *CONVOLUTION_PARAMETERS, typical_shape
    )


def linear(
    tokens: Tensor, weight: Tensor, bias: Tensor | None, activation: str, residual: Tensor | None
) -> Tensor:
    """`reference.linear`, for a weight from `pack`."""
    if not weight.is_mkldnn:
        return reference.linear(tokens, weight, bias, activation, residual)
    operator = torch.ops.mkldnn._linear_pointwise
    if residual is not None and activation == "none":
        return operator.binary(tokens, residual.contiguous(), weight, bias, "add")
    result = operator.default(tokens, weight, bias, *EPILOGUES[activation])
    return result if residual is None else result.add_(residual)


def convolve(
    features: Tensor, weight: Tensor, bias: Tensor | None, activation: str, residual: Tensor | None
) -> Tensor:
    """`reference.convolve`, for a weight from `pack`."""
    if not weight.is_mkldnn and activation in winograd.SLOPES:
        return winograd.convolve(features, weight, bias, activation, residual)
    if not weight.is_mkldnn:
        result = winograd.convolve(features, weight, bias, "none", None)
        return reference.apply_epilogue(result, activation, residual)
    operator, maps = torch.ops.mkldnn._convolution_pointwise, features.permute(0, 3, 1, 2)
    if residual is not None and activation == "none":
        residual_maps = residual.permute(0, 3, 1, 2)
        maps = operator.binary(
            maps, residual_maps, weight, bias, *CONVOLUTION_PARAMETERS, "add", None, None, [], None
        )
        return maps.permute(0, 2, 3, 1)
    maps = operator.default(maps, weight, bias, *CONVOLUTION_PARAMETERS, *EPILOGUES[activation])
    result = maps.permute(0, 2, 3, 1)
    return result if residual is None else result.add_(residual)
