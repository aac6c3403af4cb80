"""Flash attention in Triton: an online softmax over blocks of keys, with no score matrix."""

import math
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from aris_kernels.attention import reference
from aris_kernels.attention.backward import attention_backward
from aris_kernels.launch import (
    MIN_DOT_SIZE,
    Config,
    Launch,
    check_dtype_and_device,
    check_shape,
    get_block_size,
    get_dot_precision,
)
from aris_kernels.selfcheck import create_noise_source, verify_kernel

MAX_HEAD_SIZE = 256


# The key count's alignment to this is a compile-time constant, and every KEY_BLOCK divides it.
MAX_KEY_BLOCK = 128


def create_config(queries: int, keys: int, num_warps: int, num_stages: int) -> Config:
    settings = {"QUERY_BLOCK": queries, "KEY_BLOCK": keys}
    return triton.Config(settings, num_warps=num_warps, num_stages=num_stages)


@cache
def get_configs(dtype: torch.dtype, head_size: int) -> dict[int, tuple[Config, ...]]:
    if dtype == torch.float32:
        config = create_config(64, 32, 4, 1) if head_size <= 96 else create_config(16, 16, 4, 1)
        return dict.fromkeys((80, 90), (config,))
    if head_size > 96:
        return dict.fromkeys((80, 90), (create_config(64, 32, 4, 2),))
    # Large blocks read the keys less often; few queries need small ones to fill the GPU.
    small = create_config(64, 64, 4, 3)
    return {80: (small, create_config(128, 64, 8, 3)), 90: (small, create_config(128, 64, 4, 3))}


@triton.jit
def _load_columns(
    rows: tl.tensor,
    row_mask: tl.tensor,
    START: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
) -> tl.tensor:
    columns = START + tl.arange(0, WIDTH)[None, :]
    return tl.load(rows[:, None] + columns, row_mask[:, None] & (columns < HEAD_SIZE), other=0.0)


@triton.jit
def update_softmax(
    logits: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Add a block of base-2 logits to an online softmax.

    Returns:
        The unnormalized probabilities, the factor that rescales earlier accumulators, and the new
        `row_max` and `row_sum`.
    """
    new_max = tl.maximum(row_max, tl.max(logits, 1))
    decay = tl.exp2(row_max - new_max)
    probabilities = tl.exp2(logits - new_max[:, None])
    return probabilities, decay, new_max, row_sum * decay + tl.sum(probabilities, 1)


@triton.jit(do_not_specialize=["heads", "query_count", "key_count"])
def attention_kernel(
    output: tl.tensor,
    log_sum_exp: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    # Triton reads an annotation of `int` as 32 bits.
    query_batch_stride: tl.int64,
    query_head_stride: tl.int64,
    query_token_stride: tl.int64,
    key_batch_stride: tl.int64,
    key_head_stride: tl.int64,
    key_token_stride: tl.int64,
    value_batch_stride: tl.int64,
    value_head_stride: tl.int64,
    value_token_stride: tl.int64,
    heads: int,
    query_count: int,
    key_count: int,
    LOG2_SCALE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    KEYS_ALIGNED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    # Block sizes are powers of two, so a head of 96 is split into MAIN = 64 and REST = 32.
    program = tl.program_id(0).to(tl.int64)
    query_blocks = tl.cdiv(query_count, QUERY_BLOCK)
    batch = program // query_blocks // heads
    head = program // query_blocks % heads
    queries = program % query_blocks * QUERY_BLOCK + tl.arange(0, QUERY_BLOCK)
    query_mask = queries < query_count

    query += batch * query_batch_stride + head * query_head_stride
    query_rows = query + queries * query_token_stride
    query_main = _load_columns(query_rows, query_mask, 0, MAIN, HEAD_SIZE)
    accumulator_main = tl.zeros((QUERY_BLOCK, MAIN), tl.float32)
    if REST > 0:
        query_rest = _load_columns(query_rows, query_mask, MAIN, REST, HEAD_SIZE)
        accumulator_rest = tl.zeros((QUERY_BLOCK, REST), tl.float32)
    key += batch * key_batch_stride + head * key_head_stride
    value += batch * value_batch_stride + head * value_head_stride

    row_max = tl.full((QUERY_BLOCK,), float("-inf"), tl.float32)
    row_sum = tl.zeros((QUERY_BLOCK,), tl.float32)
    for first_key in range(0, key_count, KEY_BLOCK):
        keys = (first_key + tl.arange(0, KEY_BLOCK)).to(tl.int64)
        key_mask = tl.full((KEY_BLOCK,), 1, tl.int1) if KEYS_ALIGNED else keys < key_count
        key_rows = key + keys * key_token_stride
        key_main = _load_columns(key_rows, key_mask, 0, MAIN, HEAD_SIZE)
        logits = tl.dot(query_main, tl.trans(key_main), input_precision=PRECISION)
        if REST > 0:
            key_rest = _load_columns(key_rows, key_mask, MAIN, REST, HEAD_SIZE)
            logits = tl.dot(query_rest, tl.trans(key_rest), logits, input_precision=PRECISION)
        logits = tl.where(key_mask[None, :], logits * LOG2_SCALE, float("-inf"))

        probabilities, decay, row_max, row_sum = update_softmax(logits, row_max, row_sum)
        probabilities = probabilities.to(query_main.dtype)
        value_rows = value + keys * value_token_stride
        value_main = _load_columns(value_rows, key_mask, 0, MAIN, HEAD_SIZE)
        accumulator_main *= decay[:, None]
        accumulator_main = tl.dot(
            probabilities, value_main, accumulator_main, input_precision=PRECISION
        )
        if REST > 0:
            value_rest = _load_columns(value_rows, key_mask, MAIN, REST, HEAD_SIZE)
            accumulator_rest *= decay[:, None]
            accumulator_rest = tl.dot(
                probabilities, value_rest, accumulator_rest, input_precision=PRECISION
            )

    log_sum_exp_pointers = log_sum_exp + (batch * heads + head) * query_count + queries
    tl.store(log_sum_exp_pointers, row_max + tl.log2(row_sum), query_mask)
    output_rows = output + (((batch * query_count + queries) * heads + head) * HEAD_SIZE)[:, None]
    main = tl.arange(0, MAIN)[None, :]
    main_mask = query_mask[:, None] & (main < HEAD_SIZE)
    tl.store(output_rows + main, accumulator_main / row_sum[:, None], main_mask)
    if REST > 0:
        rest = MAIN + tl.arange(0, REST)[None, :]
        rest_mask = query_mask[:, None] & (rest < HEAD_SIZE)
        tl.store(output_rows + rest, accumulator_rest / row_sum[:, None], rest_mask)


def _allocate_outputs(query: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
    """Tokens precede heads in memory, so that concatenating the heads needs no copy."""
    batch, heads, count, head_size = query.shape
    result = query.new_empty(batch, count, heads, head_size).transpose(1, 2)
    return result, query.new_empty(batch, heads, count, dtype=torch.float32)


def describe_launch(query: Tensor, key: Tensor, value: Tensor) -> Launch:
    """The launch's first argument receives each row's base-2 log-sum-exp, for the backward pass."""
    result, log_sum_exp = _allocate_outputs(query)
    inputs = [
        tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in (query, key, value)
    ]
    batch, heads, query_count, head_size = query.shape
    main = max(1 << (head_size.bit_length() - 1), MIN_DOT_SIZE)
    rest = get_block_size(head_size - main) if head_size > main else 0
    strides = [stride for tensor in inputs for stride in tensor.stride()[:3]]
    return Launch(
        attention_kernel,
        lambda settings: batch * heads * triton.cdiv(query_count, settings["QUERY_BLOCK"]),
        result,
        (log_sum_exp, *inputs, *strides, heads, query_count, key.shape[2]),
        {
            "LOG2_SCALE": math.log2(math.e) * head_size**-0.5,
            "HEAD_SIZE": head_size,
            "MAIN": main,
            "REST": rest,
            "KEYS_ALIGNED": key.shape[2] % MAX_KEY_BLOCK == 0,
            "PRECISION": get_dot_precision(query.dtype),
        },
        get_configs(query.dtype, head_size),
    )


@cache
def self_check(
    device: torch.device, dtype: torch.dtype, head_size: int, keys_aligned: bool, config: Config
) -> None:
    noise = create_noise_source(dtype)
    key_count = 2 * MAX_KEY_BLOCK - (0 if keys_aligned else 27)
    # Large logits make the result sensitive to a single missing or misindexed key.
    query = noise(2, 2, config.kwargs["QUERY_BLOCK"] + 3, head_size, gain=4)
    inputs = query, noise(2, 2, key_count, head_size), noise(2, 2, key_count, head_size)

    def run() -> Tensor:
        query, key, value = (tensor.to(device, dtype) for tensor in inputs)
        return describe_launch(query, key, value).with_config(config).run()

    verify_kernel("attention", device, dtype, run, lambda: reference.attention(*inputs))


@torch.library.custom_op("aris::attention", mutates_args=())
def _attention(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    check_dtype_and_device(query=query, key=key, value=value)
    batch, heads, _, head_size = query.shape
    check_shape("key", key, (batch, heads, key.shape[2], head_size), "query")
    check_shape("value", value, key.shape, "key")
    if not 0 < head_size <= MAX_HEAD_SIZE:
        raise ValueError(f"query's head size must be 1 to {MAX_HEAD_SIZE}, got {head_size}")
    if not key.shape[2]:
        raise ValueError(f"key must have at least 1 token, got shape {tuple(key.shape)}")
    launch = describe_launch(query, key, value)
    for config in launch.get_active_configs():
        self_check(query.device, query.dtype, head_size, launch.settings["KEYS_ALIGNED"], config)
    return launch.run(), launch.arguments[0]


def _setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs, *output)


def _backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value, result, log_sum_exp = ctx.saved_tensors
    return attention_backward(query, key, value, result, gradient, log_sum_exp)


_attention.register_fake(_allocate_outputs)
_attention.register_autograd(_backward, setup_context=_setup_context)


def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """`reference.attention`, without a bias."""
    return _attention(query, key, value)[0]
