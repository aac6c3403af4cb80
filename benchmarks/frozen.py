"""A fixed-scale checkpoint with a trained plugin, beside that checkpoint followed by a resample."""

import argparse
from itertools import product
from pathlib import Path

import torch

import aris_deploy
from aris_deploy.evaluation.baselines import bicubic
from aris_deploy.evaluation.protocol import Resize, compute_mean_psnr
from aris_deploy.training.loop import train
from aris_deploy.training.recipe import read_recipe
from benchmarks.quality import read_validation_crops
from benchmarks.report import Report

SCALES = 1.5, 2.6
SETTINGS = {"steps": 1000, "side": 32, "pair_scales": (1, 4), "device": "cpu"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with train/")
    parser.add_argument("checkpoint", help="a fixed-scale model")
    parser.add_argument("run", type=Path, help="a directory for the run, which resumes")
    options = parser.parse_args()
    paths = {"data": str(options.data / "train"), "output": str(options.run)}
    train(read_recipe("frozen", SETTINGS | paths | {"backbone": options.checkpoint}))
    methods: dict[str, Resize] = {
        "bicubic": bicubic,
        "fixed scale, then resample": aris_deploy.load(options.checkpoint),
        "aris train frozen": aris_deploy.load(options.run / "model.safetensors"),
    }
    report, images = Report("frozen", torch.device("cpu")), read_validation_crops(options.data)
    for (name, upscale), scale in product(methods.items(), SCALES):
        psnr = compute_mean_psnr(upscale, images, scale)
        report.add(case="frozen", method=name, scale=scale, psnr=psnr)


if __name__ == "__main__":
    main()
