"""`aris eval`."""

import argparse
from collections import defaultdict
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any

from tqdm import tqdm

from aris_deploy.api.loading import load
from aris_deploy.cli.options import add_model_arguments, get_load_options, parse_numbers
from aris_deploy.core.errors import InputError
from aris_deploy.evaluation.baselines import BASELINES, bicubic
from aris_deploy.evaluation.datasets import Dataset, find_dataset, find_outputs
from aris_deploy.evaluation.degradations import DEGRADATION_SYNTAX, parse_degradation
from aris_deploy.evaluation.figures import compose_comparison, plot_scores
from aris_deploy.evaluation.metrics import compute_psnr, compute_ssim
from aris_deploy.evaluation.protocol import Resize, get_border
from aris_deploy.evaluation.report import ImageScore, Scores, format_json, format_table
from aris_deploy.evaluation.runner import ImageResult, evaluate_images
from aris_deploy.models import DEFAULT_MODEL
from aris_deploy.system.atomic import check_overwrite, write_atomically
from aris_deploy.system.imports import import_optional

SUMMARY = "score models, baselines or another tool's outputs with the paper's protocol"
MAX_SCALE = 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("directories", type=Path, nargs="+", metavar="DIRECTORY", help="a data set")
    add("--scales", type=parse_numbers, default=(2, 3, 4), help="default: 2,3,4")
    add("--rgb", action="store_true", help="DIV2K's protocol: RGB, without scale + 6 border pixels")
    add("--degradation", help=f"make the inputs by {DEGRADATION_SYNTAX}")
    add(
        "--outputs",
        type=Path,
        action="append",
        default=[],
        metavar="DIRECTORY",
        help="score another tool's results; may be repeated",
    )
    add("--per-image", action="store_true", help="also print each image's scores")
    add("--json", action="store_true", help="print JSON, not a table")
    add("--plot", type=Path, metavar="FILE", help="plot the models' and bicubic's scores by scale")
    add("--crops", type=Path, metavar="DIRECTORY", help="write bicubic, model and target crops")
    add("--overwrite", action="store_true", help="replace an existing plot or crops")
    model_help = f"a model's name or file, or {', '.join(BASELINES)}; may be repeated"
    add_model_arguments(parser, model={"action": "append", "help": model_help})


def run_command(options: argparse.Namespace) -> int:
    _check_options(options)
    degradation = parse_degradation(options.degradation) if options.degradation else None
    datasets = [find_dataset(directory, options.crops) for directory in options.directories]
    names = options.model or ([] if options.outputs else [DEFAULT_MODEL])
    methods = {name: _load_method(name, options) for name in names}
    scored_methods = {"bicubic": bicubic, **methods} if options.plot else methods
    results = [
        scores
        for dataset, scale in product(datasets, dict.fromkeys(options.scales))
        for scores in _score_dataset(dataset, scale, scored_methods, degradation, options)
    ]
    requested = [scores for scores in results if scores.model != "bicubic" or "bicubic" in methods]
    print(*(format_json if options.json else format_table)(requested, options.per_image), sep="\n")
    if options.plot:
        curves: dict[str, dict[float, Any]] = defaultdict(dict)
        for scores in results:
            label = scores.model + f", {scores.dataset}" * (len(datasets) > 1)
            curves[label][scores.scale] = scores.summarize()._asdict()
        plot_scores(curves, options.plot)
    return 0


def _check_options(options: argparse.Namespace) -> None:
    if not options.scales:
        raise InputError("--scales must contain at least one scale")
    for scale in options.scales:
        if not 1 < scale <= MAX_SCALE:
            raise InputError(f"--scales must be above 1 and at most {MAX_SCALE}, got {scale:g}")
    if options.outputs and len(options.directories) > 1:
        raise InputError(f"--outputs requires one data set, got {len(options.directories)}")
    if options.plot:
        import_optional("matplotlib", "plots", "a plot")
        if options.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise InputError(f"--plot must end in .png, .svg or .pdf, got {options.plot}")
        check_overwrite(options.plot, options.overwrite)


def _load_method(name: str, options: argparse.Namespace) -> Resize:
    return BASELINES.get(name) or load(**get_load_options(options) | {"model": name})


def _score_dataset(
    dataset: Dataset,
    scale: float,
    methods: Mapping[str, Resize],
    degradation: Resize | None,
    options: argparse.Namespace,
) -> list[Scores]:
    targets = dataset.get_pairs(scale)
    outputs = {
        f"{directory}/": find_outputs(directory, targets, scale, len(options.scales) > 1)
        for directory in options.outputs
    }
    protocol = {
        "input": options.degradation or ("ready-made" if scale in dataset.pairs else "matlab"),
        "channels": "RGB" if options.rgb else "Y",
        "border": get_border(scale, options.rgb),
    }
    results = {
        name: Scores(str(dataset.directory), name, scale, protocol) for name in (*methods, *outputs)
    }
    shown_methods = {"bicubic": bicubic, **methods} if options.crops else methods
    images = evaluate_images(dataset, scale, shown_methods, degradation, outputs)
    for image in tqdm(images, f"x{scale:g}", len(targets), leave=False, disable=None):
        for name, scores in results.items():
            sample = image.samples[name]
            psnr, ssim = (
                sample.compute_score(metric, options.rgb) for metric in (compute_psnr, compute_ssim)
            )
            scores.images.append(ImageScore(str(image.path), psnr, ssim, image.seconds.get(name)))
        if options.crops:
            _write_crops(image, dataset, scale, options)
    return list(results.values())


def _write_crops(
    image: ImageResult, dataset: Dataset, scale: float, options: argparse.Namespace
) -> None:
    target = min(
        (sample.target for sample in image.samples.values()), key=lambda pixels: pixels.size
    )
    panels = {
        name: sample.result[: len(target), : target.shape[1]]
        for name, sample in image.samples.items()
    }
    directory = options.crops
    if len(options.directories) > 1:
        directory /= f"{options.directories.index(dataset.directory) + 1}-{dataset.directory.name}"
    path = directory / f"{image.path.relative_to(dataset.directory)}-x{scale:g}.png"
    with write_atomically(path, options.overwrite) as temporary_path:
        compose_comparison(panels, target).save(temporary_path)
