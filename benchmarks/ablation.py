"""The paper's Table 2 on a small global-plugin model, and the runtime's two defaults with it.

One model learns from pairs at x2, 3 and 4. Four copies then continue for the same number of steps,
each with its own losses. None sees a target image at x6 or x8.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import torch

import aris_deploy
from aris_deploy.evaluation.baselines import bicubic
from aris_deploy.evaluation.protocol import Resize, compute_mean_psnr, read_directory
from aris_deploy.training.loop import train
from aris_deploy.training.recipe import TrainingConfig
from benchmarks.report import Report

UNPAIRED = (6, 8)
VARIANTS = {
    "pairs only": ((), ()),
    "with down-consistency": (UNPAIRED, ()),
    "with up-consistency": ((), UNPAIRED),
    "with both": (UNPAIRED, UNPAIRED),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with train/ and test/Set14")
    parser.add_argument("runs", type=Path, help="a directory for the runs, which resume")
    options = parser.parse_args()
    first = TrainingConfig(
        data=str(options.data / "train"),
        output=str(options.runs / "first"),
        backbone="conv",
        backbone_settings={"features": 16, "blocks": 2},
        plugin="global",
        plugin_settings={"heads": 2, "encoder_layers": 1, "decoder_layers": 1, "feed_forward": 144},
        batch=2,
        crop_candidates=3,
        steps=1500,
        muon_rate=0.01,
        rate=0.002,
        warm_up=20,
        decay_share=0.5,
    )
    train(first)
    report = Report("ablation", torch.device("cpu"))
    images = read_directory(options.data / "test/Set14")

    def add(case: str, method: str, upscale: Resize, scales: tuple[float, ...]) -> None:
        for scale in scales:
            report.add(
                case=case,
                method=method,
                scale=scale,
                psnr=compute_mean_psnr(upscale, images, scale),
            )

    add("losses", "bicubic", bicubic, (4, *UNPAIRED))
    for name, (down, up) in VARIANTS.items():
        output = options.runs / name.replace(" ", "-")
        later = replace(
            first, backbone="", model=f"{first.output}/model.safetensors", output=str(output)
        )
        train(
            replace(
                later,
                down_scales=down,
                up_scales=up,
                steps=400,
                muon_rate=0.004,
                rate=0.001,
                seed=1,
            )
        )
        model = output / "model.safetensors"
        add("losses", name, aris_deploy.load(model, direct=True), (4, *UNPAIRED))
    add("tiling", "stride 24", aris_deploy.load(model), (4,))
    add("tiling", "the paper's", aris_deploy.load(model, tiling="paper"), (4,))
    for name, direct in (("resampled", False), ("--direct", True)):
        add("untrained", name, aris_deploy.load(model, direct=direct), (3.5, 5, 7))


if __name__ == "__main__":
    main()
