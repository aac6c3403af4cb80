"""The status of the backends that run exported models. It imports no torch."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from aris_deploy.core.errors import BackendError
from aris_deploy.runtime.backends.exported import import_cupy
from aris_deploy.runtime.backends.onnx_session import PROVIDERS, Provider
from aris_deploy.runtime.backends.tensorrt import get_engine_gpu
from aris_deploy.system.tensorrt_library import import_tensorrt


@dataclass(frozen=True)
class BackendStatus:
    backend: str
    available: bool
    text: str

    def __str__(self) -> str:
        return f"{self.backend:<10} {'yes' if self.available else 'no':<4} {self.text}"


def probe_backend(backend: str, describe: Callable[[], str]) -> BackendStatus:
    try:
        return BackendStatus(backend, True, describe())
    except BackendError as error:
        return BackendStatus(backend, False, str(error))


def describe_providers(device: str | None) -> str:
    """Return where graphs run by default, and the other providers that are installed."""
    default = Provider.select(None, device)
    default.check_available()
    others = []
    for name in PROVIDERS:
        with suppress(BackendError):
            Provider.select(name, None).check_available()
            others += [name] * (name != default.name)
    return f"on {default}" + f", or with --provider {' or '.join(others)}" * bool(others)


def probe_exported_backends(device: str | None) -> list[BackendStatus]:
    """Return the statuses of an installation without torch."""

    def describe_engines() -> str:
        gpu, library = get_engine_gpu(device), import_tensorrt()
        import_cupy(gpu)
        return f"runs engines with {library.__name__} {library.__version__}"

    return [
        probe_backend("onnx", lambda: f"runs graphs {describe_providers(device)}"),
        probe_backend("tensorrt", describe_engines),
    ]
