"""The Python equivalent of `aris upscale`."""

import os
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from aris_deploy.api.loading import load
from aris_deploy.batch.local import run_locally
from aris_deploy.batch.options import UpscaleOptions
from aris_deploy.batch.run import prepare_run
from aris_deploy.batch.steps import JobResult
from aris_deploy.runtime.fingerprint import ModelFingerprint
from aris_deploy.runtime.options import LoadOptions
from aris_deploy.runtime.upscaler import Upscaler

PathLike = str | os.PathLike[str]


def upscale_files(
    inputs: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    upscaler: Upscaler | None = None,
    format: str | None = None,
    progress: bool = False,
    **options: Any,
) -> list[JobResult]:
    """Upscale images, videos and directories as `aris upscale` does.

    Args:
        inputs: One or more files or directories, or "-" for standard input. Directories are
            searched recursively.
        output: The output file for one input file, "-" for standard output, or a directory.
        upscaler: The result of `load`. By default, the bundled model is loaded on first use.
        format: The format of files in an output directory, such as "png". Default: each input's.
        progress: Whether a file that takes a while shows a progress bar on a terminal.
        **options: `scale`, `size`, `fit`, `box`, `multiple`, `padding` and `alpha`, as for calling
            an `Upscaler`; `quality`, `metadata`, `overwrite`, `max_pixels` and `max_frames`; for
            videos, `codec`, `crf` and `codec_options`.

    Returns:
        One `JobResult` per file, with `job.output`, `shape` (height, width), `notes` and `error`.
        A file that fails has its `error` set, and the other files are still processed.

    Raises:
        ArisError: If the arguments are invalid, the model or backend fails, or the disk is full.
    """
    paths = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    names = [os.fspath(path) for path in paths]
    upscale_options = UpscaleOptions(**options)
    fingerprint = upscaler.fingerprint if upscaler else ModelFingerprint(LoadOptions())
    get_upscaler = cache(lambda: upscaler or load(max_pixels=upscale_options.max_pixels))
    if not upscale_options.has_size:
        upscale_options = get_upscaler().complete_request(upscale_options)
    executor = partial(run_locally, get_upscaler=get_upscaler, has_progress_bar=progress)
    with prepare_run(names, os.fspath(output), format, upscale_options, fingerprint) as run:
        results = dict(run.execute(executor))
    return [results[index] for index in range(len(results))]
