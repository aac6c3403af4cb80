"""The description of an external fixed-scale network."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class Halves:
    """A network, split where it has one feature per input pixel. Maps are channels first."""

    encoder: nn.Module  # RGB in 0..1 to features
    upsampler: nn.Module  # features to RGB in 0..1, `scale` times as high and wide
    features: int
    tail_halo: int  # the upsampler's receptive radius, in features
    size_step: int = 1  # the encoder's input sizes are multiples of this
    fixed_size: bool = False  # whether the input size must equal `size_step`
    # Applied before `encoder` and after `upsampler`, in float32 at any precision.
    remove_mean: nn.Module | None = None
    restore_mean: nn.Module | None = None
    scale: int = 2
    halo: int | None = None  # the encoder's receptive radius in pixels, if it is bounded


Factory = Callable[..., Halves]
