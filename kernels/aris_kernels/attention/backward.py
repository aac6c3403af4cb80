"""Flash attention's backward pass: scores are recomputed block by block, and never stored.

One kernel sums over keys for the queries' gradient, and one over queries for the keys' and values',
so neither needs atomic additions and the result is deterministic.
"""

import math
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from aris_kernels.attention import reference
from aris_kernels.launch import (
    Launch,
    check_dtype_and_device,
    get_block_size,
    get_dot_precision,
    make_contiguous,
)
from aris_kernels.selfcheck import create_noise_source, move_inputs, verify_kernel

LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _index_block(
    head: tl.tensor,
    first: int,
    count: int,
    HEAD_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return a token block's row indices and mask, then its element offsets and mask."""
    tokens, lanes = (first + tl.arange(0, BLOCK))[:, None], tl.arange(0, HEAD_BLOCK)[None, :]
    rows, row_mask = head * count + tokens, tokens < count
    return rows, row_mask, rows * HEAD_SIZE + lanes, row_mask & (lanes < HEAD_SIZE)


@triton.jit
def _compute_softmax_gradient(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    gradient: tl.tensor,
    log_sum_exp: tl.tensor,
    delta: tl.tensor,
    mask: tl.tensor,
    SCALE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the probabilities, and the loss's gradient with respect to `query @ key.T`."""
    logits = tl.dot(query, tl.trans(key), input_precision=PRECISION) * (SCALE * LOG2_E)
    probabilities = tl.exp2(tl.where(mask, logits - log_sum_exp, float("-inf")))
    score_gradients = (
        probabilities
        * (tl.dot(gradient, tl.trans(value), input_precision=PRECISION) - delta)
        * SCALE
    )
    return probabilities.to(query.dtype), score_gradients.to(query.dtype)


@triton.jit(do_not_specialize=["query_count", "key_count"])
def attention_backward_kernel(
    output: tl.tensor,
    value_output: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    gradient: tl.tensor,
    log_sum_exp: tl.tensor,
    delta: tl.tensor,
    query_count: int,
    key_count: int,
    HEAD_SIZE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    # A program handles a query block and loops over keys; with `value_output`, the reverse.
    outer_count = query_count if value_output is None else key_count
    inner_count = key_count if value_output is None else query_count
    block_count = tl.cdiv(outer_count, BLOCK)
    head, outer_start = (
        (tl.program_id(0) // block_count).to(tl.int64),
        tl.program_id(0) % block_count * BLOCK,
    )

    accumulator = tl.zeros((BLOCK, HEAD_BLOCK), tl.float32)
    value_accumulator = tl.zeros((BLOCK, HEAD_BLOCK), tl.float32)
    for inner_start in range(0, inner_count, BLOCK):
        first_query = outer_start if value_output is None else inner_start
        first_key = inner_start if value_output is None else outer_start
        rows, row_mask, offsets, mask = _index_block(
            head, first_query, query_count, HEAD_SIZE, BLOCK, HEAD_BLOCK
        )
        queries = tl.load(query + offsets, mask, 0.0)
        gradients = tl.load(gradient + offsets, mask, 0.0)
        _, key_row_mask, key_offsets, key_mask = _index_block(
            head, first_key, key_count, HEAD_SIZE, BLOCK, HEAD_BLOCK
        )
        keys = tl.load(key + key_offsets, key_mask, 0.0)
        probabilities, score_gradients = _compute_softmax_gradient(
            queries,
            keys,
            tl.load(value + key_offsets, key_mask, 0.0),
            gradients,
            tl.load(log_sum_exp + rows, row_mask, 0.0),
            tl.load(delta + rows, row_mask, 0.0),
            row_mask & tl.trans(key_row_mask),
            HEAD_SIZE**-0.5,
            PRECISION,
        )
        if value_output is None:
            accumulator = tl.dot(score_gradients, keys, accumulator, input_precision=PRECISION)
        else:
            accumulator = tl.dot(
                tl.trans(score_gradients), queries, accumulator, input_precision=PRECISION
            )
            value_accumulator = tl.dot(
                tl.trans(probabilities), gradients, value_accumulator, input_precision=PRECISION
            )

    _, _, output_offsets, output_mask = _index_block(
        head, outer_start, outer_count, HEAD_SIZE, BLOCK, HEAD_BLOCK
    )
    tl.store(output + output_offsets, accumulator, output_mask)
    if value_output is not None:
        tl.store(value_output + output_offsets, value_accumulator, output_mask)


def describe_launches(
    query: Tensor, key: Tensor, value: Tensor, result: Tensor, gradient: Tensor, log_sum_exp: Tensor
) -> tuple[Launch, Launch]:
    """Return the query and key launches. The latter's first argument is the value gradient."""
    batch, heads, query_count, head_size = query.shape
    head_block = get_block_size(head_size)
    # Four blocks of inputs and their transposes must fit 99 KiB.
    block = max(min(32768 // query.itemsize**2 // head_block, 64), 16)
    delta = (result.float() * gradient).sum(-1)
    inputs = (
        *make_contiguous(query, key, value, gradient, log_sum_exp, delta),
        query_count,
        key.shape[2],
    )
    settings = {
        "HEAD_SIZE": head_size,
        "HEAD_BLOCK": head_block,
        "BLOCK": block,
        "PRECISION": get_dot_precision(query.dtype),
        "num_warps": 8 if head_block > 64 else 4,
        "num_stages": 1,
    }

    def create_launch(source: Tensor, value_output: Tensor | None) -> Launch:
        programs = batch * heads * triton.cdiv(source.shape[2], block)
        output = source.new_empty(source.shape)
        return Launch(
            attention_backward_kernel, programs, output, (value_output, *inputs), settings
        )

    return create_launch(query, None), create_launch(key, value.new_empty(value.shape))


def _run_launches(*inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    query_launch, key_launch = describe_launches(*inputs)
    return query_launch.run(), key_launch.run(), key_launch.arguments[0]


@cache
def self_check(device: torch.device, dtype: torch.dtype, head_size: int) -> None:
    noise = create_noise_source(dtype)
    query, key, value, gradient = (noise(1, 2, count, head_size) for count in (67, 70, 70, 67))
    result = reference.attention(query, key, value)
    logits = query @ key.mT * head_size**-0.5

    def run() -> Tensor:
        inputs = move_inputs((query, key, value, result, gradient), device, dtype)
        return torch.cat(
            _run_launches(*inputs, (logits.logsumexp(-1) * LOG2_E.value).to(device)), 2
        )

    def compute_expected() -> Tensor:
        # Computed explicitly, since autograd is disabled inside a custom op.
        probabilities = logits.softmax(-1)
        delta = (result * gradient).sum(-1, keepdim=True)
        score_gradients = probabilities * (gradient @ value.mT - delta) * head_size**-0.5
        return torch.cat(
            [score_gradients @ key, score_gradients.mT @ query, probabilities.mT @ gradient], 2
        )

    verify_kernel("attention_backward", device, dtype, run, compute_expected)


@torch.library.custom_op("aris::attention_backward", mutates_args=())
def attention_backward(
    query: Tensor, key: Tensor, value: Tensor, result: Tensor, gradient: Tensor, log_sum_exp: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `query`, `key` and `value`, each with its input's shape.

    Args:
        query: (batch, heads, queries, head size).
        key: (batch, heads, keys, head size).
        value: Shaped like `key`.
        result: The forward pass's output, shaped like `query`.
        gradient: The gradient of `result`.
        log_sum_exp: (batch, heads, queries) in float32 and base 2, from the forward pass.
    """
    check_dtype_and_device(query=query, key=key, value=value, result=result, gradient=gradient)
    self_check(query.device, query.dtype, query.shape[-1])
    return _run_launches(query, key, value, result, gradient, log_sum_exp)


@attention_backward.register_fake
def _allocate_gradients(
    query: Tensor, key: Tensor, value: Tensor, *others: Any
) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in (query, key, value))
