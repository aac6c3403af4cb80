"""Standard input and output as files. Decoders and encoders need to seek, so both are spooled."""

import shutil
import sys
from pathlib import Path

from aris_deploy.batch.jobs import detect_input_suffix
from aris_deploy.core.errors import InputError

STREAM_NAME = "-"


def is_stream(name: str) -> bool:
    """Pipes, such as those of a shell's <(command), can also be read only once."""
    return name == STREAM_NAME or Path(name).is_fifo()


def spool_input(name: str, directory: Path) -> Path:
    """Copy a stream to a file in `directory`, whose suffix is that of its content."""
    path = directory / ("stdin" if name == STREAM_NAME else Path(name).stem)
    with path.open("wb") as file:
        if name == STREAM_NAME:
            check_standard_input()
            shutil.copyfileobj(sys.stdin.buffer, file)
        else:
            with Path(name).open("rb") as pipe:
                shutil.copyfileobj(pipe, file)
    return path.rename(f"{path}{detect_input_suffix(path) or ''}")


def check_standard_input() -> None:
    if sys.stdin.isatty():
        raise InputError("standard input is a terminal: redirect it from a file or a pipe")


def check_standard_output() -> None:
    if sys.stdout.isatty():
        raise InputError("standard output is a terminal: redirect it to a file or a pipe")


def copy_to_standard_output(path: Path) -> None:
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            write_standard_output(block)


def write_standard_output(content: bytes | memoryview) -> None:
    remaining = memoryview(content).cast("B")
    try:
        while remaining:  # under `python -u` the buffer is a raw file, whose writes may be short
            remaining = remaining[sys.stdout.buffer.write(remaining) :]
        sys.stdout.buffer.flush()
    except OSError as error:
        raise InputError(f"cannot write standard output: {error.strerror}") from error
