"""Pooling, the gate's MLP and its sigmoid in one Triton kernel, with a program per image.

A convolution's mean is linear in the sums of the pixels that each tap sees. So the kernel reads the
convolution's input, which is a third of its output.
"""

from functools import cache
from itertools import chain

import torch
import triton
import triton.language as tl
from torch import Tensor

from aris_kernels.affine import Affine
from aris_kernels.channel_gate import reference
from aris_kernels.channel_gate.reference import GateWeights
from aris_kernels.chunks import load_block, load_row
from aris_kernels.launch import Launch, get_block_size, make_contiguous
from aris_kernels.selfcheck import create_noise_source, move_inputs, verify_kernel

BLOCK_PIXELS = 256


@triton.jit(do_not_specialize=["height", "width"])
def channel_gate_kernel(
    output: tl.tensor,
    features: tl.tensor,
    convolution_weight: tl.tensor,
    convolution_bias: tl.tensor,
    expand_weight: tl.tensor,
    expand_bias: tl.tensor,
    contract_weight: tl.tensor,
    contract_bias: tl.tensor,
    height: int,
    width: int,
    GAIN: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_HIDDEN: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
) -> None:
    pixel_count, image = height * width, tl.program_id(0).to(tl.int64)
    features += image * pixel_count * INPUTS
    inputs, outputs = tl.arange(0, BLOCK_INPUTS), tl.arange(0, BLOCK_OUTPUTS)
    taps = tl.arange(0, 16)[:, None]
    # The row and the column that each tap never sees; -1 where it sees them all.
    unseen_row = tl.where(taps // 3 == 0, height - 1, tl.where(taps // 3 == 2, 0, -1))
    unseen_column = tl.where(taps % 3 == 0, width - 1, tl.where(taps % 3 == 2, 0, -1))
    sums = tl.zeros((16, BLOCK_INPUTS), tl.float32)
    for first_pixel in range(0, pixel_count, BLOCK_PIXELS):
        pixels = first_pixel + tl.arange(0, BLOCK_PIXELS)
        values = load_block(features, pixels, inputs, pixel_count, INPUTS)
        is_seen = ((pixels // width)[None, :] != unseen_row) & (
            (pixels % width)[None, :] != unseen_column
        )
        sums = tl.dot(tl.where(is_seen, 1.0, 0.0).to(values.dtype), values, sums)

    products = tl.zeros((BLOCK_OUTPUTS, BLOCK_INPUTS), tl.float32)
    for tap in range(9):
        factors = load_block(convolution_weight, outputs * 9 + tap, inputs, OUTPUTS * 9, INPUTS)
        products += factors.to(tl.float32) * tl.sum(tl.where(taps == tap, sums, 0.0), 0)[None, :]
    mean = tl.sum(products, 1)[None, :] / pixel_count + load_row(convolution_bias, outputs, OUTPUTS)

    units = tl.arange(0, BLOCK_HIDDEN)
    expand = load_block(expand_weight, units, outputs, HIDDEN, OUTPUTS)
    hidden = tl.sum(expand * mean, 1)[None, :] + load_row(expand_bias, units, HIDDEN)
    contract = load_block(contract_weight, outputs, units, OUTPUTS, HIDDEN)
    logits = tl.sum(contract * tl.where(hidden < 0, 0.0, hidden), 1)[None, :]
    gate = tl.sigmoid(logits + load_row(contract_bias, outputs, OUTPUTS)) * GAIN
    tl.store(output + image * OUTPUTS + outputs[None, :], gate, outputs[None, :] < OUTPUTS)


def _get_widths(weights: GateWeights) -> tuple[int, int, int]:
    outputs, inputs = weights.convolution.weight.shape[:2]
    return inputs, outputs, len(weights.expand.weight)


def describe_launch(features: Tensor, weights: GateWeights, gain: float) -> Launch:
    widths = dict(zip(("INPUTS", "OUTPUTS", "HIDDEN"), _get_widths(weights), strict=True))
    convolution, *others = chain(*weights)
    return Launch(
        channel_gate_kernel,
        len(features),
        features.new_empty(len(features), 1, 1, widths["OUTPUTS"]),
        (*make_contiguous(features, convolution.movedim(1, -1), *others), *features.shape[1:3]),
        {
            "GAIN": gain,
            **widths,
            **{f"BLOCK_{name}": get_block_size(width) for name, width in widths.items()},
            "BLOCK_PIXELS": BLOCK_PIXELS,
            "num_warps": 8,
            "num_stages": 3,
        },
    )


def create_test_inputs(
    dtype: torch.dtype, shape: tuple[int, int, int], widths: tuple[int, int, int]
) -> tuple[Tensor, GateWeights]:
    """Return random float32 inputs on the CPU that `dtype` holds exactly."""
    noise, (inputs, outputs, hidden) = create_noise_source(dtype), widths
    shapes = (outputs, inputs, 3, 3), (hidden, outputs), (outputs, hidden)
    # This gain keeps the mean near 1, so that it matters beside the biases.
    features = noise(*shape, inputs, gain=(shape[1] * shape[2]) ** 0.5)
    return features, GateWeights(
        *(Affine.create_random(noise, *weight_shape) for weight_shape in shapes)
    )


@cache
def self_check(
    device: torch.device, dtype: torch.dtype, widths: tuple[int, int, int], gain: float
) -> None:
    inputs = create_test_inputs(dtype, (2, 3, BLOCK_PIXELS // 2 + 1), widths)
    features, weights = move_inputs(inputs, device, dtype)
    verify_kernel(
        "channel_gate",
        device,
        dtype,
        lambda: describe_launch(features, weights, gain).run(),
        lambda: reference.compute_channel_gate(*inputs, gain),
    )


def compute_channel_gate(features: Tensor, weights: GateWeights, gain: float) -> Tensor:
    """`reference.compute_channel_gate`."""
    self_check(features.device, features.dtype, _get_widths(weights), gain)
    return describe_launch(features, weights, gain).run()
