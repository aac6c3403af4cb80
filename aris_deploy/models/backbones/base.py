"""The backbone interface."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from aris_kernels import Operations


class Backbone(nn.Module, ABC):
    """A fixed-scale network, split into an encoder and a tail.

    Images are (batch, 3, height, width) in float32 and 0..1, whatever the weights' precision.
    Features are (batch, height, width, channels) in the weights' precision.
    """

    accepts_channels_last = True  # whether its convolution weights may have that layout

    @abstractmethod
    def encode(self, images: Tensor, ops: Operations) -> Tensor:
        """Return one feature vector per input pixel."""

    @abstractmethod
    def tail(self, features: Tensor, ops: Operations) -> Tensor:
        """Return images with `tail_scale` by `tail_scale` pixels per feature vector."""
