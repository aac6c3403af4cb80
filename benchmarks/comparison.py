"""Quality against time on Set14 at x4: the bundled models, the baselines and other checkpoints."""

import argparse
from pathlib import Path
from statistics import fmean, median

import aris_deploy
from aris_deploy.evaluation.baselines import BASELINES
from aris_deploy.evaluation.datasets import find_dataset
from aris_deploy.evaluation.metrics import compute_psnr
from aris_deploy.evaluation.runner import evaluate_images
from aris_deploy.models import BUNDLED_MODELS
from aris_deploy.runtime.backends.selection import inspect_hardware
from benchmarks.report import Report

SCALE = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with test/Set14")
    parser.add_argument("checkpoints", nargs="*", type=Path)
    options = parser.parse_args()
    models = BUNDLED_MODELS | {path.stem: path for path in options.checkpoints}
    methods = BASELINES | {name: aris_deploy.load(path) for name, path in models.items()}
    images = list(evaluate_images(find_dataset(options.data / "test/Set14"), SCALE, methods))
    report = Report("comparison", inspect_hardware(None).device)
    for name in methods:
        report.add(
            method=name,
            psnr=fmean(image.samples[name].compute_score(compute_psnr) for image in images),
            median_s=median(image.seconds[name] for image in images),
        )


if __name__ == "__main__":
    main()
