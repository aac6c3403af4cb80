"""Arbitrary-scale super-resolution: `aris_deploy.load()(image, scale=2.7)`."""

from aris_deploy.api.loading import load
from aris_deploy.batch.files import upscale_files
from aris_deploy.core.errors import (
    ArisError,
    BackendError,
    BudgetError,
    CheckpointError,
    InputError,
    NonFiniteError,
    OutOfMemoryError,
)
from aris_deploy.core.version import __version__
from aris_deploy.runtime.session import Session
from aris_deploy.runtime.upscaler import Upscaler

__all__ = [
    "ArisError",
    "BackendError",
    "BudgetError",
    "CheckpointError",
    "InputError",
    "NonFiniteError",
    "OutOfMemoryError",
    "Session",
    "Upscaler",
    "__version__",
    "load",
    "upscale_files",
]
