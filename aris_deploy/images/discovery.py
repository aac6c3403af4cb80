"""Recursive search for image files."""

import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from aris_deploy.core.errors import InputError
from aris_deploy.images.formats import READABLE_SUFFIXES
from aris_deploy.system.atomic import PARTIAL_PREFIX
from aris_deploy.system.identity import FileIdentity, get_file_identity

logger = logging.getLogger(__name__)

# Partially written outputs, and the AppleDouble files that macOS creates on other file systems.
IGNORED_PREFIXES = (PARTIAL_PREFIX, "._")


class Entry(NamedTuple):
    """Paths are strings here, since `Path` objects would triple the time of a large listing."""

    relative_path: str
    error: str | None = None  # set for a subdirectory that cannot be listed


def find_image_files(directory: Path, exclude: Path | None = None) -> list[Path]:
    """Return the sorted paths under `directory` that have the suffix of a readable image.

    Raises:
        InputError: If `directory` does not exist or contains no image.
    """
    entries = find_files(directory, lambda path: get_suffix(path) in READABLE_SUFFIXES, exclude)
    for entry in entries:
        if entry.error:
            logger.warning("%s: %s", directory / entry.relative_path, entry.error)
    return [directory / entry.relative_path for entry in entries if not entry.error]


def find_files(
    directory: Path, is_selected: Callable[[str], bool], exclude: Path | None = None
) -> list[Entry]:
    """Return the files under `directory` whose path `is_selected`, sorted.

    Each directory is visited once, including through symlinks. The directory `exclude` is skipped.

    Raises:
        InputError: If `directory` does not exist or contains no such file.
    """
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory")
    root, visited = f"{directory}{os.sep}", set(map(get_file_identity, (directory, exclude or "")))
    entries = list(_walk_files(root, "", visited))
    selected = [
        entry for entry in entries if entry.error or is_selected(root + entry.relative_path)
    ]
    if not selected:
        raise InputError(f"{directory}: no images found")
    if skipped_count := len(entries) - len(selected):
        logger.info("%s: skipping %d files of other types", directory, skipped_count)
    return sorted(selected, key=lambda entry: entry.relative_path.split(os.sep))  # noqa: PTH206


def get_suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()  # noqa: PTH122


def _walk_files(root: str, prefix: str, visited: set[FileIdentity | None]) -> Iterator[Entry]:
    try:
        with os.scandir(root + prefix) as listing:
            # Visit directories before the symlinks to them.
            children = sorted(listing, key=lambda child: (child.is_symlink(), child.name))
    except OSError as error:
        yield Entry(prefix, f"cannot be listed: {error.strerror}")
        return
    for child in children:
        if child.name.startswith(IGNORED_PREFIXES):
            continue
        # Unlike the methods of `child`, these return False for a link that cannot be followed.
        is_link = child.is_symlink()
        if os.path.isdir(child) if is_link else child.is_dir():  # noqa: PTH112
            if (identity := get_file_identity(child.path)) is None or identity not in visited:
                visited.add(identity)
                yield from _walk_files(root, prefix + child.name + os.sep, visited)
        elif is_link or child.is_file():  # reading a pipe or a device could block forever
            yield Entry(prefix + child.name)
