"""Detecting whether a file has changed, and whether two paths are one file."""

import hashlib
import os
from pathlib import Path
from typing import NamedTuple

FileIdentity = tuple[int, int]  # (device, inode)


class FileVersion(NamedTuple):
    """It changes whenever the content does: programs can restore mtime, but not ctime."""

    size: int
    mtime_ns: int
    ctime_ns: int
    inode: int
    device: int  # may change at a reboot, so it is not stored

    @property
    def identity(self) -> FileIdentity:
        return self.device, self.inode


def get_file_version(path: Path | str) -> FileVersion | None:
    """Return None if there is no accessible file at `path`."""
    try:
        stat = os.stat(path)  # noqa: PTH116
    except OSError:
        return None
    return FileVersion(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino, stat.st_dev)


def get_file_identity(path: Path | str) -> FileIdentity | None:
    return version.identity if (version := get_file_version(path)) else None


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]
