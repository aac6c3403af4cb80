"""Splitting spandrel's IPT, RCAN, ESRGAN, SPAN and Compact into an encoder and an upsampler."""

import importlib
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aris_deploy.core.errors import CheckpointError
from aris_deploy.models.backbones.config import TAIL_SCALE
from aris_deploy.models.backbones.halves import Factory, Halves
from aris_deploy.models.layers import ColorTransform
from aris_deploy.system.imports import import_optional


class SkipConnection(nn.Module):
    def __init__(self, body: nn.Module, *arguments: int) -> None:
        super().__init__()
        self.body, self.arguments = body, arguments

    def forward(self, features: Tensor) -> Tensor:
        return self.body(features, *self.arguments) + features


@torch.no_grad()
def create_color_transforms(
    input_shift: Any, output_shift: Any, max_value: float
) -> dict[str, Any]:
    """Convert two (matrix, bias) mean shifts for images in 0..`max_value` to images in 0..1."""
    remove, restore = ColorTransform(), ColorTransform()
    remove.weight.copy_(input_shift[0].view(3, 3) * max_value)
    remove.bias.copy_(input_shift[1])
    restore.weight.copy_(output_shift[0].view(3, 3) / max_value)
    restore.bias.copy_(output_shift[1] / max_value)
    return {"remove_mean": remove, "restore_mean": restore}


def _convert_mean_shifts(model: Any) -> dict[str, Any]:
    if isinstance(model.sub_mean, nn.Identity):
        return {}
    shifts = ((shift.weight, shift.bias) for shift in (model.sub_mean, model.add_mean))
    return create_color_transforms(next(shifts), next(shifts), model.rgb_range)


def select_ipt_scale(model: Any) -> int:
    return TAIL_SCALE if TAIL_SCALE in model.scale else max(model.scale)


def _get_shuffle_scale(module: nn.Module) -> int:
    shuffles = (layer for layer in module.modules() if isinstance(layer, nn.PixelShuffle))
    return math.prod(shuffle.upscale_factor for shuffle in shuffles)


def sum_convolution_radii(module: nn.Module) -> int:
    """Return a bound on the receptive radius of unstrided convolutions and pointwise layers."""
    layers = (layer for layer in module.modules() if isinstance(layer, nn.Conv2d))
    return sum(max(layer.kernel_size) // 2 * max(layer.dilation) for layer in layers)


@torch.no_grad()
def fuse_span(model: Any) -> None:
    """Replace each of SPAN's reparameterized layers by the convolution that it equals."""
    for name, layer in list(model.named_modules()):
        if hasattr(layer, "eval_conv"):
            layer.update_params()
            model.set_submodule(name, layer.eval_conv.requires_grad_())


def _split_ipt(model: Any) -> Halves:
    """Split IPT, keeping only one task of a multi-task checkpoint."""
    scale = select_ipt_scale(model)
    task, patch_size = list(model.scale).index(scale), model.patch_size
    encoder = nn.Sequential(model.head[task], SkipConnection(model.body, task))
    features = model.body.num_channels
    return Halves(
        encoder,
        model.tail[task],
        features,
        2,
        patch_size,
        True,
        **_convert_mean_shifts(model),
        scale=scale,
    )


def _split_rcan(model: Any) -> Halves:
    encoder = nn.Sequential(model.head, SkipConnection(model.body))
    last, scale = model.tail[-1], _get_shuffle_scale(model.tail)
    return Halves(
        encoder,
        model.tail,
        last.in_channels,
        2 * last.padding[0],
        **_convert_mean_shifts(model),
        scale=scale,
    )


def _split_esrgan(model: Any) -> Halves:
    """Split at the input's resolution: Real-ESRGAN's x2 is x4 on pixel-unshuffled input."""
    layers, step = list(model.model), model.shuffle_factor or 1
    indices = [index for index, layer in enumerate(layers) if isinstance(layer, nn.Upsample)]
    split_index = indices[step.bit_length() - 1]
    encoder = nn.Sequential(
        nn.PixelUnshuffle(step) if step > 1 else nn.Identity(), *layers[:split_index]
    )
    upsampler = nn.Sequential(*layers[split_index:])
    return Halves(encoder, upsampler, layers[-1].in_channels, 2, step, scale=model.scale // step)


class SpanEncoder(nn.Module):
    """SPAN without its mean shift and its upsampler."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        model.upsampler, model.no_norm = nn.Identity(), torch.zeros(1)

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)


def _split_span(model: Any) -> Halves:
    fuse_span(model)
    upsampler, remove_mean = model.upsampler, ColorTransform()
    if model.is_norm:
        remove_mean.weight.mul_(model.img_range)
        remove_mean.bias.copy_(-model.mean.flatten() * model.img_range)
    encoder, scale = SpanEncoder(model), _get_shuffle_scale(upsampler)
    features, halo = upsampler[0].in_channels, sum_convolution_radii(encoder)
    return Halves(encoder, upsampler, features, 1, remove_mean=remove_mean, scale=scale, halo=halo)


class CompactEncoder(nn.Module):
    """The features, then the image for the skip connection, and zeros up to a multiple of 4."""

    def __init__(self, layers: list[nn.Module]) -> None:
        super().__init__()
        self.body = nn.Sequential(*layers)

    def forward(self, images: Tensor) -> Tensor:
        features = torch.cat([self.body(images), images], 1)
        return F.pad(features, (0, 0, 0, 0, 0, -features.shape[1] % 4))


class CompactUpsampler(nn.Module):
    def __init__(self, convolution: nn.Conv2d, scale: int) -> None:
        super().__init__()
        self.convolution, self.scale = convolution, scale

    def forward(self, features: Tensor) -> Tensor:
        width = self.convolution.in_channels
        nearest = features[:, width : width + 3, None].expand(-1, -1, self.scale**2, -1, -1)
        pixels = self.convolution(features[:, :width]) + nearest.flatten(1, 2)
        return F.pixel_shuffle(pixels, self.scale)


def _split_compact(model: Any) -> Halves:
    *layers, last = model.body
    encoder, upsampler = CompactEncoder(layers), CompactUpsampler(last, model.upscale)
    features, halo = math.ceil((last.in_channels + 3) / 4) * 4, sum_convolution_radii(encoder)
    return Halves(encoder, upsampler, features, 1, scale=model.upscale, halo=halo)


# By spandrel's architecture ID.
SPLITTERS: dict[str, Callable[[Any], Halves]] = {
    "IPT": _split_ipt,
    "RCAN": _split_rcan,
    "ESRGAN": _split_esrgan,
    "SPAN": _split_span,
    "Compact": _split_compact,
}


def _create_factory(name: str) -> Factory:
    def build_halves(**settings: Any) -> Halves:
        import_optional("spandrel", "spandrel", f"the {name} backbone")
        architecture = getattr(importlib.import_module(f"spandrel.architectures.{name}"), name)
        return SPLITTERS[name](architecture(**settings))

    return build_halves


FACTORIES = {name: _create_factory(name) for name in SPLITTERS}


def load_descriptor(weights: dict[str, Tensor]) -> Any:
    """Return spandrel's descriptor of `weights`, or None if it does not recognize them."""
    spandrel = import_optional("spandrel", "spandrel", "reading this checkpoint")
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=()):
            descriptor = spandrel.ModelLoader().load_from_state_dict(dict(weights))
    except spandrel.UnsupportedModelError:
        return None
    except Exception as error:  # each architecture's loader fails in its own way
        cause = " ".join(str(error).split())[:200]
        raise CheckpointError(f"spandrel recognizes it, but cannot load it ({cause})") from error
    return descriptor.float().eval()
