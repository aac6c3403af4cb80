"""The targets and ready-made inputs in a benchmark directory, and another tool's outputs."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from aris_deploy.core.errors import InputError
from aris_deploy.evaluation.protocol import read_rgb
from aris_deploy.images.discovery import find_image_files

# A word of a directory's or a file's name, as in DIV2K_valid_HR, GTmod12, LRbicx4 or 0801x4.
TARGET_WORD = re.compile(
    r"(?<![a-z])(hr|hq|gt(mod\d+)?|ground.?truth|high.?res\w*|originals?|targets?)(?![a-z])", re.I
)
INPUT_WORD = re.compile(r"(?<![a-z])(lr|lq|low.?res\w*|lr[a-z]*x\d+|inputs?)(?![a-z])", re.I)
SCALE_WORD = re.compile(
    r"(?:x|srf_)([2-9]|[1-3]\d)(?![\d.])|(?<![a-z\d.])([2-9]|[1-3]\d)x(?!\d)", re.I
)
FILE_SUFFIXES = re.compile(r"([_-]?x\d\d?|_srf_\d|[_-](hr|gt|lr[a-z]*\d?|lq))+$", re.I)


@dataclass(frozen=True)
class Dataset:
    directory: Path
    targets: list[Path]
    # By scale, each target with its ready-made input. These targets replace `targets`.
    pairs: dict[float, dict[Path, Path]] = field(default_factory=dict)

    def get_pairs(self, scale: float) -> dict[Path, Path | None]:
        """Return each target at `scale`, with its ready-made input or None."""
        return dict(self.pairs[scale]) if scale in self.pairs else dict.fromkeys(self.targets)


def find_dataset(directory: Path, exclude: Path | None = None) -> Dataset:
    """Recognize the layout of `directory`, without the directory `exclude`.

    Raises:
        InputError: If it is ambiguous which images are targets, or if an input is missing.
    """
    paths = find_image_files(directory, exclude=exclude)
    if any(re.search(r"_SRF_\d_HR$", path.stem) for path in paths):
        return _find_self_exemplar_dataset(directory, paths)
    groups: dict[str, list[Path]] = defaultdict(list)
    for path in paths:
        groups[path.parent.relative_to(directory).as_posix()].append(path)
    if len(groups) == 1:
        groups = _split_by_file_name(*groups.popitem())
    input_groups = {name: groups[name] for name in groups if _is_input_group(name, groups)}
    targets = _select_targets(directory, groups, input_groups.keys())
    return Dataset(directory, targets, _pair_inputs(directory, targets, input_groups))


def find_outputs(
    directory: Path, targets: Iterable[Path], scale: float, needs_scale: bool
) -> dict[Path, Path]:
    """Return each target's file in `directory`, whose name begins with the target's.

    A file whose path names another scale is ignored. With `needs_scale`, it must name `scale`.
    """
    matches: dict[Path, list[Path]] = {target: [] for target in targets}
    longest_first = sorted(matches, key=lambda target: -len(_get_key(target)))
    patterns = [
        (re.compile(rf"{re.escape(_get_key(target))}($|x\d|[\W_])"), target)
        for target in longest_first
    ]
    for path in find_image_files(directory):
        for pattern, target in patterns:
            if pattern.match(path.stem):
                text = f"{path.parent.relative_to(directory)}/{path.stem[len(_get_key(target)) :]}"
                if _parse_scale(text) in ((scale,) if needs_scale else (scale, None)):
                    matches[target].append(path)
                break
    for target, paths in matches.items():
        if len(paths) != 1:
            hint = "; name each scale in the paths, or pass one in --scales" * needs_scale
            raise InputError(
                f"{directory} must have one x{scale:g} output for {target.name}, "
                f"got {', '.join(path.name for path in paths) or 'none'}{hint}"
            )
    return {target: paths[0] for target, paths in matches.items()}


def _get_key(path: Path) -> str:
    """Return the part of the name that a target shares with its inputs."""
    return FILE_SUFFIXES.sub("", path.stem)


def _parse_scale(text: str) -> int | None:
    match = SCALE_WORD.search(text)
    return int(match[1] or match[2]) if match else None


def _find_self_exemplar_dataset(directory: Path, paths: list[Path]) -> Dataset:
    """Huang et al. 2015: img_001_SRF_4_HR beside img_001_SRF_4_LR and other methods' results."""
    pairs: dict[float, dict[Path, Path]] = defaultdict(dict)
    targets: dict[int, list[Path]] = defaultdict(list)
    for path in paths:
        if match := re.fullmatch(r"(.*_SRF_(\d))_HR", path.stem):
            targets[int(match[2])].append(path)
            if (source := path.with_stem(f"{match[1]}_LR")).exists():
                pairs[int(match[2])][path] = source
    complete = {
        scale: pairs[scale] for scale in targets if len(pairs[scale]) == len(targets[scale])
    }
    return Dataset(directory, targets[min(targets)], dict(complete.items()))


def _split_by_file_name(name: str, paths: list[Path]) -> dict[str, list[Path]]:
    """Group baby.png and babyx4.png in one directory by the ends of their names."""
    if len({_get_key(path) for path in paths}) == len({path.stem for path in paths}):
        return {name: paths}
    groups: dict[str, list[Path]] = defaultdict(list)
    for path in paths:
        groups[f"*{path.stem[len(_get_key(path)) :]}"].append(path)
    return groups


def _is_input_group(name: str, groups: dict[str, list[Path]]) -> bool:
    has_only_scale = SCALE_WORD.fullmatch(name.lstrip("*_-")) and len(groups) > 1
    return bool((INPUT_WORD.search(name) or has_only_scale) and not TARGET_WORD.search(name))


def _select_targets(
    directory: Path, groups: dict[str, list[Path]], input_names: Collection[str]
) -> list[Path]:
    others = [name for name in groups if name not in input_names]
    named = [name for name in others if TARGET_WORD.search(name)]
    # BasicSR's inputs are made from its GTmod directory, not from the originals beside it.
    names = [name for name in named if "gtmod" in name.lower()] or named or others
    key_sets = {frozenset(map(_get_key, groups[name])) for name in names}
    is_plain_tree = not named and not input_names and len(key_sets) == len(names)
    if len(names) != 1 and not is_plain_tree:
        raise InputError(
            f"{directory}: it is ambiguous which of {', '.join(groups)} hold the targets: "
            "pass each data set's own directory"
        )
    return sorted(path for name in names for path in groups[name])


def _pair_inputs(
    directory: Path, targets: list[Path], groups: dict[str, list[Path]]
) -> dict[float, dict[Path, Path]]:
    candidates: dict[float, dict[str, dict[Path, Path]]] = defaultdict(dict)
    for name, paths in groups.items():
        by_scale: dict[int | None, dict[str, Path]] = defaultdict(dict)
        for path in paths:
            scale = _parse_scale(f"{name}/{path.stem[len(_get_key(path)) :]}")
            by_scale[scale][_get_key(path)] = path
        for scale, inputs in by_scale.items():
            if missing := [target for target in targets if _get_key(target) not in inputs]:
                raise InputError(f"{directory / name} has no input for {missing[0].name}")
            pairs = {target: inputs[_get_key(target)] for target in targets}
            candidates[scale or _measure_scale(targets[0], pairs[targets[0]])][name] = pairs
    selected = {}
    for size_ratio, pairs_by_name in candidates.items():
        names = [name for name in pairs_by_name if "bic" in name.lower()] or list(pairs_by_name)
        if len(names) > 1:
            raise InputError(
                f"{directory}: it is ambiguous which of {', '.join(names)} hold the "
                f"x{size_ratio:g} inputs: keep one, or pass the targets' directory"
            )
        selected[size_ratio] = pairs_by_name[names[0]]
    return selected


def _measure_scale(target: Path, source: Path) -> float:
    return round(len(read_rgb(target)) / len(read_rgb(source)))
