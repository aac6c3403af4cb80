"""The PyTorch reference for matmuls and convolutions."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

LEAKY_SLOPE = 0.01
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda values: values,
    "relu": torch.relu_,
    "gelu": F.gelu,
    "leaky_relu": lambda values: F.leaky_relu(values, LEAKY_SLOPE),
}


def linear(
    tokens: Tensor, weight: Tensor, bias: Tensor | None, activation: str, residual: Tensor | None
) -> Tensor:
    """Compute `activation(tokens @ weight.T + bias) + residual`.

    Args:
        tokens: (..., inputs).
        weight: (outputs, inputs).
        bias: (outputs,), or None.
        activation: A key of `ACTIVATIONS`.
        residual: Shaped like the result, or None.

    Returns:
        (..., outputs).
    """
    return apply_epilogue(F.linear(tokens, weight, bias), activation, residual)


def convolve(
    features: Tensor, weight: Tensor, bias: Tensor | None, activation: str, residual: Tensor | None
) -> Tensor:
    """Compute a zero-padded 3x3 convolution, with the epilogue of `linear`.

    Args:
        features: (batch, height, width, inputs).
        weight: (outputs, inputs, 3, 3).
        bias: As in `linear`, like `activation` and `residual`.

    Returns:
        (batch, height, width, outputs).
    """
    output = F.conv2d(features.permute(0, 3, 1, 2), weight, bias, padding=1)
    return apply_epilogue(output.permute(0, 2, 3, 1), activation, residual)


def convolve_by_matmuls(
    features: Tensor, weight: Tensor, bias: Tensor | None, activation: str, residual: Tensor | None
) -> Tensor:
    """`convolve` as nine matmuls, which need no workspace."""
    batch_size, height, width, inputs = features.shape
    pitch = width + 2
    # In the flattened image, a tap is a constant offset.
    source = F.pad(features, (0, 0, 1, 1, 1, 1)).reshape(-1, inputs)
    output = source.new_zeros(len(source), len(weight))
    length = len(source) - 2 * pitch - 2
    for tap, matrix in enumerate(weight.permute(2, 3, 1, 0).flatten(0, 1).contiguous()):
        output[:length].addmm_(source.narrow(0, tap // 3 * pitch + tap % 3, length), matrix)
    del source
    output = output.view(batch_size, height + 2, pitch, -1)[:, :height, :width].contiguous()
    return apply_epilogue(output if bias is None else output.add_(bias), activation, residual)


def apply_epilogue(output: Tensor, activation: str, residual: Tensor | None) -> Tensor:
    """Return `activation(output) + residual`. May overwrite `output`."""
    result = ACTIVATIONS[activation](output)
    if residual is None:
        return result
    # ReLU's gradient needs its result.
    return result + residual if activation == "relu" else result.add_(residual)
