"""Training batches, made on the device from torch's random state, without synchronizing."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from aris_deploy.core.geometry import Shape
from aris_deploy.models.spec import ModelSpec
from aris_deploy.training import degradations
from aris_deploy.training.randomness import BatchRandom
from aris_deploy.training.recipe import TrainingConfig
from aris_deploy.training.store import ImageStore
from aris_kernels import Positions, per_sample

VALIDATION_INTERVAL = 25
ANISOTROPIC_FRACTION = 0.1
# Of the crops whose colors are changed.
GRAY_FRACTION = 0.2
# Above this scale, only a window of each crop is decoded.
WINDOW_SCALE = 2.5
# In gray levels per input pixel. The conv backbone's response is proportional to contrast, so steep
# ramps outside 0..255 also train it for shallow ones, where a shift causes too small a loss.
RAMP_SLOPE = 30
# The samples along each axis from which a candidate crop's detail is estimated.
DETAIL_SAMPLE_COUNT = 32


def split_for_validation[T](items: list[T]) -> tuple[list[T], list[T]]:
    """Return (training, validation), where validation is every `VALIDATION_INTERVAL`-th item."""
    training = [item for index, item in enumerate(items) if index % VALIDATION_INTERVAL]
    return training, items[::VALIDATION_INTERVAL]


class Window(NamedTuple):
    """The output pixels that are decoded. The tensors are (crops, 2, 1): rows, then columns."""

    shape: Shape
    starts: Tensor  # the first pixel's index in the crop's whole output; it may be negative
    steps: Tensor  # input pixels per output pixel

    def get_centers(self, axis: int, cell_size: int = 1) -> Tensor:
        """Return the input coordinates, (crops, cells), of cells of `cell_size` output pixels."""
        pixels = torch.arange(0, self.shape[axis], cell_size, device=self.starts.device)
        return (self.starts[:, axis] + pixels + cell_size / 2) * self.steps[:, axis] - 0.5

    def locate(self, cell_size: int) -> tuple[Positions, Positions]:
        rows, columns = (
            Positions.from_centers(
                self.get_centers(axis, cell_size), self.steps[:, axis] * cell_size
            )
            for axis in (0, 1)
        )
        return rows, columns


class Batch(NamedTuple):
    """White is 1."""

    inputs: Tensor  # (crops, 3, side, side)
    targets: Tensor  # (crops, 3, *window.shape)
    window: Window
    mask: Tensor  # (crops, 1, *window.shape): the pixels whose result equals the whole output's


class Crops(NamedTuple):
    """Flipped and transposed rectangles of the store. Pairs are (crops, 2, 1)."""

    offsets: Tensor  # (crops, 1, 1): the index of the first pixel
    strides: Tensor
    lengths: Tensor


class CropSampler:
    def __init__(
        self, store: ImageStore, recipe: TrainingConfig, spec: ModelSpec, random: BatchRandom
    ) -> None:
        self._store, self._recipe, self._spec, self._random = store, recipe, spec, random
        self._jpeg = degradations.JpegCodec(random.device)

    def sample_batch(self, shape: Shape | None) -> Batch:
        """Return whole targets of `shape`, or if it is None, windows at a scale per crop."""
        recipe, random = self._recipe, self._random
        if shape:
            lengths = torch.where(self._arange(2) == 0, *shape)[:, None]
            lengths = lengths.expand(recipe.batch // random.world_size, 2, 1)
            starts, max_length = torch.zeros_like(lengths), max(shape)
            mask = torch.ones(len(lengths), 1, *shape, device=random.device)
        else:
            lengths, max_length = self._sample_lengths(), recipe.max_crop_length
            starts, mask = self._sample_windows(lengths)
        window = Window((mask.shape[2], mask.shape[3]), starts, recipe.side / lengths)

        crops, channels = self._sample_crops(lengths), self._sample_channels()
        sources = self._read_pixels(crops, self._arange(max_length), channels)
        inputs = self._degrade(self._downsample(sources, lengths))
        targets = self._read_pixels(crops, starts + self._arange(max(window.shape)), channels)
        targets = targets[..., : window.shape[0], : window.shape[1]]
        inputs, targets = self._insert_dither(inputs, targets, window)
        inputs, targets = self._insert_ramps(inputs, targets, window)
        return Batch(inputs / 255, targets / 255, window, mask)

    def _arange(self, length: int) -> Tensor:
        return torch.arange(length, device=self._random.device)

    def _sample_lengths(self) -> Tensor:
        recipe, random = self._recipe, self._random
        min_scale, max_scale = min(recipe.pair_scales), max(recipe.pair_scales)
        # Beta(1.5, 1.5) in log scale favors the middle of the range, which is used most.
        radius, angle = random.draw_uniform(2, 1).sqrt(), math.pi * random.draw_uniform(2, 1)
        scales = min_scale * (max_scale / min_scale) ** (0.5 + 0.5 * radius * angle.cos())
        integers = scales.round().clamp(min=2).clamp(min_scale, max_scale)
        scales = random.choose(recipe.integer_share, integers, scales)
        scales = random.choose(ANISOTROPIC_FRACTION, scales, scales[:, :1])
        return (scales * recipe.side).round().long().clamp(1, recipe.max_crop_length)

    def _sample_windows(self, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return each window's first pixel, and the mask of its valid pixels."""
        scales, cell_size = self._recipe.pair_scales, self._spec.tail_scale
        scale, halo = min(max(WINDOW_SCALE, min(scales)), max(scales)), self._spec.tail_halo
        size = max(math.ceil(self._recipe.side * scale / cell_size), 2 * halo + 2)
        query_counts = (lengths + cell_size - 1) // cell_size
        slack, position = query_counts - size, self._random.draw_uniform(2, 1)
        # A window that exceeds the output is aligned with one border, to have its zero padding.
        starts = torch.where(slack < 0, slack * (position < 0.5), (position * (slack + 1)).long())
        first = torch.where(starts == 0, 0, starts.clamp(min=0) + halo)
        stop = torch.where(
            starts == slack, query_counts, query_counts.minimum(starts + size) - halo
        )
        pixels = starts * cell_size + self._arange(size * cell_size)
        is_valid = (pixels >= first * cell_size) & (pixels < lengths.minimum(stop * cell_size))
        mask = is_valid[:, 0, None, :, None] & is_valid[:, 1, None, None, :]
        return starts * cell_size, mask.float()

    def _sample_crops(self, lengths: Tensor) -> Crops:
        """Return for each crop the most detailed of `crop_candidates`."""
        candidates = [self._sample_candidate(lengths) for _ in range(self._recipe.crop_candidates)]
        if len(candidates) == 1:
            return candidates[0]
        indices = self._arange(DETAIL_SAMPLE_COUNT) * lengths // DETAIL_SAMPLE_COUNT
        green = self._arange(2)[None, 1:]
        variations = [
            self._read_pixels(crops, indices, green).diff().abs().sum((1, 2, 3))
            for crops in candidates
        ]
        best = torch.stack(variations).argmax(0)[None, :, None, None]
        return Crops(
            *(
                torch.stack(values).take_along_dim(best, 0)[0]
                for values in zip(*candidates, strict=True)
            )
        )

    def _sample_candidate(self, lengths: Tensor) -> Crops:
        store, random = self._store, self._random
        is_large_enough = store.sizes.amin(1) >= lengths.amax(1)
        cumulative = (store.weights * is_large_enough).double().cumsum(1)
        index = (cumulative <= random.draw_uniform(1) * cumulative[:, -1:]).sum(1)
        sizes = store.sizes[index][..., None]
        strides = torch.cat([sizes[:, 1:], torch.ones_like(sizes[:, 1:])], 1)
        is_transposed = random.draw_uniform(1, 1) < 0.5
        sizes, strides = (pair.flip(1).where(is_transposed, pair) for pair in (sizes, strides))
        origins = (random.draw_uniform(2, 1).double() * (sizes - lengths + 1)).long()
        is_flipped = random.draw_uniform(2, 1) < 0.5
        offsets = ((origins + is_flipped * (lengths - 1)) * strides).sum(1, keepdim=True)
        return Crops(
            store.offsets[index, None, None] + offsets,
            torch.where(is_flipped, -strides, strides),
            lengths,
        )

    def _sample_channels(self) -> Tensor:
        """Return (crops, 3): the stored channel that each of red, green and blue is read from."""
        random, identity = self._random, self._arange(3)[None]
        changed = random.choose(GRAY_FRACTION, identity[:, 1:2], random.draw_uniform(3).argsort(1))
        return random.choose(self._recipe.color_share, changed, identity)

    def _read_pixels(self, crops: Crops, indices: Tensor, channels: Tensor) -> Tensor:
        """Return (crops, channels, n, n). `indices` broadcasts to (crops, 2, n), and is clamped."""
        offsets = indices.clamp(min=0).minimum(crops.lengths - 1) * crops.strides
        packed = self._store.pixels[(crops.offsets + offsets[:, 0, :, None]) + offsets[:, 1, None]]
        return (packed[:, None] >> (8 * channels.int())[..., None, None]).byte().float()

    def _downsample(self, sources: Tensor, lengths: Tensor) -> Tensor:
        recipe, indices = self._recipe, self._arange(sources.shape[-1])
        scale = lengths[..., None] / recipe.side
        offset = (indices + 0.5) / scale - (self._arange(recipe.side)[:, None] + 0.5)
        weights = degradations.evaluate_cubic(offset.abs())
        for share, evaluate_kernel in (
            (recipe.kernel_share, degradations.evaluate_random_kernel),
            (recipe.nearest_share, degradations.evaluate_nearest_kernel),
        ):
            if share:
                others = evaluate_kernel(offset, scale, self._random)
                weights = self._random.choose(share, others, weights)
        weights = weights * (indices < lengths[..., None])
        weights = weights / weights.sum(-1, keepdim=True)
        narrow = (sources.flatten(1, 2) @ weights[:, 1].mT).unflatten(1, (3, -1))
        return (weights[:, 0, None] @ narrow).round().clamp(0, 255)

    def _degrade(self, inputs: Tensor) -> Tensor:
        recipe, random = self._recipe, self._random
        if recipe.noise_share:
            noisy = degradations.add_noise(inputs, recipe.noise_sigma, random)
            inputs = random.choose(recipe.noise_share, noisy, inputs)
        if recipe.jpeg_share:
            # High qualities are the more common.
            low, high = recipe.jpeg_quality
            quality = high - (high - low) * random.draw_uniform() ** 1.4
            compressed = self._jpeg.compress(inputs, quality, random)
            inputs = random.choose(recipe.jpeg_share, compressed, inputs)
        return inputs

    def _insert_dither(
        self, inputs: Tensor, targets: Tensor, window: Window
    ) -> tuple[Tensor, Tensor]:
        """Downsampling never produces dither, so its target is the cubic interpolation."""
        if not self._recipe.dither_share:
            return inputs, targets
        is_dithered = self._random.draw_uniform(1, 1, 1) < self._recipe.dither_share
        dithered = degradations.apply_dither(inputs, self._random)
        cubic = per_sample.add_cubic(torch.zeros_like(targets), dithered, *window.locate(1))
        return dithered.where(is_dithered, inputs), cubic.where(is_dithered, targets)

    def _insert_ramps(
        self, inputs: Tensor, targets: Tensor, window: Window
    ) -> tuple[Tensor, Tensor]:
        if not self._recipe.ramp_share:
            return inputs, targets
        random, side = self._random, self._recipe.side
        slopes = (
            RAMP_SLOPE * random.draw_normal(2, 3, 1, 1) * random.draw_uniform(2, 3, 1, 1).round()
        )

        def create_ramp(rows: Tensor, columns: Tensor) -> Tensor:
            rows, columns = rows[:, None, :, None] - side / 2, columns[:, None, None] - side / 2
            return 128 + slopes[:, 0] * rows + slopes[:, 1] * columns

        is_ramp = random.draw_uniform(1, 1, 1) < self._recipe.ramp_share
        return (
            create_ramp(self._arange(side)[None], self._arange(side)[None]).where(is_ramp, inputs),
            create_ramp(window.get_centers(0), window.get_centers(1)).where(is_ramp, targets),
        )
