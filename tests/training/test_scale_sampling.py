"""Scale sampling, losses, training data and learning rate schedules."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from aris_deploy.models.backbones.config import ConvConfig
from aris_deploy.models.config import ModelConfig
from aris_deploy.models.families.global_.config import GlobalConfig
from aris_deploy.models.seeded import create_seeded_network
from aris_deploy.training.data import split_for_validation
from aris_deploy.training.losses import LossModule, compute_rms_loss
from aris_deploy.training.muon import orthogonalize
from aris_deploy.training.recipe import read_recipe
from aris_deploy.training.scale_sampling import ScaleSample, ScaleSampler
from aris_deploy.training.synthetic import IMAGE_GENERATORS, draw_synthetic_image
from aris_kernels import REFERENCE_OPS
from support import SMALL_GLOBAL, get_tile_grids

PAPER = read_recipe("paper", {"data": "d", "output": "o", "backbone": "hat"})


def collect_scale_samples(config):
    scale_sampler = ScaleSampler(PAPER, config)
    return {scale_sampler.sample(np.random.default_rng(seed)) for seed in range(300)}


def test_paper_recipe_pairs_x2_to_x4_and_uses_consistency_at_x6_and_x8():
    actual = {
        (sample.target[0] / 48, sample.output[0] / 48, sample.down, sample.up)
        for sample in collect_scale_samples(SMALL_GLOBAL)
    }
    paired = {(scale, scale, False, False) for scale in (2, 3, 4)}
    assert actual == paired | {
        (k, scale, True, True) for k, scale in [(2, 6), (3, 6), (2, 8), (4, 8)]
    }
    factors = [PAPER.get_learning_rate_factor(epoch * 1000) for epoch in (0, 149, 151, 201, 251)]
    assert (PAPER.rate, factors) == (5e-5, [1, 1, 1 / 2, 1 / 4, 1 / 8])


def test_local_plugin_samples_continuous_unpaired_scales():
    samples = collect_scale_samples(ModelConfig())
    samples.remove(None)
    scales = sorted(sample.output[0] / 48 for sample in samples)
    assert 4 <= scales[0] < 4.2 < 7.8 < scales[-1] <= 8
    assert np.diff(scales).max() < 0.3
    assert max(max(sample.target) for sample in samples) <= 4 * 48


def test_consistency_losses_match_equations_4_and_5():
    config = ModelConfig(ConvConfig(4, 1), GlobalConfig(12, 3, 1, 1, 1, 4), (2, 3, 6))
    network = create_seeded_network(config).requires_grad_()
    low_resolution, target = torch.rand(1, 3, 12, 12), torch.rand(1, 3, 24, 24)
    losses = LossModule(network, REFERENCE_OPS, torch.float32)(
        low_resolution, target, ScaleSample((24, 24), (72, 72), True, True)
    )

    result, teacher = (
        network(low_resolution, get_tile_grids(12, low_resolution.shape[-1])),
        torch.zeros(1, 3, 72, 72),
    )
    for y, x in np.ndindex(2, 2):
        tile = target[..., 12 * y : 12 * y + 12, 12 * x : 12 * x + 12]
        teacher[..., 36 * y : 36 * y + 36, 36 * x : 36 * x + 36] = network(
            tile, get_tile_grids(6, tile.shape[-1])
        ).detach()
    downsampled = F.interpolate(result, 24, mode="bicubic", antialias=True)
    expected = {"down": (downsampled - target).abs().mean(), "up": (result - teacher).abs().mean()}
    torch.testing.assert_close(losses, expected)
    weight = network.backbone.stem.weight
    torch.testing.assert_close(
        *(torch.autograd.grad(terms["up"], weight) for terms in (losses, expected))
    )


def test_rms_loss_is_per_sample_and_weighted_toward_luma():
    target = torch.zeros(2, 3, 2, 2)
    result = target.clone().requires_grad_()
    assert torch.autograd.grad(compute_rms_loss(result, target), result)[0].isfinite().all()
    gray, blue, green = (target.clone() for _ in range(3))
    gray[0, :, 0, 0], blue[:, 2], green[:, 1] = 0.8, 0.1, 0.1
    assert compute_rms_loss(gray, target).item() == pytest.approx(0.8 / 2 / 2, abs=1e-3)
    assert compute_rms_loss(green, target) > 2 * compute_rms_loss(blue, target) > 0.05


def test_validation_split_is_disjoint_from_training():
    training, validation = split_for_validation(list(range(60)))
    assert validation == [0, 25, 50]
    assert sorted(training + validation) == list(range(60))


@pytest.mark.parametrize("kind", IMAGE_GENERATORS)
def test_synthetic_image_is_determined_by_seed(kind):
    assert np.array_equal(draw_synthetic_image(kind, 1), draw_synthetic_image(kind, 1))
    assert not np.array_equal(draw_synthetic_image(kind, 1), draw_synthetic_image(kind, 2))


def test_orthogonalize_moves_singular_values_near_1():
    matrix = torch.randn(40, 12, generator=torch.Generator().manual_seed(0)) * torch.arange(1, 13)
    values = torch.linalg.svdvals(orthogonalize(torch.stack([matrix, 100 * matrix])))
    assert 0.6 < values.min() <= values.max() < 1.3
