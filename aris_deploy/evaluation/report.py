"""Scores as a table or as JSON."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Any, NamedTuple


class ImageScore(NamedTuple):
    image: str
    psnr: float
    ssim: float
    seconds: float | None  # None for another tool's output


@dataclass
class Scores:
    """One model on one data set at one scale."""

    dataset: str
    model: str
    scale: float
    protocol: dict[str, Any]
    images: list[ImageScore] = field(default_factory=list)

    def summarize(self) -> ImageScore:
        """Return the mean scores, and the median time, which ignores a first call's warm-up."""
        _, psnrs, ssims, seconds = zip(*self.images, strict=True)
        time = None if None in seconds else median(seconds)
        return ImageScore("mean", fmean(psnrs), fmean(ssims), time)


def format_table(results: Sequence[Scores], per_image: bool) -> Iterator[str]:
    rows = [["scale", "PSNR (dB)", "SSIM", "images", "ms/image", "input", "model", "data set"]]
    for scores in results:
        for score in [*scores.images * per_image, summary := scores.summarize()]:
            rows.append(
                [
                    f"x{scores.scale:g}",
                    f"{score.psnr:.2f}",
                    f"{score.ssim:.4f}",
                    str(len(scores.images) if score is summary else 1),
                    "-" if score.seconds is None else f"{score.seconds * 1000:.1f}",
                    scores.protocol["input"],
                    scores.model,
                    scores.dataset if score is summary else score.image,
                ]
            )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(
            (cell.rjust if 1 <= index <= 4 else cell.ljust)(widths[index])
            for index, cell in enumerate(row)
        ).rstrip()


def format_json(results: Sequence[Scores], per_image: bool) -> Iterator[str]:
    """Yield one object for each data set and model, keyed by scale."""
    objects: dict[tuple[str, str], dict[str, Any]] = defaultdict(dict)
    for scores in results:
        summary = scores.summarize()
        objects[scores.dataset, scores.model][f"{scores.scale:g}"] = {
            "psnr": summary.psnr,
            "ssim": summary.ssim,
            "seconds": summary.seconds,
            "image_count": len(scores.images),
            "dataset": scores.dataset,
            "model": scores.model,
            "protocol": scores.protocol,
            **({"images": [score._asdict() for score in scores.images]} if per_image else {}),
        }
    return map(json.dumps, objects.values())
