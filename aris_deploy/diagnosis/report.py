"""Package versions for bug reports, read from metadata without importing the packages."""

import platform
import re
from importlib.metadata import distributions

from aris_deploy.core.version import __version__

PACKAGES = re.compile(
    r"torch|triton|xformers|numpy|pillow|pyvips|onnx.*|tensorrt(.rtx)?|cupy.*|ray|spandrel"
)


def get_installed_versions() -> dict[str, str]:
    by_name = {str(package.name).lower(): package.version for package in distributions()}
    return {name: by_name[name] for name in sorted(by_name) if PACKAGES.fullmatch(name)}


def format_versions() -> list[str]:
    return [
        f"aris-deploy {__version__}, Python {platform.python_version()}, {platform.platform()}",
        ", ".join(f"{name} {version}" for name, version in get_installed_versions().items()),
    ]
