"""The PyTorch reference for attention."""

from torch import Tensor


def attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute softmax(query @ key.T / sqrt(head size) + bias) @ value.

    Args:
        query: (batch, heads, queries, head size).
        key: (batch, heads, keys, head size).
        value: Shaped like `key`.
        bias: Broadcasts to (batch, heads, queries, keys).

    Returns:
        (batch, heads, queries, head size).
    """
    logits = (query * query.shape[-1] ** -0.5) @ key.transpose(-2, -1)
    if bias is not None:
        logits = logits + bias
    return logits.softmax(-1) @ value
