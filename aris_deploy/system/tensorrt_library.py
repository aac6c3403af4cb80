"""Importing TensorRT or TensorRT for RTX, which share one API, and collecting their errors."""

import importlib.util
import re
from typing import Any

from aris_deploy.core.errors import BackendError
from aris_deploy.system.imports import import_optional

MIN_VERSION = (10, 4)
# An engine's name is its manifest. This entry in it tells which library to import, before any is.
RTX_MARKER = '"library": "tensorrt_rtx"'
SCRATCH_PATTERN = re.compile(r"Total Activation Memory: (\d+)")


def import_tensorrt(rtx: bool = False) -> Any:
    """Import `tensorrt_rtx` if `rtx` is true or only it is installed, otherwise `tensorrt`."""
    installed = {name for name in ("tensorrt", "tensorrt_rtx") if importlib.util.find_spec(name)}
    if rtx or installed == {"tensorrt_rtx"}:
        return import_optional("tensorrt_rtx", "tensorrt-rtx", "an engine of TensorRT for RTX")
    trt = import_optional("tensorrt", "tensorrt", "an engine")
    if tuple(map(int, trt.__version__.split(".")[:2])) < MIN_VERSION:
        raise BackendError(f"TensorRT {trt.__version__} is too old: 10.4 or later is needed")
    return trt


def is_rtx(trt: Any) -> bool:
    return trt.__name__ == "tensorrt_rtx"


_LOGGERS: dict[str, Any] = {}


def get_error_logger(trt: Any) -> Any:
    """Return the process-wide logger that TensorRT requires, with its `errors` list cleared."""

    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []
            self.scratch_bytes = 0  # of the latest build, at its profile's maximum

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                self.errors.append(message)
            elif match := SCRATCH_PATTERN.search(message):
                self.scratch_bytes = int(match[1])

    logger = _LOGGERS.setdefault(trt.__name__, Logger())
    logger.errors.clear()
    return logger
