"""The public `Upscaler`: request validation, and the caller's image types."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, overload

import numpy as np
from PIL import Image

from aris_deploy.core.errors import InputError
from aris_deploy.core.geometry import Shape
from aris_deploy.images.limits import check_pixels
from aris_deploy.images.pillow import to_image_batch
from aris_deploy.images.reading import read_pillow_image
from aris_deploy.models.config import ModelConfig
from aris_deploy.runtime.backends.base import Backend
from aris_deploy.runtime.fingerprint import ModelFingerprint
from aris_deploy.runtime.job import Geometry, RenderJob, create_geometry
from aris_deploy.runtime.options import RuntimeOptions
from aris_deploy.runtime.pipeline import PipelineBuilder
from aris_deploy.runtime.renderer import ProgressCallback, Renderer, ScheduleCache
from aris_deploy.runtime.session import Session
from aris_deploy.runtime.target import Request, parse_input_size
from aris_deploy.runtime.tiling import STRIDES_PER_TILE
from aris_deploy.system.memory import parse_bytes

CACHED_GEOMETRIES = 64


class Upscaler(Renderer):
    """A loaded model, created by `aris_deploy.load`. Concurrent calls are serialized."""

    def __init__(self, backend: Backend, options: RuntimeOptions = RuntimeOptions()) -> None:  # noqa: B008
        tiling, spec = options.tiling, backend.config.spec
        if tiling not in STRIDES_PER_TILE:
            raise InputError(f"tiling must be one of {', '.join(STRIDES_PER_TILE)}, got {tiling!r}")
        super().__init__(
            backend, None if options.max_memory is None else parse_bytes(options.max_memory)
        )
        self.max_pixels = options.max_pixels
        self.fingerprint = ModelFingerprint(options)
        limits = backend.capabilities.limits
        builder = PipelineBuilder(
            spec, tiling, options.direct, options.consistent, limits, options.tile_size
        )
        self._get_cached_geometry = lru_cache(CACHED_GEOMETRIES)(partial(create_geometry, builder))
        self._gpu_schedule = ScheduleCache()

    @property
    def config(self) -> ModelConfig:
        return self.backend.config

    @overload
    def __call__(
        self, image: str | os.PathLike[str], scale: float | None = None, **options: Any
    ) -> Image.Image: ...

    @overload
    def __call__[ImageType](
        self, image: ImageType, scale: float | None = None, **options: Any
    ) -> ImageType: ...

    def __call__(
        self,
        image: Any,
        scale: float | None = None,
        *,
        out: Any = None,
        progress: ProgressCallback | None = None,
        **options: Any,
    ) -> Any:
        """Resize an image or a batch. Exactly one of `scale`, `size` and `fit` is required.

        A fixed-scale model needs none of them, and then runs at its own scale.

        Args:
            image: A PIL image, the path of a still image, a NumPy or CuPy array in HW, HWC or NHWC
                layout, or a torch tensor in HW, CHW or NCHW layout. Float values are in 0..1.
            scale: The output pixels per input pixel, on both axes.
            size: The output's (width, height). If one is None, the aspect ratio is preserved.
            fit: The output's maximum (width, height). The aspect ratio is preserved.
            box: The region to render, as (left, top, right, bottom) in input pixels.
            multiple: The output's width and height are rounded to multiples of this.
            padding: `wrap` continues the image periodically, so that the result tiles.
            alpha: `separate` treats the last of 2 or 4 channels as data, not as transparency.
            out: An array with the result's type, dtype and shape, which is written and returned.
            progress: Called after each block with the finished and the total pixel count.

        Returns:
            The resized image, with the type, dtype and axis order of `image`; for a path, a PIL
            image.

        Raises:
            InputError: An argument is invalid. `BudgetError` if `max_memory` is too small.
            OutOfMemoryError: The result or the minimum plan exceeds the free memory.
            NonFiniteError: The output is not finite, and no fallback precision remains.
        """
        request = Request(scale, **options)
        if isinstance(image, str | os.PathLike):
            image = read_pillow_image(Path(image), self.max_pixels)
        source = to_image_batch(image)
        geometry = self._get_geometry(
            source.shape, request, source.channels, source.max_value, len(source.pixels)
        )
        result = source.get_output(geometry.target.shape, out)
        # On a CPU, exceeding the free memory kills the process, so every call measures it again.
        cache = ScheduleCache() if str(self.backend.device) == "cpu" else self._gpu_schedule
        job = RenderJob(source, result, geometry)
        self.render_job(job, cache, source.is_high_bit_depth, progress)
        return result.to_input_type() if out is None else out

    def create_session(
        self,
        input_size: Sequence[int],
        scale: float | None = None,
        *,
        batch_size: int = 1,
        **options: Any,
    ) -> Session:
        """Plan once for many frames of one size.

        Args:
            input_size: The frames' (width, height).
            scale: As for a call, and so are `size`, `fit`, `box`, `multiple`, `padding`, `alpha`.
            batch_size: The frames that are rendered at once, as far as the memory allows.

        Raises:
            InputError: An argument is invalid. `BudgetError` if `max_memory` is too small.
            OutOfMemoryError: The minimum plan exceeds the free memory.
        """
        shape, request = parse_input_size(input_size), Request(scale, **options)
        return Session(self, partial(self._get_geometry, shape, request), batch_size)

    def warmup(self, size: Sequence[int] = (96, 96), scales: Sequence[float] = (2, 4)) -> None:
        """Run compilation, autotuning and graph capture ahead of the first real call.

        Args:
            size: The expected inputs' (width, height).
            scales: The expected scales.
        """
        self.enable_tuning()
        for scale in scales:
            # A CUDA graph is captured when a shape repeats.
            for _ in range(1 if str(self.backend.device) == "cpu" else 2):
                self(np.zeros((size[1], size[0], 3), np.uint8), scale)

    def complete_request[RequestType: Request](self, request: RequestType) -> RequestType:
        """Give a request without a size the scale of a fixed-scale model."""
        if request.has_size:
            return request
        if (fixed := self.config.spec.fixed) is None:
            raise InputError("pass either a scale, a size or a fit: this model has no fixed scale")
        return replace(request, scale=fixed.scale)

    def _get_geometry(
        self, source: Shape, request: Request, channels: int, max_value: int, frame_count: int = 1
    ) -> Geometry:
        target = self.complete_request(request).resolve_target(source)
        for name, shape in (("input", source), ("output", target.shape)):
            check_pixels(name, [shape] * frame_count, self.max_pixels)
        return self._get_cached_geometry(
            source, target, channels, max_value, request.padding, request.alpha
        )
