"""The global plugin, as released: every query attends to the whole tile and to all queries."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from aris_deploy.core.geometry import Region, split_range, to_slice
from aris_deploy.models.families.global_.config import GlobalConfig
from aris_deploy.models.layers import FeedForward, LayerNorm, Linear
from aris_kernels import Operations

# Keys, then values.
KeyValue = tuple[Tensor, ...]


class GridConstants(NamedTuple):
    """The decoder's values that depend only on the grid size."""

    queries: Tensor  # (1, grid, grid, width), after the first self-attention
    key_offsets: Tensor  # the positional encoding's term in every layer's cross-attention keys


def map_chunks(
    function: Callable[[Tensor], Tensor], tokens: Tensor, chunk: int | None, in_place: bool = False
) -> Tensor:
    """Apply a function that treats each token on its own, `chunk` tokens at a time.

    `in_place` allows the result to overwrite `tokens` when no gradient needs them.
    """
    token_count = tokens.shape[1]
    if chunk is None or token_count <= chunk:
        return function(tokens)
    result = tokens if in_place and not torch.is_grad_enabled() else None
    for token_slice in map(to_slice, split_range(range(token_count), chunk)):
        mapped = function(tokens[:, token_slice])
        if result is None:
            result = mapped.new_empty(len(mapped), token_count, mapped.shape[-1])
        result[:, token_slice] = mapped
        del mapped
    assert result is not None
    return result


def split_key_value(packed: Tensor) -> KeyValue:
    width = packed.shape[-1] // 2
    return packed[..., :width], packed[..., width:]


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.to_queries = Linear(width, width, bias=False)
        self.output = Linear(width, width, bias=False)

    def forward(self, tokens: Tensor, key_value: KeyValue, ops: Operations) -> Tensor:
        """Attend to `key_value`. Tokens with a batch size of 1 are broadcast."""
        queries = self.to_queries(tokens, ops).expand(key_value[0].shape[0], -1, -1)
        by_head = (
            tensor.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for tensor in (queries, *key_value)
        )
        return self.output(ops.attention(*by_head).transpose(1, 2).flatten(2), ops)


class Layer(nn.Module):
    """Pre-norm self-attention, cross-attention in the decoder, and a feed-forward step."""

    def __init__(self, config: GlobalConfig, width: int, is_decoder: bool) -> None:
        super().__init__()
        self.self_norm = LayerNorm(width)
        self.to_context = Linear(width, 2 * width, bias=False)
        self.self_attention = Attention(width, config.heads)
        if is_decoder:
            self.cross_norm = LayerNorm(width)
            self.cross_attention = Attention(width, config.heads)
        self.feed_forward_norm = LayerNorm(width)
        self.feed_forward = FeedForward(width, config.feed_forward, "relu")

    def compute_key_value(
        self, tokens: Tensor, ops: Operations, chunk: int | None = None
    ) -> KeyValue:
        """Return the self-attention keys and values of all tokens, which makes chunking exact."""
        return split_key_value(
            map_chunks(
                lambda token_chunk: self.to_context(self.self_norm(token_chunk, ops), ops),
                tokens,
                chunk,
            )
        )

    def attend_to_self(self, tokens: Tensor, self_key_value: KeyValue, ops: Operations) -> Tensor:
        return self.self_attention(self.self_norm(tokens, ops), self_key_value, ops)

    def forward(
        self,
        tokens: Tensor,
        self_key_value: KeyValue | None,
        tile: KeyValue | None,
        ops: Operations,
    ) -> Tensor:
        """Run the layer. If `self_key_value` is None, `tokens` already include self-attention."""
        norm = self.feed_forward_norm if tile is None else self.cross_norm
        if self_key_value is None:
            normalized = norm(tokens, ops)
        else:
            tokens, normalized = norm.add_and_normalize(
                tokens, self.attend_to_self(tokens, self_key_value, ops), ops
            )
        if tile is not None:
            attended = self.cross_attention(normalized, tile, ops)
            tokens, normalized = self.feed_forward_norm.add_and_normalize(
                tokens.expand_as(attended), attended, ops
            )
        return self.feed_forward(normalized, ops, residual=tokens)


class GlobalPlugin(nn.Module):
    def __init__(self, config: GlobalConfig, channels: int) -> None:
        super().__init__()
        self.patch = config.patch
        self.tile_grid = config.tile // config.patch
        self.width = width = channels * config.patch**2
        self.embedding = Linear(width, width)
        self.positions = nn.Parameter(torch.zeros(self.tile_grid**2, width))
        self.encoder = nn.ModuleList(
            Layer(config, width, is_decoder=False) for _ in range(config.encoder_layers)
        )
        # The cross-attention keys of all layers, then their values, in one matmul.
        self.to_contexts = Linear(width, 2 * config.decoder_layers * width, bias=False)
        self.decoder = nn.ModuleList(
            Layer(config, width, is_decoder=True) for _ in range(config.decoder_layers)
        )
        self.head = FeedForward(width, config.feed_forward, "relu")

    def encode(self, features: Tensor, ops: Operations) -> Tensor:
        """Return (batch, patches, width) tokens, with values ordered (channel, row, column)."""
        grid_size, patch = self.tile_grid, self.patch
        patches = features.reshape(-1, grid_size, patch, grid_size, patch, features.shape[-1])
        tokens = patches.permute(0, 1, 3, 5, 2, 4).reshape(-1, grid_size**2, self.width)
        tokens = self.embedding(tokens, ops, residual=tokens + self.positions)
        for layer in self.encoder:
            assert isinstance(layer, Layer)
            tokens = layer(tokens, layer.compute_key_value(tokens, ops), None, ops)
        return tokens

    def compute_constants(
        self, grid_size: int, ops: Operations, chunk: int | None = None
    ) -> GridConstants:
        def encode_grid(size: int) -> Tensor:
            positions = self.positions
            return ops.fourier_codes(size, self.width // 4, positions.dtype, positions.device)[None]

        layer, queries = self.decoder[0], encode_grid(grid_size)
        assert isinstance(layer, Layer)
        self_key_value = layer.compute_key_value(queries, ops, chunk)
        queries = map_chunks(
            lambda token_chunk: (
                token_chunk + layer.attend_to_self(token_chunk, self_key_value, ops)
            ),
            queries,
            chunk,
            in_place=True,
        )
        key_offsets, _ = split_key_value(self.to_contexts(encode_grid(self.tile_grid), ops))
        key_offsets = key_offsets.contiguous()
        return GridConstants(queries.reshape(1, grid_size, grid_size, self.width), key_offsets)

    def decode(
        self,
        tile: Tensor,
        constants: GridConstants,
        ops: Operations,
        chunk: int | None = None,
        region: Region | None = None,
    ) -> Tensor:
        """Return (batch, rows, columns, width) tokens for the queries in `region` (default: all).

        No layer attends to the last layer's output, so that layer decodes only `region`.
        """
        keys, values = split_key_value(self.to_contexts(tile, ops))
        keys = keys + constants.key_offsets
        shape, queries = constants.queries.shape[1:3], constants.queries.flatten(1, 2)
        for index, layer in enumerate(self.decoder):
            assert isinstance(layer, Layer)
            self_key_value = layer.compute_key_value(queries, ops, chunk) if index else None
            if region and layer is self.decoder[-1]:
                selected = queries.unflatten(1, shape)[:, to_slice(region[0]), to_slice(region[1])]
                shape, queries = selected.shape[1:3], selected.flatten(1, 2)
                del selected
            channels = slice(index * self.width, (index + 1) * self.width)
            run_layer = partial(
                layer,
                self_key_value=self_key_value,
                tile=(keys[..., channels], values[..., channels]),
                ops=ops,
            )
            queries = map_chunks(run_layer, queries, chunk, in_place=index > 0)
            del self_key_value, run_layer
        queries = map_chunks(
            lambda token_chunk: self.head(token_chunk, ops, token_chunk),
            queries,
            chunk,
            in_place=True,
        )
        return queries.reshape(-1, *shape, self.width)
