"""Mapping of input files to unique output paths."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from aris_deploy.core.errors import InputError
from aris_deploy.images.discovery import find_files, get_suffix
from aris_deploy.images.formats import (
    FORMATS,
    READABLE_SUFFIXES,
    UNSUPPORTED_SUFFIXES,
)
from aris_deploy.images.reading import detect_suffix
from aris_deploy.system.atomic import check_overwrite
from aris_deploy.system.identity import get_file_identity
from aris_deploy.video.containers import (
    DEFAULT_SUFFIX,
    MUXERS,
    TRANSPORT_STREAM_SUFFIXES,
    VIDEO_SUFFIXES,
    detect_video_suffix,
)

INPUT_SUFFIXES = READABLE_SUFFIXES | UNSUPPORTED_SUFFIXES | VIDEO_SUFFIXES
# What a suffix means as an output. Suffixes with equal values are interchangeable.
OUTPUT_FORMATS: dict[str, object] = {**FORMATS, **MUXERS}


@dataclass(frozen=True, slots=True)
class Job:
    source: Path
    output: Path
    error: str | None = None  # set if `source` is a directory that cannot be listed

    @property
    def is_video(self) -> bool:
        return self.output.suffix.lower() in MUXERS


def check_output_suffix(path: Path) -> None:
    if path.suffix.lower() not in OUTPUT_FORMATS:
        raise InputError(
            f"cannot write {path}: the name must end in one of {', '.join(OUTPUT_FORMATS)}"
        )


def detect_input_suffix(path: Path) -> str | None:
    return detect_video_suffix(path) or detect_suffix(path)


def get_output_suffix(input_suffix: str, requested: str | None) -> str:
    """A requested image format applies only to images, and a container only to videos."""
    is_video = _is_video_suffix(input_suffix)
    if requested and (requested in MUXERS) == is_video:
        is_same = OUTPUT_FORMATS.get(input_suffix) == OUTPUT_FORMATS[requested]
        return input_suffix if is_same else requested
    if input_suffix in OUTPUT_FORMATS:
        return input_suffix
    return DEFAULT_SUFFIX if is_video else ".png"


def is_output_directory(inputs: Sequence[Path], output: str) -> bool:
    """A trailing separator marks a directory."""
    has_multiple_inputs = len(inputs) > 1 or inputs[0].is_dir()
    return has_multiple_inputs or Path(output).is_dir() or output.endswith(("/", os.sep))


def find_jobs(
    inputs: Sequence[Path], output: str, suffix: str | None, overwrite: bool
) -> list[Job]:
    """Return one job per input file. An output directory mirrors the input tree.

    Args:
        inputs: Files and directories.
        output: A file or directory path.
        suffix: The output format's suffix, or None to keep the format of each input.
        overwrite: Whether a single output file may exist already.

    Raises:
        InputError: If `output` is invalid for these inputs, or two paths collide.
    """
    output_path = Path(output)
    if not is_output_directory(inputs, output):
        check_output_suffix(output_path)
        if suffix and OUTPUT_FORMATS[get_suffix(output)] != OUTPUT_FORMATS[suffix]:
            raise InputError(f"output must be a {suffix} file to match format, got {output_path}")
        if get_suffix(output) not in MUXERS and detect_video_suffix(inputs[0]):
            raise InputError(
                f"the output of a video must end in one of {', '.join(MUXERS)}, got {output}"
            )
        _check_output_collisions([str(inputs[0])], [output])
        check_overwrite(output_path, overwrite)
        return [Job(inputs[0], output_path)]
    if not output_path.is_dir() and (
        output_path.exists() or output_path.suffix.lower() in OUTPUT_FORMATS
    ):
        raise InputError(f"output must be a directory, got the file name {output}")

    # Strings, since `Path` operations would dominate a rerun over many files.
    sources, outputs, failed_jobs = [], [], []
    for input_path in inputs:
        if not input_path.is_dir():
            sources.append(str(input_path))
            outputs.append(str(output_path / input_path.name))
            continue
        directory = output_path / input_path.resolve().name if len(inputs) > 1 else output_path
        for name, error in find_files(input_path, _is_input, exclude=output_path):
            if error:
                failed_jobs.append(Job(input_path / name, directory / name, error))
            else:
                sources.append(f"{input_path}{os.sep}{name}")
                outputs.append(f"{directory}{os.sep}{name}")
    outputs = _assign_output_suffixes(outputs, suffix)
    _check_output_collisions(sources, outputs)
    return [*map(Job, map(Path, sources), map(Path, outputs)), *failed_jobs]


def _is_input(path: str) -> bool:
    suffix = get_suffix(path)
    if suffix in TRANSPORT_STREAM_SUFFIXES:
        return detect_video_suffix(Path(path)) is not None
    return suffix in INPUT_SUFFIXES if suffix else detect_suffix(Path(path)) is not None


def _is_video_suffix(suffix: str) -> bool:
    return suffix in VIDEO_SUFFIXES or suffix in TRANSPORT_STREAM_SUFFIXES


def _assign_output_suffixes(outputs: list[str], suffix: str | None) -> list[str]:
    """Apply `suffix`. If a.jpg and a.png would both become a.png, a.jpg becomes a.jpg.png."""

    def apply_suffix(path: str) -> str:
        old = get_suffix(path)
        new = get_output_suffix(old, suffix)
        return path if new == old else path[: len(path) - len(old)] + new

    renamed = list(map(apply_suffix, outputs))
    name_counts = Counter(map(str.casefold, renamed))
    return [
        old + get_suffix(new) if new != old and name_counts[new.casefold()] > 1 else new
        for old, new in zip(outputs, renamed, strict=True)
    ]


def _check_output_collisions(sources: list[str], outputs: list[str]) -> None:
    source_identities = set(map(get_file_identity, sources)) - {None}
    resolve_directory = cache(os.path.realpath)
    source_by_output: dict[tuple[str, str], str] = {}
    for source, output in zip(sources, outputs, strict=True):
        if get_file_identity(output) in source_identities:
            raise InputError(
                f"{Path(output)} is an input, which even --overwrite does not replace: "
                "choose another output"
            )
        directory, name = os.path.split(output)
        if (key := (resolve_directory(directory), name)) in source_by_output:
            raise InputError(
                f"{source_by_output[key]} and {source} would both be written to {output}"
            )
        source_by_output[key] = source
