"""Model configurations, networks and model files. Configurations import no torch."""

from os import PathLike
from pathlib import Path

from aris_deploy.core.errors import CheckpointError

DEFAULT_MODEL = "default"
BUNDLED_MODELS = {
    name: Path(__file__).with_name("bundled") / f"{name}.safetensors"
    for name in (DEFAULT_MODEL, "classical", "fast")
}


def find_model_file(model: str | PathLike[str] | None) -> Path:
    """Return the file of a bundled model's name, or the given path. None is the default model."""
    name = DEFAULT_MODEL if model is None else model
    path = BUNDLED_MODELS.get(str(name), Path(name))
    if not path.is_file():
        raise CheckpointError(
            f"{path}: no such model file, and not a bundled model ({', '.join(BUNDLED_MODELS)})"
        )
    return path
