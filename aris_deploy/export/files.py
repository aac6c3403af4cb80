"""Writing ONNX files and TensorRT engines, after they pass the parity check."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from aris_deploy.core.errors import BackendError
from aris_deploy.export.check import check_export
from aris_deploy.export.engine import Builder
from aris_deploy.export.onnx import trace_network
from aris_deploy.export.profile import check_profile_size
from aris_deploy.models.manifest import Manifest
from aris_deploy.models.network_base import Network
from aris_deploy.runtime.backends.exported import ExportedBackend
from aris_deploy.runtime.backends.onnx import open_onnx
from aris_deploy.runtime.backends.onnx_session import Provider, import_onnxruntime
from aris_deploy.runtime.backends.tensorrt import TensorRTBackend
from aris_deploy.system.atomic import write_atomically
from aris_deploy.system.memory import format_bytes


class ExportResult(NamedTuple):
    summaries: list[str]  # of the checks
    shapes: dict[str, list[int]]  # of the inputs and the output, with -1 for a dynamic axis


def export_onnx(network: Network, manifest: Manifest, path: Path) -> ExportResult:
    """Trace `network` as `manifest` specifies, check the graph, and write it to `path`."""
    model, shapes = _serialize_network(network, manifest)
    summary = _check_graph(model, network, manifest)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(model)
    return ExportResult([summary], shapes)


def export_engine(
    network: Network, manifest: Manifest, path: Path, builder: Builder
) -> ExportResult:
    """Trace `network`, build an engine with `builder`, check both, and write it to `path`."""
    check_profile_size(manifest)
    builder.import_library()
    model, shapes = _serialize_network(network, manifest)
    summaries = [_check_graph(model, network, manifest)]
    engine = builder.build(model, manifest)
    if scratch_bytes := builder.get_scratch_bytes():
        summaries.append(f"its largest call needs {format_bytes(scratch_bytes)} of scratch memory")
    if builder.architecture:
        summaries.append(
            f"the engine is unchecked: it was built for {builder.architecture}, not run"
        )
    else:
        device = f"cuda:{builder.gpu}"
        summaries.append(
            "the engine "
            + _check_serialized(engine, network, lambda file: TensorRTBackend(file, device))
        )
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(engine)
    return ExportResult(summaries, shapes)


def _serialize_network(network: Network, manifest: Manifest) -> tuple[bytes, dict[str, list[int]]]:
    model = trace_network(network, manifest)
    shapes = {
        value.name: [axis.dim_value or -1 for axis in value.type.tensor_type.shape.dim]
        for value in (*model.graph.input, *model.graph.output)
    }
    return model.SerializeToString(), shapes


def _check_graph(model: bytes, network: Network, manifest: Manifest) -> str:
    if manifest.precision == "bf16":
        return "the graph is unchecked: ONNX Runtime does not run bf16"
    try:
        import_onnxruntime("checking it")
    except BackendError as error:
        return f"the graph is unchecked: {error}"
    return "the graph " + _check_serialized(
        model, network, lambda file: open_onnx(file, Provider())
    )


def _check_serialized(
    content: bytes, network: Network, open_file: Callable[[Path], ExportedBackend]
) -> str:
    with tempfile.TemporaryDirectory() as directory:
        (file := Path(directory, "model")).write_bytes(content)
        backend = open_file(file)
    return check_export(backend, network)
