import pytest
import torch

from aris_deploy.core.geometry import AxisGrid
from aris_deploy.models.config import ModelConfig
from aris_deploy.models.seeded import create_seeded_network
from aris_kernels import FUSED_OPS, REFERENCE_OPS
from aris_kernels.selfcheck import compute_error_ratio
from support import CUBIC_GLOBAL, SMALL_GLOBAL, get_tile_grids

TOLERANCE = 1e-5
parametrize_ops = pytest.mark.parametrize(
    "ops", [REFERENCE_OPS, FUSED_OPS], ids=["reference", "fused"]
)


def create_noise(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


@parametrize_ops
@pytest.mark.parametrize("config", [SMALL_GLOBAL, CUBIC_GLOBAL], ids=["hat", "conv"])
@pytest.mark.parametrize(("grid", "chunk"), [(9, 1), (13, 7), (24, 100), (24, 575)])
@torch.no_grad()
def test_global_chunked_output_matches_unchunked(config, ops, grid, chunk):
    network, tiles = create_seeded_network(config), create_noise(2, 3, 48, 48)
    assert (
        compute_error_ratio(
            network(tiles, get_tile_grids(grid, tiles.shape[-1]), ops=ops, chunk=chunk),
            network(tiles, get_tile_grids(grid, tiles.shape[-1])),
        )
        <= TOLERANCE
    )


@parametrize_ops
@pytest.mark.parametrize(("shape", "chunk"), [((13, 11), 1), ((35, 61), 17), ((80, 19), 200)])
def test_local_chunked_output_matches_unchunked(ops, shape, chunk):
    network, images = create_seeded_network(ModelConfig()), create_noise(2, 3, 10, 9)
    grids = AxisGrid.from_lengths(10, shape[0]), AxisGrid.from_lengths(9, shape[1])
    chunked = network(images, grids, ops=ops, chunk=chunk)
    assert compute_error_ratio(chunked, network(images, grids)) <= TOLERANCE


@torch.no_grad()
def test_decoding_does_not_modify_constants():
    network, tiles = create_seeded_network(SMALL_GLOBAL), create_noise(1, 3, 48, 48)
    constants = network.plugin.compute_constants(12, REFERENCE_OPS)
    original_queries = constants.queries.clone()
    network(tiles, get_tile_grids(12, tiles.shape[-1]), chunk=50, constants=constants)
    assert torch.equal(constants.queries, original_queries)


@pytest.mark.parametrize("config", [SMALL_GLOBAL, CUBIC_GLOBAL], ids=["hat", "conv"])
@pytest.mark.parametrize("chunk", [None, 11])
def test_region_matches_slice_of_full_tile(config, chunk):
    network, tiles = create_seeded_network(config), create_noise(2, 3, 48, 48)
    unchunked = network(tiles, get_tile_grids(16, tiles.shape[-1]))
    for rows, columns in [(range(24, 72), range(24, 96)), (range(5), range(41, 42))]:
        actual = network(tiles, get_tile_grids(16, tiles.shape[-1]), (rows, columns), chunk=chunk)
        assert compute_error_ratio(actual, unchunked[:, :, rows][..., columns]) <= TOLERANCE


def test_chunked_gradients_match_unchunked():
    network, tiles = (
        create_seeded_network(SMALL_GLOBAL).requires_grad_(),
        create_noise(1, 3, 48, 48),
    )
    unchunked, chunked = (
        torch.autograd.grad(
            network(tiles, get_tile_grids(9, tiles.shape[-1]), chunk=chunk).square().mean(),
            network.parameters(),
        )
        for chunk in (None, 20)
    )
    unchunked, chunked = (
        torch.cat([gradient.flatten() for gradient in gradients])
        for gradients in (unchunked, chunked)
    )
    assert compute_error_ratio(chunked, unchunked) <= 1e-4
