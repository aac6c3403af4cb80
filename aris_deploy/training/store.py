"""The training images, in one buffer on the device. Larger data sets stream through it."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aris_deploy.core.errors import InputError
from aris_deploy.evaluation.protocol import Pixels, read_rgb
from aris_deploy.training.recipe import TrainingConfig
from aris_deploy.training.synthetic import IMAGE_GENERATORS, IMAGE_SIZE, draw_synthetic_image

# A pixel is one int32, so that one gather reads its three channels.
PIXEL_BYTES = 4
SHARD_STEPS = 500
# Keeps photographs eligible where `generated_share` is 1 and no synthetic image is large enough.
MIN_PHOTO_WEIGHT = 1e-6


def _pack_pixels(image: Pixels) -> NDArray[np.int32]:
    return np.pad(image, ((0, 0), (0, 0), (0, 1))).view("<i4")[..., 0]


class ImageStore:
    """Holds one shard of the photographs, and all synthetic images.

    The tensors keep their addresses, so a CUDA graph sees each new shard.

    Attributes:
        checksum: Identifies the photographs and their order.
        pixels: The images' packed pixels, concatenated.
        sizes: (images, 2): heights and widths. Unused rows are 0.
        offsets: (images,): each image's first index in `pixels`.
        weights: (images,): the relative probability of drawing each image.
    """

    def __init__(self, paths: Sequence[Path], recipe: TrainingConfig, device: torch.device) -> None:
        self._paths, self._recipe = paths, recipe
        self._capacity = int(recipe.data_gib * 2**30) // PIXEL_BYTES
        self._cached: dict[int, NDArray[np.int32]] = {}
        self._shapes: list[tuple[int, ...]] = []
        self.checksum = 0
        self._scan_photos()
        self._shards = self._split_into_shards()
        self._synthetic_images = self._draw_synthetic_images()
        self._loaded_shard: int | None = None
        self._prefetched: dict[int, Future[list[NDArray[np.int32]]]] = {}
        self._prefetcher = ThreadPoolExecutor(1)

        image_count = max(map(len, self._shards)) + len(self._synthetic_images)
        pixel_count = max(map(self._count_pixels, self._shards))
        pixel_count += len(self._synthetic_images) * IMAGE_SIZE**2
        create_tensor = partial(torch.zeros, device=device)
        self.pixels: Tensor = create_tensor(pixel_count, dtype=torch.int32)
        self.sizes: Tensor = create_tensor(image_count, 2, dtype=torch.int64)
        self.offsets: Tensor = create_tensor(image_count, dtype=torch.int64)
        self.weights: Tensor = create_tensor(image_count)

    def load_shard(self, step: int) -> None:
        """Make the shard for `step` resident, and start decoding the next one."""
        shard = step // SHARD_STEPS % len(self._shards)
        if shard == self._loaded_shard:
            return
        future = self._prefetched.pop(shard, None)
        photos = future.result() if future else self._read_shard(shard)
        self._upload_images(photos)
        self._loaded_shard, self._cached = shard, {}
        if len(self._shards) > 1:
            following = (shard + 1) % len(self._shards)
            self._prefetched = {following: self._prefetcher.submit(self._read_shard, following)}

    def _scan_photos(self) -> None:
        """Decode every file once, and cache the images while they all fit one shard."""
        pixel_count = 0
        for index, image in enumerate(_map_in_threads(read_rgb, self._paths)):
            self.checksum += (index + 1) * zlib.crc32(image.tobytes())
            self._shapes.append(image.shape[:2])
            pixel_count += image.shape[0] * image.shape[1]
            if pixel_count <= self._capacity:
                self._cached[index] = _pack_pixels(image)

    def _split_into_shards(self) -> list[list[int]]:
        """Deal the images out by size, so that each shard has some for the largest crops."""
        recipe = self._recipe
        order = sorted(range(len(self._shapes)), key=lambda index: -min(self._shapes[index]))
        for index in order:
            if self._count_pixels([index]) > self._capacity:
                raise InputError(f"data_gib={recipe.data_gib:g} cannot hold {self._paths[index]}")
        shard_count = max(-(-self._count_pixels(order) // max(self._capacity, 1)), 1)
        while True:
            shards = [order[first::shard_count] for first in range(shard_count)]
            if max(map(self._count_pixels, shards)) <= self._capacity:
                break
            shard_count += 1
        length = recipe.max_crop_length
        if not all(shard and min(self._shapes[shard[0]]) >= length for shard in shards):
            count = f"{shard_count} non-validation images" if shard_count > 1 else ""
            raise InputError(
                f"data must contain {count or 'a non-validation image'} of at least "
                f"{length}x{length} pixels for side={recipe.side} "
                f"and pair_scales={recipe.pair_scales}"
            )
        return shards

    def _draw_synthetic_images(self) -> list[NDArray[np.int32]]:
        recipe = self._recipe
        if not recipe.generated_share:
            return []
        if (length := recipe.side * min(recipe.pair_scales)) > IMAGE_SIZE:
            raise InputError(
                f"generated_share={recipe.generated_share} requires crops of at most "
                f"{IMAGE_SIZE} pixels, but side * min(pair_scales) is {length:g}"
            )
        jobs = list(product(IMAGE_GENERATORS, range(recipe.generated_count)))
        return list(_map_in_threads(lambda job: _pack_pixels(draw_synthetic_image(*job)), jobs))

    def _count_pixels(self, indices: Sequence[int]) -> int:
        return sum(self._shapes[index][0] * self._shapes[index][1] for index in indices)

    def _read_shard(self, shard: int) -> list[NDArray[np.int32]]:
        def read_photo(index: int) -> NDArray[np.int32]:
            if index in self._cached:
                return self._cached[index]
            return _pack_pixels(read_rgb(self._paths[index]))

        return list(_map_in_threads(read_photo, self._shards[shard]))

    def _upload_images(self, photos: list[NDArray[np.int32]]) -> None:
        images, share = photos + self._synthetic_images, self._recipe.generated_share
        offsets = np.cumsum([0, *(image.size for image in images)])
        for image, offset in zip(images, offsets, strict=False):
            self.pixels[offset : offset + image.size] = torch.from_numpy(image).flatten()
        self.sizes.zero_()[: len(images)] = torch.tensor([image.shape for image in images])
        self.offsets[: len(images)] = torch.from_numpy(offsets[:-1])
        self.weights[: len(photos)] = max(1 - share, MIN_PHOTO_WEIGHT) / len(photos)
        self.weights[len(photos) :] = share / max(len(self._synthetic_images), 1)


def _map_in_threads[T, R](function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Yield the results in order. At most one result per thread is pending."""
    thread_count = torch.get_num_threads()
    with ThreadPoolExecutor(thread_count) as pool:
        for start in range(0, len(items), thread_count):
            yield from pool.map(function, items[start : start + thread_count])
