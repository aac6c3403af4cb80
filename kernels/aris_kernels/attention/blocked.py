"""Attention for CPU inference: matmuls on blocks of scores that fit the cache.

Softmax subtracts each row's maximum only to avoid overflow, and that costs more than the matmuls.
float32 and bf16 rarely need it, so it is omitted, and SDPA recomputes a call that did need it.
"""

import math
from itertools import product

import torch
from torch import Tensor

from aris_kernels.attention import fused

LOG2_E = math.log2(math.e)
BLOCK_BYTES = 4 << 20
# Each block repacks the keys and values. Fewer queries would not amortize that.
MIN_QUERIES = 128
# With row sums in this range, no significant term has overflowed or underflowed.
SAFE_ROW_SUM_RANGE = (2.0**-90, 2.0**90)


def attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
    """`reference.attention`, without gradients."""
    batch, heads, query_count, head_size = query.shape
    key_count = key.shape[2]
    block_rows = max(BLOCK_BYTES // (key_count * query.itemsize), MIN_QUERIES)
    steps = (
        _compute_balanced_step(batch, block_rows // query_count // heads),
        _compute_balanced_step(heads, block_rows // query_count),
    )
    query_step = _compute_balanced_step(query_count, block_rows)
    result = query.new_empty(batch, query_count, heads, head_size).transpose(1, 2)
    row_sums = query.new_empty(batch, heads, query_count, 1)
    scratch = query.new_empty(math.prod(steps) * query_step * key_count)

    for first_batch, first_head in product(range(0, batch, steps[0]), range(0, heads, steps[1])):
        group = slice(first_batch, first_batch + steps[0]), slice(first_head, first_head + steps[1])
        keys, values = (tensor[group].flatten(0, 1).contiguous() for tensor in (key, value))
        for start in range(0, query_count, query_step):
            block = (*group, slice(start, start + query_step))
            queries = query[block]
            scores = scratch[: queries.shape[:3].numel() * key_count].view(*queries.shape[:3], -1)
            if bias is not None:
                scores.copy_(bias.expand(batch, heads, query_count, key_count)[block])
            logits = scores.flatten(0, 1).baddbmm_(
                queries.flatten(0, 1),
                keys.mT,
                beta=0 if bias is None else LOG2_E,
                alpha=LOG2_E * head_size**-0.5,
            )
            weighted_values = torch.bmm(logits.exp2_(), values).view(queries.shape)
            row_sums[block] = sums = scores.sum(-1, keepdim=True)
            torch.div(weighted_values, sums, out=result[block])
        del keys, values

    min_sum, max_sum = row_sums.aminmax()
    if SAFE_ROW_SUM_RANGE[0] < min_sum.item() and max_sum.item() < SAFE_ROW_SUM_RANGE[1]:
        return result
    return fused.attention(query, key, value, bias)


def _compute_balanced_step(length: int, max_step: int) -> int:
    """Return the step that splits `length` most evenly into the fewest parts within `max_step`."""
    return math.ceil(length / math.ceil(length / max(max_step, 1)))
