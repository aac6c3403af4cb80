"""Evaluation figures: scores by scale, and side-by-side crops."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from aris_deploy.evaluation.metrics import compute_luma
from aris_deploy.evaluation.protocol import Pixels
from aris_deploy.system.atomic import write_atomically
from aris_deploy.system.imports import import_optional

CROP_SIZE = 128
ZOOM = 2
LABEL_HEIGHT = 24

Scores = Mapping[float, Mapping[str, float]]


def plot_scores(curves: Mapping[str, Scores], path: Path) -> None:
    """Plot PSNR and SSIM to `path`. `curves` maps a label to {scale: {"psnr": _, "ssim": _}}."""
    figure = import_optional("matplotlib.figure", "plots", "a plot").Figure(
        (9, 3.6), layout="constrained"
    )
    for axes, metric in zip(figure.subplots(1, 2), ("psnr", "ssim"), strict=True):
        for name, scores in curves.items():
            scales = sorted(scores)
            label = name.replace("$", r"\$")  # Matplotlib parses $...$ as mathtext
            axes.plot(scales, [scores[scale][metric] for scale in scales], "o-", label=label)
        axes.set(xlabel="scale", ylabel={"psnr": "PSNR (dB)", "ssim": "SSIM"}[metric])
        axes.legend()
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path)


def compose_comparison(results: Mapping[str, Pixels], target: Pixels) -> Image.Image:
    """Return one labeled row of crops, from each of `results` and from `target`.

    All images have shape (height, width, 3). The crop maximizes the target's vertical gradient.
    """
    gradient = np.abs(np.diff(compute_luma(target), axis=0))
    offsets = [
        range(0, max(length - CROP_SIZE, 0) + 1, CROP_SIZE // 4) for length in target.shape[:2]
    ]
    crops = [
        np.s_[top : top + CROP_SIZE, left : left + CROP_SIZE]
        for top in offsets[0]
        for left in offsets[1]
    ]
    crop = max(crops, key=lambda crop: gradient[crop].sum())
    panels = {**results, "target": target}
    row = np.concatenate([panel[crop] for panel in panels.values()], axis=1)
    row = row.repeat(ZOOM, axis=0).repeat(ZOOM, axis=1)
    comparison = Image.fromarray(
        np.pad(row, ((LABEL_HEIGHT, 0), (0, 0), (0, 0)), constant_values=255)
    )
    for index, name in enumerate(panels):
        position = index * comparison.width // len(panels) + 4, 3
        ImageDraw.Draw(comparison).text(position, name, "black", ImageFont.load_default(16))
    return comparison
