"""The residual sum and its norm in one Triton kernel, which reads each row once."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from aris_kernels.gradients import register_reference_backward
from aris_kernels.launch import Launch, check_dtype_and_device, check_shape, make_contiguous
from aris_kernels.norm import reference
from aris_kernels.selfcheck import create_noise_source, move_inputs, verify_kernel

EPSILON = tl.constexpr(reference.EPSILON)
BLOCK_ELEMENTS = 4096


@triton.jit(do_not_specialize=["row_count", "rows_per_gate"])
def norm_kernel(
    output: tl.tensor,
    total: tl.tensor,
    hidden_states: tl.tensor,
    branch: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    row_count: tl.int64,
    rows_per_gate: tl.int64,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * ROW_BLOCK + tl.arange(0, ROW_BLOCK))[:, None]
    channels = tl.arange(0, WIDTH_BLOCK)[None, :]
    offsets, mask = rows * PADDED_WIDTH + channels, (rows < row_count) & (channels < PADDED_WIDTH)
    values = tl.load(hidden_states + offsets, mask, 0.0).to(tl.float32)
    if branch is not None:
        branch_values = tl.load(branch + offsets, mask, 0.0).to(tl.float32)
        if gate is not None:
            gates = gate + rows // rows_per_gate * PADDED_WIDTH + channels
            branch_values *= tl.load(gates, mask, 0.0).to(tl.float32)
        values += branch_values
        tl.store(total + offsets, values, mask)

    channel_mask = channels < WIDTH
    mean = tl.sum(tl.where(channel_mask, values, 0.0), 1)[:, None] / WIDTH
    centered = tl.where(channel_mask, values - mean, 0.0)
    scaled = centered * tl.rsqrt(tl.sum(centered * centered, 1)[:, None] / WIDTH + EPSILON)
    result = scaled * tl.load(weight + channels, channel_mask, 0.0) + tl.load(
        bias + channels, channel_mask, 0.0
    )
    tl.store(output + offsets, result, mask)


def describe_launch(
    hidden_states: Tensor, branch: Tensor | None, gate: Tensor | None, weight: Tensor, bias: Tensor
) -> Launch:
    """The first of the launch's arguments receives the sum."""
    rows, width_block = (
        hidden_states.shape[:-1].numel(),
        triton.next_power_of_2(hidden_states.shape[-1]),
    )
    row_block = max(BLOCK_ELEMENTS // width_block, 1)
    total = None if branch is None else _allocate_output(hidden_states)
    return Launch(
        norm_kernel,
        triton.cdiv(rows, row_block),
        _allocate_output(hidden_states),
        (
            total,
            *make_contiguous(hidden_states, branch, gate, weight, bias),
            rows,
            hidden_states.shape[1:-1].numel(),
        ),
        {
            "WIDTH": len(weight),
            "PADDED_WIDTH": hidden_states.shape[-1],
            "ROW_BLOCK": row_block,
            "WIDTH_BLOCK": width_block,
            "num_warps": 4,
        },
    )


@cache
def self_check(
    device: torch.device,
    dtype: torch.dtype,
    width: int,
    padded_width: int,
    has_branch: bool,
    has_gate: bool,
) -> None:
    noise = create_noise_source(dtype)
    hidden_states, branch, gate = (
        noise(2, 19, padded_width),
        noise(2, 19, padded_width),
        noise(2, 1, padded_width),
    )
    weight, bias, optional_gate = noise(width), noise(width), gate if has_gate else None

    def run() -> Tensor:
        inputs = hidden_states, branch if has_branch else None, optional_gate, weight, bias
        launch = describe_launch(*move_inputs(inputs, device, dtype))
        normalized = launch.run()
        return torch.stack([launch.arguments[0], normalized]) if has_branch else normalized

    def compute_expected() -> Tensor:
        if has_branch:
            return torch.stack(
                reference.add_norm(hidden_states, branch, optional_gate, weight, bias)
            )
        return reference.norm(hidden_states, weight, bias)

    verify_kernel("norm", device, dtype, run, compute_expected)


def _create_checked_launch(
    hidden_states: Tensor, branch: Tensor | None, gate: Tensor | None, weight: Tensor, bias: Tensor
) -> Launch:
    check_dtype_and_device(
        hidden_states=hidden_states, branch=branch, gate=gate, weight=weight, bias=bias
    )
    padded_width = hidden_states.shape[-1]
    if weight.shape != (min(len(weight), padded_width),):
        raise ValueError(
            f"weight must be a vector of at most hidden_states.shape[-1]={padded_width} values, "
            f"got shape {tuple(weight.shape)}"
        )
    check_shape("bias", bias, weight.shape, "weight")
    check_shape("branch", branch, hidden_states.shape, "hidden_states")
    if gate is not None and (len(gate), gate[0].numel()) != (len(hidden_states), padded_width):
        raise ValueError(
            f"gate must have {len(hidden_states)} rows of {padded_width} values to match "
            f"hidden_states, got shape {tuple(gate.shape)}"
        )
    has_branch, has_gate = branch is not None, gate is not None
    self_check(
        hidden_states.device, hidden_states.dtype, len(weight), padded_width, has_branch, has_gate
    )
    return describe_launch(hidden_states, branch, gate, weight, bias)


def _allocate_output(hidden_states: Tensor, *others: Any) -> Tensor:
    return hidden_states.new_empty(hidden_states.shape)


@torch.library.custom_op("aris::norm", mutates_args=())
def norm(hidden_states: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`reference.norm`."""
    return _create_checked_launch(hidden_states, None, None, weight, bias).run()


@torch.library.custom_op("aris::add_norm", mutates_args=())
def add_norm(
    hidden_states: Tensor, branch: Tensor, gate: Tensor | None, weight: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    """`reference.add_norm`, for a branch shaped like `hidden_states`."""
    launch = _create_checked_launch(hidden_states, branch, gate, weight, bias)
    return launch.arguments[0], launch.run()


norm.register_fake(_allocate_output)
add_norm.register_fake(
    lambda hidden_states, *others: (
        _allocate_output(hidden_states),
        _allocate_output(hidden_states),
    )
)
register_reference_backward(norm, reference.norm)
register_reference_backward(add_norm, reference.add_norm)
