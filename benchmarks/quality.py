"""The bundled models' PSNR: by the paper's protocol, and on degraded inputs beside Lanczos."""

import argparse
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

import aris_deploy
from aris_deploy.evaluation.baselines import bicubic, lanczos
from aris_deploy.evaluation.degradations import parse_degradation
from aris_deploy.evaluation.protocol import (
    Pixels,
    Resize,
    compute_mean_psnr,
    read_directory,
    read_rgb,
)
from aris_deploy.images.discovery import find_image_files
from aris_deploy.models import BUNDLED_MODELS
from aris_deploy.runtime.backends.selection import DTYPES, inspect_hardware
from aris_deploy.training.data import split_for_validation
from aris_deploy.training.synthetic import IMAGE_GENERATORS, draw_synthetic_image
from benchmarks.report import Report

SETS = ("Set5", "Set14", "B100")
SCALES = (2, 3, 4, 6, 8)
DEGRADATIONS = ("jpeg:90", "jpeg:75", "jpeg:50", "webp:75", "box", "nearest", "aliased", "noise:5")
SWEEP = (
    1.1,
    1.25,
    1.5,
    1.75,
    2,
    2.25,
    2.5,
    2.75,
    3,
    3.5,
    4,
    4.5,
    5,
    5.5,
    6,
    7,
    7.5,
    8,
    8.5,
    10,
    12,
    16,
)
# Model-labelled, by the number of the image in its set.
SUBJECTS = {
    "nature": ("B100", (*range(4, 11), 12, 13, 15, 16, 17, 18, 20, *range(25, 31))),
    "buildings": ("B100", (3, 11, 14, 21, 22, 34, 45, 69, 91, 92, 95, 100)),
    "text": ("Set14", (13,)),
    "patterns": ("Set14", (2, 14)),
}


def group_by_subject(sets: dict[str, list[Pixels]]) -> dict[str, list[Pixels]]:
    """Images by subject. None was trained on."""
    seeds = range(2**31, 2**31 + 8)  # training counts its seeds from 0
    return {
        **{
            subject: [sets[name][number - 1] for number in numbers]
            for subject, (name, numbers) in SUBJECTS.items()
        },
        **{
            f"generated {kind}": [draw_synthetic_image(kind, seed) for seed in seeds]
            for kind in IMAGE_GENERATORS
        },
    }


def read_validation_crops(data: Path) -> list[Pixels]:
    """Return the top-left 192 pixels of each image of the validation split."""
    _, paths = split_for_validation(find_image_files(data / "train"))
    return [np.ascontiguousarray(read_rgb(path)[:192, :192]) for path in paths]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="a directory with train/ and test/Set5, Set14, B100"
    )
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    device = inspect_hardware(options.device).device
    report, load = Report("quality", device), partial(aris_deploy.load, device=str(device))
    models: dict[str, Resize] = {name: load(name, precision="fp32") for name in BUNDLED_MODELS}
    methods: dict[str, Resize] = {"bicubic": bicubic, **models}

    def add(case: str, name: str, images: list[Pixels], scale: float) -> None:
        scores = {
            method: compute_mean_psnr(upscale, images, scale) for method, upscale in methods.items()
        }
        report.add(case=case, set=name, scale=scale, **scores)

    sets = {name: read_directory(options.data / "test" / name) for name in SETS}
    for name, scale in product(sets, SCALES):
        add("test", name, sets[name], scale)
    for name, scale in product(DEGRADATIONS, (2, 3)):
        scores = {
            method: compute_mean_psnr(upscale, sets["Set14"], scale, parse_degradation(name))
            for method, upscale in {"Lanczos": lanczos, **models}.items()
        }
        report.add(case="degraded", set=name, scale=scale, **scores)
    for name, images in group_by_subject(sets).items():
        add("content", name, images, 4)
    validation = read_validation_crops(options.data)
    for fraction in SWEEP:
        add("sweep", "validation", validation, fraction)

    variants: dict[str, dict[str, Any]] = {name: {"precision": name} for name in DTYPES}
    variants["fp32, --consistent"] = {"precision": "fp32", "consistent": True}
    for name, settings in variants.items():
        scores = {
            model: compute_mean_psnr(load(model, **settings), sets["Set5"], 4) for model in models
        }
        report.add(case="variant", set=name, scale=4, **scores)


if __name__ == "__main__":
    main()
