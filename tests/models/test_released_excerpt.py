"""Parity with an excerpt of the outputs of the HAT-ARIS authors' code.

`released_excerpt.npz` holds only numeric arrays:

- `input`, a (3, 48, 48) uint8 tile, and `output_x1.5`, its unclamped fp32 output in 0..255 for the
  weights of `create_state_dict`.
- For grid sizes N of 16, 24 and 37: `coordinates_N`, and the rows `query_indices_N` of the Fourier
  encoding, as `encoding_N`.
"""

import math
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

from aris_deploy.models.checkpoint import load_network
from aris_kernels import FUSED_OPS, REFERENCE_OPS
from aris_kernels.fourier.reference import compute_cell_centers
from support import CPU, FP32_LIMIT, compute_max_error, get_tile_grids

EXCERPT = np.load(Path(__file__).with_name("released_excerpt.npz"))
ENCODING_TOLERANCE = 1e-6
MEAN_RGB = 255 * torch.tensor([0.4488, 0.4371, 0.4040])
WEIGHT_GAINS = {"hat_encoder.conv_first.weight": 1 / 64, "hat_encoder.conv_last.weight": 6}

parametrize_ops = pytest.mark.parametrize(
    "ops", [REFERENCE_OPS, FUSED_OPS], ids=["reference", "fused"]
)


def get_weight_shapes():
    """Return the shape of each random tensor that the network reads, by the authors' key."""
    shapes = {"body.position_encoding.pe.weight": (256, 576)}

    def add_layer(name, *shape):
        shapes.update({f"{name}.weight": shape, f"{name}.bias": shape[:1]})

    def add_block(block, attention, offset_count):
        shapes[f"{attention}.relative_position_bias_table"] = (offset_count, 6)
        add_layer(f"{attention}.qkv", 540, 180)
        add_layer(f"{attention}.proj", 180, 180)
        add_layer(f"{block}.norm1", 180)
        add_layer(f"{block}.norm2", 180)
        add_layer(f"{block}.mlp.fc1", 360, 180)
        add_layer(f"{block}.mlp.fc2", 180, 360)

    for group in (f"hat_encoder.layers.{index}" for index in range(6)):
        for block in (f"{group}.residual_group.blocks.{index}" for index in range(6)):
            add_block(block, f"{block}.attn", 31**2)
            add_layer(f"{block}.conv_block.cab.0", 60, 180, 3, 3)
            add_layer(f"{block}.conv_block.cab.2", 180, 60, 3, 3)
            add_layer(f"{block}.conv_block.cab.3.attention.1", 6, 180, 1, 1)
            add_layer(f"{block}.conv_block.cab.3.attention.3", 180, 6, 1, 1)
        overlapping = f"{group}.residual_group.overlap_attn"
        add_block(overlapping, overlapping, 39**2)
        add_layer(f"{group}.conv", 180, 180, 3, 3)
    add_layer("hat_encoder.conv_first", 180, 3, 3, 3)
    add_layer("hat_encoder.patch_embed.norm", 180)
    add_layer("hat_encoder.norm", 180)
    add_layer("hat_encoder.conv_after_body", 180, 180, 3, 3)
    add_layer("hat_encoder.conv_before_upsample.0", 64, 180, 3, 3)
    add_layer("hat_encoder.upsample.0", 256, 64, 3, 3)
    add_layer("hat_encoder.conv_last", 3, 64, 3, 3)

    stacks = {"encoder": ["self_attn"], "decoder": ["self_attn", "multihead_attn"]}
    for stack, attentions in stacks.items():
        for layer in (f"body.{stack}.layers.{index}" for index in range(6)):
            for attention in attentions:
                shapes[f"{layer}.{attention}.in_proj_weight"] = (1728, 576)
                shapes[f"{layer}.{attention}.out_proj.weight"] = (576, 576)
            for index in range(len(attentions) + 1):
                add_layer(f"{layer}.norm{index + 1}", 576)
            add_layer(f"{layer}.linear1", 2304, 576)
            add_layer(f"{layer}.linear2", 576, 2304)
    add_layer("body.linear_encoding", 576, 576)
    add_layer("body.mlp_head.0", 2304, 576)
    add_layer("body.mlp_head.3", 576, 2304)
    return shapes


def get_mean_and_std(key, shape):
    if "position" in key:
        return 0, 0.5
    if key.endswith("bias"):
        return 0, 0.02
    if len(shape) == 1:
        return 1, 0.1
    return 0, WEIGHT_GAINS.get(key, 1) * math.prod(shape[1:]) ** -0.5


def create_state_dict():
    """Return normally distributed weights, each seeded with the CRC-32 of its key."""
    state_dict = {}
    for key, shape in get_weight_shapes().items():
        # Unlike Generator, RandomState produces the same sequence in every NumPy release.
        generator = np.random.RandomState(zlib.crc32(key.encode()))
        values = generator.normal(*get_mean_and_std(key, shape), shape)
        state_dict[key] = torch.from_numpy(values).float()
    for name, sign in (("sub_mean", -1), ("add_mean", 1)):
        state_dict[f"{name}.weight"] = torch.eye(3).view(3, 3, 1, 1)
        state_dict[f"{name}.bias"] = sign * MEAN_RGB
    return state_dict


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    path = tmp_path_factory.mktemp("excerpt") / "HAT_ARIS.pt"
    torch.save(create_state_dict(), path)
    network = load_network(path).requires_grad_(False)
    path.unlink()
    return network


@parametrize_ops
@pytest.mark.parametrize("grid_size", [16, 24, 37])
def test_fourier_encoding_matches_excerpt(ops, grid_size):
    assert np.array_equal(compute_cell_centers(grid_size), EXCERPT[f"coordinates_{grid_size}"])
    encoding = ops.fourier_codes(grid_size, 144, torch.float32, CPU).numpy()
    actual = encoding[EXCERPT[f"query_indices_{grid_size}"]]
    assert np.abs(actual - EXCERPT[f"encoding_{grid_size}"]).max() <= ENCODING_TOLERANCE


@parametrize_ops
def test_tile_output_matches_excerpt(network, ops):
    tile = torch.tensor(EXCERPT["input"])[None] / 255
    actual = network(tile, get_tile_grids(12), ops=ops)[0]
    assert compute_max_error(actual, EXCERPT["output_x1.5"] / 255) <= FP32_LIMIT
