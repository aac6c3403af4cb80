"""Reading fixed-scale checkpoints, and wrapping spandrel's networks as backbones."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from aris_deploy.core.errors import CheckpointError, get_first_line
from aris_deploy.models.backbones.base import Backbone
from aris_deploy.models.backbones.config import OpaqueConfig
from aris_deploy.models.backbones.layouts import convert_convolutional
from aris_deploy.models.backbones.spandrel_adapters import (
    fuse_span,
    load_descriptor,
    sum_convolution_radii,
)
from aris_deploy.models.config import ModelConfig
from aris_deploy.models.families.fixed_scale.channels import check_channels, run_on_rgb
from aris_deploy.models.families.fixed_scale.config import FixedScaleConfig
from aris_deploy.models.families.fixed_scale.measurement import ActivationCounter
from aris_deploy.models.layers import to_channels_first, to_channels_last
from aris_deploy.models.network import attach_plugin, build_from_weights
from aris_deploy.models.network_base import Network
from aris_deploy.models.weights import Checkpoint, add_prefix
from aris_kernels import REFERENCE_OPS, Operations

# Unstrided convolutions and pointwise layers alone, with a receptive field small enough to overlap.
BOUNDED_ARCHITECTURES = ("Compact", "SPAN", "DnCNN")
# These never read a shape. Others do, and their traces can be silently wrong at other sizes.
SHAPE_INDEPENDENT_ARCHITECTURES = (*BOUNDED_ARCHITECTURES, "ESRGAN", "RCAN", "SwiftSRGAN")
PROBE_SIZE = 32
# For the scratch space inside operators, which the probe does not see.
MEMORY_MARGIN = 1.25


class SpandrelBackbone(Backbone):
    def __init__(self, descriptor: Any) -> None:
        super().__init__()
        self.model, self.descriptor = descriptor.model, descriptor
        # The others call `view`, which fails on that layout.
        self.accepts_channels_last = descriptor.architecture.id in SHAPE_INDEPENDENT_ARCHITECTURES

    def encode(self, images: Tensor, ops: Operations) -> Tensor:
        return to_channels_last(images)

    def tail(self, features: Tensor, ops: Operations) -> Tensor:
        channels = self.descriptor.input_channels, self.descriptor.output_channels
        return run_on_rgb(torch, self._run_model, to_channels_first(features), channels)

    def _run_model(self, images: Tensor) -> Tensor:
        # Copy, because some networks scale their input in place.
        layout = torch.contiguous_format
        images = images.to(self.descriptor.dtype, copy=True, memory_format=layout)
        return self.descriptor(images).float()


def read_fixed_scale(checkpoint: Checkpoint) -> Network | None:
    converted = convert_convolutional(checkpoint)
    if converted and (scale := converted[0].tail_scale) > 1:
        config = ModelConfig(converted[0], FixedScaleConfig(), (scale,))
        return build_from_weights(config, add_prefix(converted[1], "backbone."))
    descriptor = load_descriptor(checkpoint.weights)
    return descriptor and _wrap_descriptor(descriptor)


def _wrap_descriptor(descriptor: Any) -> Network:
    architecture, sizes = descriptor.architecture.id, descriptor.size_requirements
    if descriptor.purpose == "Inpainting":
        raise CheckpointError(f"is {architecture}, an inpainting network, which needs a mask")
    check_channels(descriptor.input_channels, descriptor.output_channels)
    if architecture == "SPAN":
        fuse_span(descriptor.model)
    # spandrel's ESRGAN pads for its pixel unshuffle itself, from a shape.
    step = math.lcm(sizes.multiple_of, getattr(descriptor.model, "shuffle_factor", None) or 1)
    plugin = FixedScaleConfig(
        max(sizes.minimum, 1),
        sizes.square,
        descriptor.tiling.name.lower(),
        descriptor.supports_half,
        descriptor.supports_bfloat16,
        architecture in SHAPE_INDEPENDENT_ARCHITECTURES,
    )
    backbone = SpandrelBackbone(descriptor)
    probe_size = math.ceil(max(PROBE_SIZE, sizes.minimum) / step) * step
    config = OpaqueConfig(architecture, descriptor.scale, step, *_measure(backbone, probe_size))
    if architecture in BOUNDED_ARCHITECTURES:
        config = replace(config, network_halo=sum_convolution_radii(descriptor.model))
    return attach_plugin(ModelConfig(config, plugin, (descriptor.scale,)), backbone).eval()


def _measure(backbone: SpandrelBackbone, size: int) -> tuple[int, int]:
    """Return the peak activations and the largest tensor, in values per input pixel."""
    features = torch.full((1, size, size, 3), 0.5)
    try:
        with torch.no_grad(), ActivationCounter() as counter:
            backbone.tail(features, REFERENCE_OPS)
    except Exception as error:  # each architecture fails in its own way
        raise CheckpointError(
            f"spandrel loads it, but it fails on a {size}x{size} image ({get_first_line(error)})"
        ) from error
    peak_values = MEMORY_MARGIN * counter.peak_values
    return math.ceil(peak_values / size**2), math.ceil(counter.max_tensor_values / size**2)
