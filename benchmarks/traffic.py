"""The bytes and launches of one HAT block on a GPU, counted without one.

Each launch counts as reading its tensor arguments and writing its results once. Caches are ignored.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from aris_deploy.models.backbones.transformer import Block
from aris_deploy.models.network import build_network, prepare_for_inference
from aris_deploy.models.seeded import SHALLOW_RELEASED
from aris_kernels import (
    FUSED_OPS,
    Autotuner,
    Operations,
    create_autotuned_operations,
    triton_operations,
    with_block_kernels,
)
from aris_kernels.launch import Launch
from aris_kernels.window_attention.reference import Windows
from benchmarks.report import Report, Row

META = torch.device("meta")
SHAPE = 32, 48, 48, 192


class TrafficCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.launch_bytes: list[int] = []

    def record(self, values: Iterable[Any]) -> None:
        tensors = [value for value in tree_leaves(list(values)) if isinstance(value, Tensor)]
        self.launch_bytes.append(sum(tensor.nbytes for tensor in tensors))

    def record_launch(self, launch: Launch) -> Tensor:
        self.record([launch.output, *launch.arguments])
        return launch.output

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (func.is_view or "empty" in func.__name__ or "unsafe_view" in func.__name__):
            self.record([args, result])
        return result


def count_block_traffic(ops: Operations) -> list[int]:
    """Return the bytes of each launch of a block with a convolution branch, in bf16."""
    with META:
        network = prepare_for_inference(build_network(SHALLOW_RELEASED), META, torch.bfloat16, ops)
    block = next(module for module in network.modules() if isinstance(module, Block))
    hidden_states = torch.empty(SHAPE, dtype=torch.bfloat16, device=META)
    counter = TrafficCounter()
    with ExitStack() as stack:
        # Meta tensors hold no values to launch on or to check.
        stack.enter_context(patch.object(Launch, "run", lambda each: counter.record_launch(each)))
        for name in ("norm_linear", "channel_gate", "block_output"):
            stack.enter_context(patch(f"aris_kernels.{name}.kernel.self_check"))
        with torch.no_grad(), counter:
            block(hidden_states, Windows(*SHAPE[1:3], 16, 16, 0, META), ops)
    return counter.launch_bytes


def compute_rows() -> Iterator[Row]:
    for method, ops in {
        "cuBLAS and cuDNN products": create_autotuned_operations(
            Autotuner(Path(os.devnull)), FUSED_OPS
        ),
        "a kernel per operation": triton_operations(),
        "fused": with_block_kernels(triton_operations()),
    }.items():
        launch_bytes = count_block_traffic(ops)
        yield {"method": method, "launches": len(launch_bytes), "bytes": sum(launch_bytes)}


if __name__ == "__main__":
    report = Report("traffic", torch.device("cpu"))
    for row in compute_rows():
        report.add(**row)
