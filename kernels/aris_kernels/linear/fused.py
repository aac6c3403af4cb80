"""Matmuls and convolutions with the fused epilogues of cuBLAS and cuDNN."""

import torch
from torch import Tensor
from torch.backends import cudnn

from aris_kernels.linear import reference


def linear(
    tokens: Tensor, weight: Tensor, bias: Tensor | None, activation: str, residual: Tensor | None
) -> Tensor:
    """`reference.linear`, with ReLU fused during inference."""
    # cuBLAS's GELU is the tanh approximation, and the fused call has no gradient.
    if activation != "relu" or bias is None or residual is not None or torch.is_grad_enabled():
        return reference.linear(tokens, weight, bias, activation, residual)
    result = torch._addmm_activation(bias, tokens.flatten(0, -2), weight.T)
    return result.unflatten(0, tokens.shape[:-1])


def convolve(
    features: Tensor, weight: Tensor, bias: Tensor | None, activation: str, residual: Tensor | None
) -> Tensor:
    """`reference.convolve`, with ReLU fused during fp16 inference."""
    is_fusable = activation == "relu" and residual is None and not torch.is_grad_enabled()
    if not (is_fusable and features.dtype == torch.float16 and cudnn.is_acceptable(features)):
        return reference.convolve(features, weight, bias, activation, residual)
    maps = features.permute(0, 3, 1, 2)
    return torch.cudnn_convolution_relu(maps, weight, bias, (1, 1), (1, 1), (1, 1), 1).permute(
        0, 2, 3, 1
    )
