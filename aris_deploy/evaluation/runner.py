"""Scoring and timing of upscalers on a data set."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from aris_deploy.core.errors import InputError
from aris_deploy.evaluation.datasets import Dataset
from aris_deploy.evaluation.protocol import (
    EvaluationSample,
    Pixels,
    Resize,
    create_pair,
    matlab_downsample,
    read_rgb,
)

# Tools crop targets to a multiple of their scale, or of 12 to serve x2, x3 and x4 at once.
MAX_CROP_MULTIPLE = 12


@dataclass(frozen=True)
class ImageResult:
    """One target's results. The mappings are keyed by the method's name."""

    path: Path
    samples: dict[str, EvaluationSample]
    seconds: dict[str, float]


def evaluate_images(
    dataset: Dataset,
    scale: float,
    methods: Mapping[str, Resize],
    degradation: Resize | None = None,
    outputs: Mapping[str, Mapping[Path, Path]] | None = None,
) -> Iterator[ImageResult]:
    """Run each method on each image of `dataset`.

    Args:
        dataset: The targets, and their ready-made inputs if it has any.
        scale: The scale factor, above 1.
        methods: The upscalers.
        degradation: Makes the inputs, in place of the ready-made ones or MATLAB's downsampling.
        outputs: For each other tool, the file that holds its result for each target.
    """
    for path, input_path in dataset.get_pairs(scale).items():
        if input_path and not degradation:
            source = read_rgb(input_path)
            target = _crop_to_input(read_rgb(path), source, scale, input_path)
        else:
            source, target = create_pair(read_rgb(path), scale, degradation or matlab_downsample)
        samples, seconds = {}, {}
        for name, upscale in methods.items():
            start_time = time.perf_counter()
            result = upscale(source, size=(target.shape[1], target.shape[0]))
            seconds[name] = time.perf_counter() - start_time
            samples[name] = EvaluationSample(result, target, scale)
        for name, files in (outputs or {}).items():
            samples[name] = _read_output(files[path], target, scale)
        yield ImageResult(path, samples, seconds)


def _crop_to_input(target: Pixels, source: Pixels, scale: float, path: Path) -> Pixels:
    height, width = (round(length * scale) for length in source.shape[:2])
    excess = len(target) - height, target.shape[1] - width
    if min(excess) < 0 or max(excess) >= max(scale, MAX_CROP_MULTIPLE):
        raise InputError(
            f"{path} is {_format_size(source)}, which is not 1/{scale:g} of its "
            f"{_format_size(target)} target"
        )
    return target[:height, :width]


def _read_output(path: Path, target: Pixels, scale: float) -> EvaluationSample:
    result = read_rgb(path)
    if max(abs(result.shape[axis] - target.shape[axis]) for axis in (0, 1)) >= max(
        scale, MAX_CROP_MULTIPLE
    ):
        raise InputError(
            f"{path} is {_format_size(result)}, but its target is {_format_size(target)}"
        )
    height, width = map(min, result.shape[:2], target.shape[:2])
    return EvaluationSample(result[:height, :width], target[:height, :width], scale)


def _format_size(image: Pixels) -> str:
    return f"{image.shape[1]}x{image.shape[0]}"
