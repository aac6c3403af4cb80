"""A digest of the model and of the `load` options that affect results."""

import hashlib
import uuid
from functools import cached_property

from aris_deploy.models import find_model_file
from aris_deploy.runtime.options import LoadOptions, RuntimeOptions
from aris_deploy.system.identity import get_file_version, hash_file

# These change a result by rounding at most, so a run may resume with other values.
IGNORED_OPTIONS = ("model", "device", "max_memory", "max_pixels")


class ModelFingerprint:
    """It loads no model, so a run whose outputs are all finished never imports torch."""

    def __init__(self, options: RuntimeOptions) -> None:
        self._options = options
        is_file = isinstance(options, LoadOptions)
        self._path = find_model_file(vars(options)["model"]).absolute() if is_file else None
        self._version = self._path and get_file_version(self._path)

    @cached_property
    def digest(self) -> str:
        """Unique if the weights have no file, or if the file has changed since it was loaded."""
        if self._path is None or get_file_version(self._path) != self._version:
            return uuid.uuid4().hex
        options = sorted(
            item for item in vars(self._options).items() if item[0] not in IGNORED_OPTIONS
        )
        return hashlib.sha256(repr((hash_file(self._path), options)).encode()).hexdigest()
