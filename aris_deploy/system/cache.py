"""Paths in the on-disk cache."""

import hashlib
import os
from pathlib import Path

from platformdirs import user_cache_path


def get_cache_path(kind: str, suffix: str, *key_parts: object) -> Path:
    """Return `<cache>/<kind>/<hash of key_parts><suffix>`. The directory is not created."""
    directory = Path(os.environ.get("ARIS_CACHE") or user_cache_path("aris-deploy"))
    return directory / kind / (hashlib.sha256(repr(key_parts).encode()).hexdigest()[:32] + suffix)
