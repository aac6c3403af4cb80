"""The PyTorch reference for window attention."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from aris_kernels.attention.reference import attention

# HAT and SwinIR were trained with this finite penalty, not with minus infinity.
MASKED_LOGIT = -100.0


@dataclass(frozen=True)
class Windows:
    """A feature map's window partition. Its index tables are built lazily and cached."""

    height: int
    width: int
    window_size: int
    key_window_size: int  # of the zero-padded square of keys that is centered on a window
    shift: int  # the cyclic shift of the windows, in pixels
    device: torch.device = field(repr=False)

    @cached_property
    def query_pixels(self) -> Tensor:
        """The flat pixel index of each token of each window."""
        return self._compute_pixel_indices(self.window_size)

    @cached_property
    def key_pixels(self) -> Tensor:
        """As `query_pixels`, for keys. Out-of-bounds pixels have the index `height * width`."""
        return self._compute_pixel_indices(self.key_window_size)

    @cached_property
    def pixel_tokens(self) -> Tensor:
        """The inverse of `query_pixels`."""
        size = self.window_size
        y, x = (
            (torch.arange(length, device=self.device) + length - self.shift) % length
            for length in (self.height, self.width)
        )
        row_offsets = y // size * (self.width * size) + y % size * size
        return (row_offsets[:, None] + x // size * size**2 + x % size).flatten()

    @cached_property
    def mask(self) -> Tensor:
        """(windows, queries, keys) logit offsets that mask pairs adjacent only by wrapping."""
        y, x = self._compute_coordinates(self.window_size)
        regions = 2 * (y >= self.height - self.shift).int() + (x >= self.width - self.shift).int()
        regions = regions.reshape(-1, self.window_size**2)
        return torch.where(regions[:, :, None] == regions[:, None, :], 0.0, MASKED_LOGIT)

    @cached_property
    def relative_position_index(self) -> Tensor:
        """For each query and key of a window, the row of a position bias table."""
        span = self.window_size + self.key_window_size - 1
        keys, queries = (
            torch.arange(length, device=self.device)
            for length in (self.key_window_size, self.window_size)
        )
        distance = keys[None, :] - queries[:, None]
        if self.key_window_size == self.window_size:
            per_axis = self.window_size - 1 - distance
        else:
            per_axis = distance + self.window_size - self.key_window_size + 1
        index = per_axis[:, None, :, None] * span + per_axis[None, :, None, :]
        # HAT's offset for overlapping windows makes some rows negative: they count from the end.
        return (index.reshape(self.window_size**2, self.key_window_size**2) + span**2) % span**2

    def _compute_coordinates(self, size: int) -> tuple[Tensor, Tensor]:
        """Return rows and columns before the shift, by (window row, window column, row, column)."""
        offsets = torch.arange(size, device=self.device) - (size - self.window_size) // 2
        y, x = (
            torch.arange(length // self.window_size, device=self.device)[:, None] * self.window_size
            + offsets
            for length in (self.height, self.width)
        )
        return y[:, None, :, None], x[None, :, None, :]

    def _compute_pixel_indices(self, size: int) -> Tensor:
        (y, x), height, width = self._compute_coordinates(size), self.height, self.width
        in_bounds = (y >= 0) & (y < height) & ((x >= 0) & (x < width))
        pixels = (y + self.shift) % height * width + (x + self.shift) % width
        return torch.where(in_bounds, pixels, height * width).flatten()


def count_heads(bias: Tensor) -> int:
    return bias.shape[1] if bias.ndim == 2 else bias.shape[0]


def expand_bias(table: Tensor, windows: Windows) -> Tensor:
    """Return a (distances, heads) position bias as (heads, queries, keys)."""
    index = windows.relative_position_index
    return table.T.index_select(1, index.flatten()).reshape(-1, *index.shape)


def window_attention(
    packed: Tensor,
    bias: Tensor,
    windows: Windows,
    attention_function: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor] = attention,
) -> Tensor:
    """Compute attention within each window.

    Args:
        packed: (batch, height, width, 3 * channels): concatenated queries, keys and values.
        bias: Added to every window's logits. A table for `expand_bias`, or its result.
        windows: The partition of the feature map.
        attention_function: An implementation of `attention.reference.attention`.

    Returns:
        (batch, height, width, channels).
    """
    batch, height, width, _ = packed.shape
    bias = expand_bias(bias, windows) if bias.ndim == 2 else bias
    heads, query_count, key_count = bias.shape
    pixels, channels = packed.flatten(1, 2), packed.shape[-1] // 3

    def partition(source: Tensor, index: Tensor, count: int) -> tuple[Tensor, ...]:
        shape = (-1, count, source.shape[-1] // channels, heads, channels // heads)
        gathered = source.index_select(1, index).reshape(shape)
        return gathered.permute(2, 0, 3, 1, 4).contiguous().unbind()

    if key_count == query_count:
        query, key, value = partition(pixels, windows.query_pixels, query_count)
    else:
        (query,) = partition(pixels[..., :channels], windows.query_pixels, query_count)
        padded = F.pad(pixels[..., channels:], (0, 0, 0, 1))
        key, value = partition(padded, windows.key_pixels, key_count)

    if windows.shift:
        # Each window has its own mask. With windows counted as heads, one bias serves a batch.
        bias = (bias + windows.mask.to(bias.dtype)[:, None]).flatten(0, 1)
        query, key, value = (
            tensor.reshape(batch, -1, *tensor.shape[2:]) for tensor in (query, key, value)
        )
    attended = attention_function(query, key, value, bias[None])
    tokens = attended.reshape(-1, heads, query_count, channels // heads).transpose(1, 2)
    tokens = tokens.reshape(batch, height * width, channels)
    return tokens.index_select(1, windows.pixel_tokens).reshape(batch, height, width, channels)
