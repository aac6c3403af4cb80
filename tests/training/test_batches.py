"""The image store, crop sampling, degradations and the per-crop loss."""

import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from aris_deploy.core.geometry import create_grids
from aris_deploy.images.sample import draw_sample
from aris_deploy.models.backbones.config import ConvConfig
from aris_deploy.models.config import ModelConfig
from aris_deploy.models.seeded import create_seeded_network
from aris_deploy.training.data import CropSampler
from aris_deploy.training.degradations import JpegCodec
from aris_deploy.training.muon import Muon
from aris_deploy.training.randomness import BatchRandom
from aris_deploy.training.recipe import read_recipe
from aris_deploy.training.store import SHARD_STEPS, ImageStore
from aris_kernels import REFERENCE_OPS, Positions, per_sample
from aris_kernels.local_attention.reference import OffsetWeights, get_weight_shapes
from aris_kernels.per_sample import with_per_sample_positions
from aris_kernels.selfcheck import create_noise_source
from support import CPU, SMALL_HAT, to_batch

RECIPE = read_recipe("frozen", {"data": "d", "output": "o", "backbone": "conv", "side": 16})
NOISE = np.random.default_rng(0).integers(256, size=(130, 150, 3), dtype=np.uint8)

pytestmark = pytest.mark.usefixtures("directory")


def create_store(images, recipe):
    paths = [Path(f"{index}.png") for index in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        Image.fromarray(image).save(path)
    return ImageStore(paths, recipe, CPU)


def sample_batch(images, shape=None, config=None, **settings):
    recipe = replace(RECIPE, **settings)
    (store := create_store(images, recipe)).load_shard(0)
    torch.manual_seed(0)
    random = BatchRandom(recipe.batch, CPU)
    return CropSampler(store, recipe, (config or ModelConfig()).spec, random).sample_batch(shape)


def test_shards_cover_every_image_within_the_capacity():
    images = [np.full((128 + index, 128, 3), index + 1, np.uint8) for index in range(7)]
    store = create_store(images, replace(RECIPE, data_gib=220_000 / 2**30))
    assert store.pixels.nbytes <= 220_000
    values = []
    for shard in range(3):
        store.load_shard(shard * SHARD_STEPS)
        values += (store.pixels[store.offsets[store.sizes[:, 0] > 0]] & 255).tolist()
    assert sorted(values) == list(range(1, 8))


def test_targets_are_rectangles_of_the_image_in_all_eight_orientations():
    rows, columns = np.indices((130, 150), np.uint8)
    targets = sample_batch([np.dstack([rows, columns, 0 * rows])], (40, 24), batch=80).targets
    steps = [(targets[:, :2].diff(dim=axis) * 255).round().flatten(2) for axis in (2, 3)]
    assert all((step == step[..., :1]).all() for step in steps)
    assert len(torch.cat([step[..., 0] for step in steps], 1).unique(dim=0)) == 8


def test_clean_input_equals_antialiased_bicubic():
    inputs, targets, *_ = sample_batch([NOISE], (37, 50))
    expected = F.interpolate(targets, 16, mode="bicubic", antialias=True).clamp(0, 1)
    torch.testing.assert_close(inputs, expected, rtol=0, atol=0.501 / 255)


def test_each_crop_has_its_own_scale_and_small_images_serve_small_scales():
    large, small = np.full((128, 128, 3), 255, np.uint8), np.zeros((40, 40, 3), np.uint8)
    batch = sample_batch([large, small], batch=400)
    scales = 1 / batch.window.steps[..., 0]
    assert 1 <= scales.min() < 1.2 < 7 < scales.max() <= 8
    assert 10 < (scales[:, 0] != scales[:, 1]).sum() < 80
    is_small = batch.inputs.amax((1, 2, 3)) == 0
    assert is_small.sum() > 40
    assert scales[is_small].max() <= 2.5


def test_crop_candidates_prefer_detail():
    images = [NOISE, np.zeros_like(NOISE)]
    counts = [
        sample_batch(images, batch=64, crop_candidates=count).inputs.any((1, 2, 3)).sum()
        for count in (1, 8)
    ]
    assert counts[0] < 48 < 60 < counts[1]


@pytest.mark.parametrize(
    "config",
    [ModelConfig(ConvConfig(16, 1, chroma_limit=True)), ModelConfig(SMALL_HAT)],
    ids=["conv", "hat"],
)
@torch.no_grad()
def test_valid_pixels_of_each_window_equal_the_whole_output(config):
    network, image = create_seeded_network(config), np.asarray(draw_sample((150, 130)))
    inputs, _, window, mask = sample_batch([image], None, config, batch=24)
    ops = with_per_sample_positions(REFERENCE_OPS)
    results = network.render_symbolic(inputs, window.shape, window.locate, ops)
    assert (window.starts < 0).any()
    assert mask.mean() > 0.5
    for index, result in enumerate(results):
        shape = (16 / window.steps[index, :, 0]).round().int().tolist()
        whole = network(inputs[index, None], create_grids((16, 16), shape))[0]
        rows, columns = mask[index, 0].nonzero().T
        top, left = window.starts[index, :, 0]
        expected = whole[:, rows + top, columns + left]
        torch.testing.assert_close(result[:, rows, columns], expected, rtol=0, atol=1e-4)


def test_one_hot_attention_of_the_gpu_matches_the_gathering_one_with_gradients():
    noise = create_noise_source(torch.float32)
    leaves = [noise(*shape) for shape in [(3, 5, 6, 8)] * 3 + get_weight_shapes(8, 2, 4)]
    leaves = [leaf.requires_grad_() for leaf in leaves]
    rows, columns = (
        Positions.from_centers(2 + noise(3, count), noise(3, 1).abs()) for count in (7, 4)
    )
    results = []
    for attend in (
        per_sample.local_attention,
        with_per_sample_positions(REFERENCE_OPS).local_attention,
    ):
        result = attend(*leaves[:3], rows, columns, OffsetWeights(*leaves[3:]))
        results.append([result, *torch.autograd.grad(result.square().sum(), leaves)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)


def test_window_targets_are_aligned_with_their_inputs():
    rows, columns = np.indices((130, 150), np.uint8)
    inputs, targets, window, mask = sample_batch(
        [np.dstack([rows, columns, 0 * rows])], batch=32, kernel_share=0.5
    )
    ops = with_per_sample_positions(REFERENCE_OPS)
    errors = (ops.add_cubic(-targets, inputs, *window.locate(1)) * mask * 255)[:, :2]
    assert (errors.sum((2, 3)) / mask.sum((2, 3))).abs().max() < 0.6
    assert errors.mean((2, 3)).abs().median() < 0.05


def test_nearest_inputs_at_x2_take_the_even_or_the_odd_pixels_of_both_axes():
    inputs, targets, *_ = sample_batch([NOISE], (32, 32), batch=32, nearest_share=1)
    is_even, is_odd = (
        (inputs == targets[..., start::2, start::2]).flatten(1).all(1) for start in (0, 1)
    )
    assert (is_even | is_odd).all()
    assert is_even.any()
    assert is_odd.any()


@pytest.mark.parametrize("quality", [40, 75, 92])
def test_jpeg_error_matches_pillow(quality):
    image = draw_sample((96, 96))
    pixels, errors = to_batch(np.asarray(image)).float(), []
    for subsampling in ("4:2:0",) * 3 + ("4:4:4",):
        image.save(file := io.BytesIO(), "JPEG", quality=quality, subsampling=subsampling)
        errors.append((to_batch(np.asarray(Image.open(file))) - pixels).abs().mean())
    torch.manual_seed(0)
    actual = JpegCodec(CPU).compress(
        pixels.expand(64, -1, -1, -1), torch.full((64,), quality), BatchRandom(64, CPU)
    )
    assert (actual - pixels).abs().mean().item() == pytest.approx(np.mean(errors), rel=0.1)


def test_noise_reaches_its_fraction_of_crops_and_its_sigma():
    flat = np.full((128, 128, 3), 101, np.uint8)
    batch = sample_batch([flat], batch=200, noise_share=0.5, noise_sigma=8)
    deviations = batch.inputs.std((1, 2, 3)) * 255
    assert 60 < (deviations > 0.01).sum() < 110
    assert 6 < deviations.max() < 9
    assert (batch.targets == 101 / 255).all()


def test_dithered_crop_has_two_levels_same_mean_and_bicubic_target():
    flat = np.full((128, 128, 3), 101, np.uint8)
    inputs, targets, *_ = sample_batch([flat], (32, 48), batch=64, dither_share=1)
    assert max(len(crop.unique()) for crop in inputs) == 2
    assert inputs.mean() * 255 == pytest.approx(101, abs=3)
    upsampled = F.interpolate(inputs, (32, 48), mode="bicubic", antialias=True)
    torch.testing.assert_close(targets[..., 5:-5, 5:-5], upsampled[..., 5:-5, 5:-5])


def test_ramp_input_equals_average_pooled_target():
    inputs, targets, *_ = sample_batch([NOISE], (32, 48), ramp_share=1)
    assert inputs.std() > 0.1
    torch.testing.assert_close(F.avg_pool2d(targets, (2, 3)), inputs)


def test_muon_updates_stacked_weights_independently_and_skips_overflowed_steps():
    torch.manual_seed(0)
    initial, gradients = torch.randn(2, 3, 16, 16, 3, 3)

    def run_step(indices, gain=1.0):
        weights = [initial[index].clone().requires_grad_() for index in indices]
        optimizer, scaler = Muon(weights, torch.tensor(0.1), 0.1), torch.GradScaler("cpu")
        scaler.scale((torch.stack(weights) * gradients[indices] * gain).sum()).backward()
        scaler.step(optimizer)
        return torch.stack(weights)

    together = run_step([0, 1, 2])
    assert (together - initial).abs().max() > 0.01
    torch.testing.assert_close(together[1:2], run_step([1]))
    assert run_step([0, 1, 2], gain=1e38).equal(initial)
