"""The records of how each output was made, which let a run resume.

Each output directory has one append-only file of JSON lines. A record is appended before its
output is renamed into place, so a kill at any moment leaves no output without a record.
"""

import os
import threading
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from aris_deploy.batch.jobs import Job
from aris_deploy.core.errors import InputError
from aris_deploy.core.geometry import Shape
from aris_deploy.system.atomic import PARTIAL_PREFIX
from aris_deploy.system.identity import FileVersion, get_file_version, hash_file

LEDGER_NAME = f"{PARTIAL_PREFIX}outputs.jsonl"


class Source(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """An input at the moment when it was read."""

    version: tuple[int, ...]
    digest: str


class Record(msgspec.Struct, frozen=True, array_like=True, gc=False):
    name: bytes  # file names need not be valid Unicode
    settings_digest: str
    source: Source
    output_version: tuple[int, ...]
    output_digest: str
    shape: Shape


class Ledger:
    def __init__(self, settings_digest: str) -> None:
        self._settings_digest, self._lock = settings_digest, threading.Lock()
        self._decoder = msgspec.json.Decoder(Record)
        self._records: dict[str, dict[bytes, list[Record]]] = {}  # by directory and name
        self._offsets: dict[str, int] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Ledger, (self._settings_digest,)

    def find_unchanged(self, job: Job) -> Record | None:
        """Return the record of a finished job, if file times alone prove that it is finished."""
        if not (records := self._get_records(job.output, refresh=False)):
            return None
        source_version = _get_source_version(get_file_version(job.source))
        output_version = _get_output_version(get_file_version(job.output))
        expected = self._settings_digest, source_version, output_version
        for record in records:
            if (record.settings_digest, record.source.version, record.output_version) == expected:
                return record
        return None

    def find_finished(self, job: Job, source: Source) -> Record | None:
        """Return the record of a finished job by the files' contents, or None if it must run.

        Raises:
            InputError: If the output exists, and is not an unmodified output of some run.
        """
        version, expected = get_file_version(job.output), (self._settings_digest, source.digest)
        for record in self.check_replaceable(job.output):
            if (record.settings_digest, record.source.digest) == expected:
                # After files were copied or touched, the next run need not read them again.
                changes = {"source": source, "output_version": _get_output_version(version)}
                with suppress(OSError):
                    self._append(job.output, msgspec.structs.replace(record, **changes))
                return record
        return None

    def check_replaceable(self, output: Path) -> list[Record]:
        """Return the records that match `output`. Raise InputError if it exists and has none."""
        if not os.path.lexists(output):
            return []
        digest = hash_file(output) if output.is_file() else None
        records = self._get_records(output, refresh=True)
        if matching := [record for record in records if record.output_digest == digest]:
            return matching
        cause = "was modified after it was written" if records else "is not a recorded output"
        raise InputError(f"{output} exists, and {cause}: pass --overwrite to replace it")

    def add_record(self, output: Path, temporary_path: Path, source: Source, shape: Shape) -> None:
        """Record the complete file at `temporary_path`, which is about to become `output`."""
        version, digest = get_file_version(temporary_path), hash_file(temporary_path)
        name, output_version = os.fsencode(output.name), _get_output_version(version)
        self._append(
            output, Record(name, self._settings_digest, source, output_version, digest, shape)
        )

    def _append(self, output: Path, record: Record) -> None:
        with self._lock, output.with_name(LEDGER_NAME).open("ab") as file:
            if os.name == "posix":  # on NFS, appending is atomic only under a lock
                os.lockf(file.fileno(), os.F_LOCK, 0)
            # The leading newline ends a line that a killed process left incomplete.
            file.write(b"\n" + msgspec.json.encode(record))

    def _get_records(self, output: Path, refresh: bool) -> list[Record]:
        """With `refresh`, include the records that a concurrent run has added."""
        directory, name = os.path.split(output)
        with self._lock:
            if refresh or directory not in self._records:
                self._read_new_records(directory)
            return list(self._records[directory].get(os.fsencode(name), ()))

    def _read_new_records(self, directory: str) -> None:
        records = self._records.setdefault(directory, defaultdict(list))
        offset = self._offsets.get(directory, 0)
        with suppress(OSError), Path(directory, LEDGER_NAME).open("rb") as file:
            file.seek(offset)
            for line in file:
                offset += len(line)
                try:
                    record = self._decoder.decode(line)
                except (msgspec.DecodeError, UnicodeDecodeError):
                    continue  # an incomplete last line is read again next time
                records[record.name].append(record)
                self._offsets[directory] = offset


def describe_source(path: Path, version: FileVersion | None) -> Source:
    """`version` is from before the header was read. Call it before decoding the pixels."""
    digest = hash_file(path)
    if version != get_file_version(path):
        raise InputError("changed while it was being read")
    return Source(_get_source_version(version), digest)


def _get_source_version(version: FileVersion | None) -> tuple[int, ...]:
    return (version.size, version.mtime_ns, version.ctime_ns, version.inode) if version else ()


def _get_output_version(version: FileVersion | None) -> tuple[int, ...]:
    """Renaming changes ctime."""
    return (version.size, version.mtime_ns, version.inode) if version else ()
