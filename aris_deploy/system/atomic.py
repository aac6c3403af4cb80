"""Atomic file writes."""

import hashlib
import os
import shutil
import socket
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from aris_deploy.core.errors import InputError

PARTIAL_PREFIX = ".aris-"
# Whether a process on another host is still writing can only be judged by the age of its files.
ABANDONED_AFTER_SECONDS = 24 * 3600


def check_overwrite(path: Path, overwrite: bool) -> None:
    if not overwrite and os.path.lexists(path):
        raise InputError(f"{path} exists: pass --overwrite to replace it")


@contextmanager
def write_atomically(path: Path, overwrite: bool = True) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` if the context exits without an error.

    The path is alone in its directory. A file that is replaced passes on its permissions.

    Raises:
        InputError: `path` exists at that point and `overwrite` is false.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    # The name is deterministic, so that a retry finds the files of a killed process.
    shared_directory = path.with_name(PARTIAL_PREFIX + _hash_name(path.name))
    directory = _create_private_directory(shared_directory)
    temporary_path = directory / f"partial{path.suffix}"
    try:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        check_overwrite(path, overwrite)
        _copy_permissions(path, temporary_path)
        temporary_path.replace(path)
    finally:
        shutil.rmtree(directory, ignore_errors=True)
        _remove_abandoned(shared_directory)


def _hash_name(name: str) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:16]


def _create_private_directory(parent: Path) -> Path:
    prefix = f"{_hash_name(socket.gethostname())}-{os.getpid()}-"
    while True:
        with suppress(FileExistsError):
            parent.mkdir()
        with suppress(FileNotFoundError):  # a concurrent writer has just removed `parent`
            return Path(tempfile.mkdtemp(prefix=prefix, dir=parent))


def _copy_permissions(source: Path, destination: Path) -> None:
    if not source.exists():
        return
    status, current = source.stat(), destination.stat()
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        if (status.st_uid, status.st_gid) != (current.st_uid, current.st_gid):
            with suppress(OSError):  # only root may give a file away
                os.chown(destination, owner, group)
    with suppress(PermissionError):  # FAT and some network file systems have no modes
        destination.chmod(stat.S_IMODE(status.st_mode))


def _remove_abandoned(shared_directory: Path) -> None:
    """Remove the directories of dead processes, and `shared_directory` if no other is left."""
    with suppress(OSError):
        for directory in list(shared_directory.iterdir()):
            host, _, remainder = directory.name.partition("-")
            if host == _hash_name(socket.gethostname()):
                is_abandoned = not psutil.pid_exists(int(remainder.partition("-")[0]))
            else:
                modified = max(path.stat().st_mtime for path in (directory, *directory.glob("*")))
                is_abandoned = time.time() - modified > ABANDONED_AFTER_SECONDS
            if is_abandoned:
                shutil.rmtree(directory, ignore_errors=True)
        shared_directory.rmdir()
