"""Measuring the activations of a network whose layers are unknown."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class ActivationCounter(TorchDispatchMode):
    """Counts the values that operators allocate. A value is 4 bytes, as in float32."""

    def __init__(self) -> None:
        super().__init__()
        self.peak_values = self.max_tensor_values = 0
        self._live_values: dict[int, int] = {}  # by address

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        result = operator(*arguments, **keywords or {})
        inputs, outputs = _get_tensors((arguments, keywords)), _get_tensors(result)
        input_addresses = {tensor.untyped_storage().data_ptr() for tensor in inputs}
        for storage in (tensor.untyped_storage() for tensor in outputs):
            if (address := storage.data_ptr()) not in input_addresses:
                self._live_values[address] = values = storage.nbytes() // 4
                self.max_tensor_values = max(self.max_tensor_values, values)
                weakref.finalize(storage, self._live_values.pop, address, None)
        # Libraries copy a convolution's input and output to layouts of their own.
        is_convolution = "conv" in operator.name()
        scratch = inputs[0].numel() + outputs[0].numel() if is_convolution else 0
        self.peak_values = max(self.peak_values, sum(self._live_values.values()) + scratch)
        return result


def _get_tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
