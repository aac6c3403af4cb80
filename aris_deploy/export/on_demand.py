"""Exporting a checkpoint on first use by an exported backend, with an on-disk cache."""

import hashlib
import logging
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from filelock import FileLock

from aris_deploy.core.errors import BackendError, CheckpointError
from aris_deploy.core.version import __version__
from aris_deploy.export.engine import Builder
from aris_deploy.export.files import export_engine, export_onnx
from aris_deploy.export.options import ExportOptions
from aris_deploy.models.checkpoint import load_network
from aris_deploy.runtime.backends.base import PRECISIONS, Backend
from aris_deploy.runtime.backends.onnx_session import Provider, import_onnxruntime
from aris_deploy.runtime.backends.tensorrt import get_engine_gpu
from aris_deploy.system.cache import get_cache_path

logger = logging.getLogger(__name__)


def open_cached_export(
    checkpoint: Path,
    provider: Provider | None,
    device: str | None,
    precision: str,
    open_file: Callable[[Path], Backend],
) -> Backend:
    """Return a backend for the cached export of a checkpoint, exporting it if necessary.

    Args:
        checkpoint: The model file.
        provider: ONNX Runtime's provider, or None for a TensorRT engine.
        device: The engine's device, or None for the first GPU.
        precision: One of `PRECISIONS`.
        open_file: Creates the backend from the exported file.
    """
    if precision not in PRECISIONS:
        raise BackendError(f"precision must be one of {', '.join(PRECISIONS)}, got {precision!r}")
    kind = "onnx" if provider else "tensorrt"
    if provider is None:
        builder = Builder(gpu=get_engine_gpu(device))
        library, gpu_name, on_gpu = builder.import_library(), builder.get_gpu_name(), True
    else:
        provider.check_available()
        builder, on_gpu = None, provider.gpu is not None
        library, gpu_name = import_onnxruntime("backend 'onnx'"), ""
    network = load_network(checkpoint)
    if precision == "auto":
        # Other backbones may overflow fp16, and an exported model has no fp32 fallback.
        precision = "fp16" if on_gpu and network.config.spec.fits_fp16 else "fp32"
    manifest = ExportOptions("tensorrt" if builder else "onnxruntime", precision).create_manifest(
        network.config
    )
    with checkpoint.open("rb") as file:
        weights_digest = hashlib.file_digest(file, "sha256").hexdigest()
    versions = __version__, library.__name__, library.__version__
    suffix = ".engine" if builder else ".onnx"
    path = get_cache_path(
        "exports", suffix, weights_digest, manifest.to_json(), *versions, gpu_name
    )

    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()
            # Workers that start together build once.
            stack.enter_context(FileLock(path.with_suffix(".lock")))
            reason, output = "first use", path
        except OSError as error:
            reason = (
                f"again each time, since the cache {path.parent} is not writable: "
                f"{error.strerror}; set ARIS_CACHE to another directory"
            )
            output = Path(stack.enter_context(tempfile.TemporaryDirectory()), path.name)
        # `Path.is_file` raises for an unreadable directory, before Python 3.14.
        if os.path.isfile(path):  # noqa: PTH113
            try:
                return open_file(path)
            except CheckpointError as error:
                reason = str(error)
        logger.warning("exporting %s for %s (%s)", checkpoint.name, kind, reason)
        if builder:
            export_engine(network, manifest, output, builder)
        else:
            export_onnx(network, manifest, output)
        return open_file(output)
