"""Tracing a network into ONNX."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from aris_deploy.core.errors import BackendError, get_first_line
from aris_deploy.export.graph import ExportWrapper
from aris_deploy.export.strips import STRIP_INPUT, loop_over_strips
from aris_deploy.models.manifest import METADATA_KEY, Manifest
from aris_deploy.models.network import convert_network
from aris_deploy.models.network_base import Network
from aris_deploy.runtime.backends.selection import DTYPES
from aris_deploy.system.imports import import_optional

# The oldest opset that the exporter writes. TensorRT 10.4's parser supports it.
OPSET = 18
IR_VERSION = 10


def trace_network(network: Network, manifest: Manifest) -> Any:
    """Return `network` as an `onnx.ModelProto`, with `manifest` in its metadata."""
    import_optional("onnxscript", "export", "exporting")
    aligned = "all" if manifest.target == "tensorrt" else None
    graph = ExportWrapper(
        convert_network(network, torch.device("cpu"), DTYPES[manifest.precision], aligned), manifest
    )
    inputs, dynamic_shapes = _create_example_inputs(manifest)
    with _suppress_warnings(), torch.no_grad():
        try:
            # Exported here first: `torch.onnx.export` would fall back to less strict modes.
            program = torch.export.export(graph.eval(), (inputs,), dynamic_shapes=[dynamic_shapes])
            exported = torch.onnx.export(
                program,
                input_names=list(inputs),
                output_names=["upscaled"],
                opset_version=OPSET,
                custom_translation_table={torch.ops.aten.remainder.Scalar: _translate_remainder},
                verbose=False,
            )
        except Exception as error:  # tracing an external backbone can raise any exception
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            raise BackendError(f"the model cannot be exported: {get_first_line(cause)}") from error
    assert exported is not None
    model = exported.model_proto
    model.ir_version = IR_VERSION
    _strip_source_metadata(model)
    if strip_count := manifest.limits.strip_count:
        loop_over_strips(model.graph, strip_count, 1 if manifest.uint8 else 2)
    _name_axes(model, manifest)
    model.metadata_props.add(key=METADATA_KEY, value=manifest.to_json())
    return model


def _translate_remainder(values: Any, divisor: Any) -> Any:
    """Translate `aten.remainder`. The default translation rejects a symbolic divisor."""
    from onnxscript import opset18 as op

    divisor = op.CastLike(divisor, values)
    if values.dtype.is_integer():
        return op.Mod(values, divisor)
    return op.Sub(values, op.Mul(op.Floor(op.Div(values, divisor)), divisor))


def _create_example_inputs(manifest: Manifest) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """Return inputs and dynamic shapes. All sizes differ, so the tracer equates no two axes."""
    limits, spec = manifest.limits, manifest.config.spec
    step = spec.input_step
    is_static = spec.fixed and not spec.fixed.has_dynamic_export
    dynamic_axes: dict[int, Any] = {} if is_static else {0: torch.export.Dim.DYNAMIC}
    shape = list(limits.min_shape)
    for axis, name in enumerate(("rows", "columns")):
        if limits.min_shape[axis] < limits.max_shape[axis]:
            shape[axis] = step * ((11, 13) if step < 4 else (3, 5))[axis]
            dynamic_axes[axis + (1 if manifest.uint8 else 2)] = (
                step * torch.export.Dim(name, min=2) if step > 1 else torch.export.Dim.DYNAMIC
            )
    height, width = shape
    image = torch.rand(1 if is_static else 7, 3, height, width)
    if manifest.uint8:
        image = (image * 255).byte().permute(0, 2, 3, 1).contiguous()
    size = [59, 83] if spec.is_continuous else [5 * spec.output_step] * 2
    values = image, torch.tensor(size), torch.tensor([0.0, 0.0, width, height])
    inputs = dict(zip(manifest.inputs, values, strict=False))
    if limits.strip_count:
        inputs[STRIP_INPUT] = torch.tensor(1)
    return inputs, dict.fromkeys(inputs) | {"image": dynamic_axes}


def _name_axes(model: Any, manifest: Manifest) -> None:
    for value, prefix in ((model.graph.input[0], ""), (model.graph.output[0], "upscaled_")):
        names = ["batch", f"{prefix}height", f"{prefix}width"]
        names.insert(3 if manifest.uint8 else 1, "")
        for axis, name in zip(value.type.tensor_type.shape.dim, names, strict=True):
            if not name:
                axis.dim_value = 3
            elif not axis.dim_value:
                axis.dim_param = name
    # Their symbols are the tracer's, and runtimes infer the shapes again.
    del model.graph.value_info[:]


def _strip_source_metadata(model: Any) -> None:
    """Remove the exporter's stack traces, which contain local file paths."""
    graph = model.graph
    for proto in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        del proto.metadata_props[:]
        proto.doc_string = ""


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
