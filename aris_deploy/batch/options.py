"""The options that apply to every job of a run."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from aris_deploy.batch.ledger import Ledger
from aris_deploy.core.errors import InputError
from aris_deploy.images.limits import MAX_FRAMES, MAX_PIXELS
from aris_deploy.images.metadata.record import METADATA_MODES
from aris_deploy.runtime.target import Request, parse_scale

MAX_CRF = 63
# These decide whether an output is written, and not what it contains.
CONTROL_OPTIONS = ("overwrite", "max_pixels", "max_frames", "ledger")


@dataclass(frozen=True)
class UpscaleOptions(Request):
    """The output geometry, encoding options and limits."""

    quality: int | None = None
    metadata: str = METADATA_MODES[0]
    codec: str | None = None
    crf: float | None = None
    codec_options: Mapping[str, object] | None = None
    overwrite: bool = False
    max_pixels: int = MAX_PIXELS
    max_frames: int = MAX_FRAMES
    ledger: Ledger | None = None  # set by the run if its output is a directory

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scale is not None:
            parse_scale(self.scale)
        if self.quality is not None and self.quality not in range(1, 101):
            raise InputError(f"quality must be from 1 to 100, got {self.quality!r}")
        if self.crf is not None and not 0 <= self.crf <= MAX_CRF:
            raise InputError(f"crf must be from 0 to {MAX_CRF}, got {self.crf!r}")
        if self.metadata not in METADATA_MODES:
            modes = ", ".join(METADATA_MODES)
            raise InputError(f"metadata must be one of {modes}, got {self.metadata!r}")

    @property
    def request(self) -> dict[str, Any]:
        """The keyword arguments for calling an `Upscaler`."""
        return {entry.name: getattr(self, entry.name) for entry in fields(Request)}

    def compute_digest(self, model_digest: str) -> str:
        """Return a digest of everything but the input that determines an output."""
        # Defaults are omitted, so that a release with a new option can resume older runs.
        values = {
            entry.name: [_to_plain(item) for item in np.ravel(value).tolist()]
            for entry in fields(self)
            if entry.name not in CONTROL_OPTIONS
            and not np.array_equal(value := getattr(self, entry.name), entry.default)  # type: ignore[arg-type]
        }
        return hashlib.sha256(repr((model_digest, values)).encode()).hexdigest()[:32]


def _to_plain(value: Any) -> object:
    """Make 2 and 2.0 equal in `repr`."""
    if isinstance(value, Mapping):
        return sorted((key, str(item)) for key, item in value.items())
    return value if value is None or isinstance(value, str) else float(value)
