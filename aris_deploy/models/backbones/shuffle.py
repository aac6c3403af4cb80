"""The mean shifts and the pixel-shuffle upsampler that EDSR introduced, and its successors use."""

from torch import Tensor

from aris_deploy.models.backbones.base import Backbone
from aris_deploy.models.layers import (
    ColorTransform,
    Convolution,
    to_channels_first,
    to_channels_last,
    view_pixel_shuffle,
)
from aris_kernels import Operations


class ShuffleBackbone(Backbone):
    """Subclasses add `stem` and the encoder, then call `add_upsampler`."""

    stem: Convolution
    restore_mean: ColorTransform

    def __init__(self, tail_scale: int) -> None:
        super().__init__()
        self.tail_scale = tail_scale
        self.remove_mean = ColorTransform()

    def add_upsampler(self, features: int, width: int) -> None:
        """x4 is two x2 steps. At x1 the network is an encoder alone."""
        self.restore_mean = ColorTransform()
        if self.tail_scale == 1:
            return
        step = 2 if self.tail_scale == 4 else self.tail_scale
        self.upsample = Convolution(features, step**2 * width)
        if self.tail_scale == 4:
            self.upsample_again = Convolution(width, step**2 * width)
        self.to_pixels = Convolution(width, 3)

    def get_upsampling_layers(self) -> list[Convolution]:
        return [self.upsample, self.upsample_again] if self.tail_scale == 4 else [self.upsample]

    def run_stem(self, images: Tensor, ops: Operations) -> Tensor:
        centered = to_channels_last(self.remove_mean(images)).to(self.stem.weight.dtype)
        return self.stem(centered.contiguous(), ops)

    def tail(self, features: Tensor, ops: Operations) -> Tensor:
        layers = self.get_upsampling_layers()
        for layer in layers:
            shuffled = view_pixel_shuffle(layer(features, ops), self.tail_scale // len(layers))
            features = shuffled.flatten(3, 4).flatten(1, 2)
        return self.convert_to_images(self.to_pixels(features, ops))

    def convert_to_images(self, pixels: Tensor) -> Tensor:
        """Convert (batch, height, width, 3), in the network's range, to float32 images."""
        return self.restore_mean(to_channels_first(pixels).float())
