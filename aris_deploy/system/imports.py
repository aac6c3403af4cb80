"""Importing optional packages."""

import importlib
from typing import Any

from aris_deploy.core.errors import BackendError, get_first_line


def import_optional(module: str, extra: str, purpose: str) -> Any:
    """Import `module`, or raise a BackendError that names the `extra` which installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise BackendError(
            f"{purpose} needs {module}: pip install 'aris-deploy[{extra}]' "
            f"({get_first_line(error)})"
        ) from error
