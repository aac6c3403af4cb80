"""Gradients for the kernels that have no backward kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def register_reference_backward(operator: Any, reference: Callable[..., Any]) -> None:
    """Register a backward pass for the custom op `operator` that differentiates `reference`.

    `reference` takes the same flat arguments as `operator`, and is recomputed in the backward pass.
    """

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.constants = [None if isinstance(value, Tensor) else value for value in inputs]
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in inputs))

    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
        inputs = [constant if tensor is None else tensor for tensor, constant in pairs]

        def run_reference(primals: dict[int, Tensor]) -> tuple[Tensor, ...]:
            result = reference(*(primals.get(index, value) for index, value in enumerate(inputs)))
            return result if isinstance(result, tuple) else (result,)

        needed_indices = [
            index for index, is_needed in enumerate(ctx.needs_input_grad) if is_needed
        ]
        (input_gradients,) = torch.func.vjp(
            run_reference, {index: inputs[index] for index in needed_indices}
        )[1](gradients)
        return tuple(input_gradients.get(index) for index in range(len(inputs)))

    operator.register_autograd(backward, setup_context=setup_context)
