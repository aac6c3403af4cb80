"""The options of `load` and of the command line, each declared once."""

from dataclasses import dataclass, field
from os import PathLike
from typing import Any

from aris_deploy.images.limits import MAX_PIXELS
from aris_deploy.models import BUNDLED_MODELS
from aris_deploy.runtime.backends.base import BACKENDS, PRECISIONS
from aris_deploy.runtime.tiling import STRIDES_PER_TILE


def _declare(default: Any, description: str | None = None, **parser_options: Any) -> Any:
    """The metadata are the arguments of `argparse.ArgumentParser.add_argument`."""
    return field(default=default, metadata={"help": description, **parser_options})


@dataclass(frozen=True, kw_only=True)
class RuntimeOptions:
    """How an `Upscaler` runs its backend."""

    max_memory: int | str | None = _declare(
        None, "working memory, as 1GiB (default: half of the free memory)", metavar="AMOUNT"
    )
    tiling: str = _declare("auto", "paper: the released protocol", choices=tuple(STRIDES_PER_TILE))
    tile_size: int | None = _declare(
        None, "tile side for models whose result depends on their tiles", type=int, metavar="N"
    )
    direct: bool = _declare(
        False, "decode the requested grid even if it was not trained", action="store_true"
    )
    consistent: bool = _declare(
        False, "back-project, so that the result downsamples to the input", action="store_true"
    )
    max_pixels: int = MAX_PIXELS  # of an input or an output; `aris upscale` has its own flag


@dataclass(frozen=True, kw_only=True)
class LoadOptions(RuntimeOptions):
    model: str | PathLike[str] | None = _declare(  # noqa: RUF009
        None, f"{', '.join(BUNDLED_MODELS)}, or a checkpoint, .onnx or .engine file"
    )
    backend: str = _declare("auto", choices=BACKENDS)
    device: str | None = _declare(None, "cpu, cuda, cuda:N or mps (default: CUDA if available)")
    provider: str | None = _declare(
        None, "for ONNX Runtime: cpu, cuda, openvino[:gpu|:npu], directml[:N] or coreml"
    )
    precision: str = _declare("auto", choices=PRECISIONS)
