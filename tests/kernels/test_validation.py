"""Argument validation in the custom ops."""

import pytest
import torch

from aris_kernels import triton_operations
from support import DEVICE, needs_triton


@needs_triton
@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("attention", [(1, 1, 4, 16), (1, 2, 4, 16), (1, 2, 4, 16)], "key must have shape"),
        ("attention", [(1, 1, 1, 257)] * 3, "head size must be 1 to 256, got 257"),
        ("linear", [(4, 16), (8, 15), None, "none", None], r"weight must .* got \(8, 15\)"),
        ("linear", [(4, 16), (8, 16), None, "tanh", None], "activation must .* got 'tanh'"),
        ("linear", [(4, 16), (8, 16), (7,), "none", None], r"bias must have shape \(8,\)"),
        ("norm", [(2, 8), (9,), (9,)], r"weight must .* got shape \(9,\)"),
        ("norm", [(2, 8), (8,), (7,)], r"bias must have shape \(8,\)"),
        ("add_norm", [(2, 8), (1, 8), None, (8,), (8,)], r"branch must have shape \(2, 8\)"),
        ("add_norm", [(2, 8), (2, 8), (1, 8), (8,), (8,)], "gate must have 2 rows of 8"),
        ("fold", [(1, 1, 1, 20), (1, 2, 2, 4), 0, 0, 2], "square multiple .* got 20"),
        ("fold", [(1, 1, 1, 16), (1, 2, 3, 4), 0, 0, 2], "features must have shape"),
        ("fold", [(1, 1, 1, 16), (1, 2, 2, 4), -1, 0, 2], "top must be 0 to 0 .* got -1"),
        ("fold", [(1, 1, 1, 16), (1, 2, 2, 4), 0, 2, 3], "left must be 0 to 1 .* got 2"),
        ("window_attention", [(1, 2, 2, 3), (1, 4, 4), 2, 2, 2], "shift must .* got 2"),
        ("window_attention", [(1, 2, 2, 3), (1, 4, 1), 2, 1, 0], "key_window_size must .* got 1"),
        ("window_attention", [(1, 2, 2, 3), (1, 4, 5), 2, 2, 0], "bias must have shape"),
        ("window_attention", [(1, 2, 3, 3), (1, 4, 4), 2, 2, 0], "width must .* of 2, got 3"),
        ("add_cubic", [(1, 3, 2, 2), (1, 3, 1, 1), (2,), (3,), (2,), (2,)], "row_fraction must"),
        ("add_cubic", [(1, 3, 2, 3), (1, 3, 1, 1), (2,), (2,), (2,), (2,)], "detail must have"),
        ("fourier_codes", [2, 0, torch.float32, DEVICE], "bands must be at least 1, got 0"),
    ],
)
def test_custom_op_with_invalid_argument_names_it(name, arguments, message):
    triton_operations()  # registers the ops
    # Each tuple is the shape of a tensor.
    inputs = [
        torch.ones(argument, device=DEVICE) if isinstance(argument, tuple) else argument
        for argument in arguments
    ]
    with pytest.raises(ValueError, match=message):
        getattr(torch.ops.aris, name)(*inputs)
