"""`aris export`."""

import argparse
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from aris_deploy.api.loading import BACKEND_BY_SUFFIX
from aris_deploy.cli.options import parse_positive_int, parse_shape
from aris_deploy.core.errors import InputError
from aris_deploy.export import server
from aris_deploy.export.options import ExportOptions
from aris_deploy.models import BUNDLED_MODELS
from aris_deploy.system.atomic import check_overwrite
from aris_deploy.system.imports import import_optional
from aris_deploy.system.memory import parse_bytes
from aris_deploy.system.tensorrt_library import is_rtx

SUMMARY = "write an ONNX graph or a TensorRT engine, checked against the reference"
RTX_SERVER_MESSAGE = (
    "the server cannot load an engine of TensorRT for RTX, which --arch builds: "
    "build with its own TensorRT version on its GPU, or use --format onnx"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--format", choices=("onnx", "tensorrt"), help="default: by the output's suffix, else onnx")
    add("--model", help=f"{', '.join(BUNDLED_MODELS)} or a checkpoint")
    output_group = parser.add_mutually_exclusive_group()
    output_group.add_argument(
        "-o", "--output", type=Path, help="default: model.onnx or model.engine"
    )
    output_group.add_argument(
        "--server-repository",
        type=Path,
        metavar="DIRECTORY",
        help="write DIRECTORY/aris for Triton Inference Server",
    )
    scale = parser.add_mutually_exclusive_group()
    scale.add_argument(
        "--dynamic-scale", action="store_true", help="take the output size at run time"
    )
    scale.add_argument("--scale", type=float, help="export for one fixed scale")
    add("--whole-image", action="store_true", help="omit the box input: `size` covers the image")
    add("--precision", choices=("fp32", "fp16", "bf16"), help="default: fp32; for an engine, fp16")
    add("--uint8", action="store_true", help="use NHWC uint8 input and output, not NCHW floats")
    add("--target", choices=("onnxruntime", "tensorrt"), help="the runtime for an ONNX graph")
    add("--overwrite", action="store_true", help="replace an existing output")
    add = parser.add_argument_group("input limits and engine build options").add_argument
    size_options: dict[str, Any] = {"type": parse_shape, "metavar": "WxH"}
    add("--min-size", "--min-side", **size_options, help="minimum input size (default: 1)")
    add("--opt-size", **size_options, help="the input size to tune an engine for (default: 256)")
    add(
        "--max-size",
        "--max-side",
        **size_options,
        help="maximum input size (engine default: 1920x1080 for the bundled models, else 512)",
    )
    add("--max-scale", type=float, metavar="S", help="default: the largest trained scale")
    add(
        "--max-batch",
        type=parse_positive_int,
        metavar="N",
        help="engine default: 1, or 4 global tiles",
    )
    add(
        "--strips",
        type=parse_positive_int,
        metavar="N",
        help="decode in a loop over N strips, for less memory (default: up to 16 for TensorRT)",
    )
    add("--workspace", metavar="AMOUNT", help="the builder's scratch memory, such as 4GiB")
    add("--arch", metavar="smXY", help="cross-compile for this GPU architecture (tensorrt-rtx)")


def run_command(options: argparse.Namespace) -> int:
    suffix_format = options.output and BACKEND_BY_SUFFIX.get(options.output.suffix.lower())
    export_format = options.format or suffix_format or ("tensorrt" if options.arch else "onnx")
    is_engine = export_format == "tensorrt"
    if options.output and suffix_format != export_format:
        suffix = ".engine" if is_engine else ".onnx"
        raise InputError(f"--output must end in {suffix}, got {options.output}")
    if is_engine and options.target == "onnxruntime":
        raise InputError("--target onnxruntime is for ONNX graphs, but the format is tensorrt")
    for flag, value in (("--arch", options.arch), ("--workspace", options.workspace)):
        if value and not is_engine:
            raise InputError(f"{flag} {value} is for engines, but the format is onnx")
    is_default_precision = options.precision is None
    options.precision = options.precision or ("fp16" if is_engine else "fp32")
    for_tensorrt = is_engine or options.precision == "bf16"
    if options.server_repository and options.arch:
        raise InputError(RTX_SERVER_MESSAGE)
    if options.server_repository and options.precision == "bf16" and not is_engine:
        raise InputError(
            "the server runs an ONNX graph on ONNX Runtime, which cannot load a bf16 one: "
            "use --format tensorrt, or another --precision"
        )
    options.target = options.target or ("tensorrt" if for_tensorrt else "onnxruntime")
    settings = ExportOptions(
        **{entry.name: getattr(options, entry.name) for entry in fields(ExportOptions)}
    )
    workspace = options.workspace and parse_bytes(options.workspace)

    output = options.output or Path("model.engine" if is_engine else "model.onnx")
    if model_directory := options.server_repository and options.server_repository / "aris":
        output = server.get_model_path(model_directory, is_engine)
        check_overwrite(model_directory / server.CONFIG_FILE_NAME, options.overwrite)
    check_overwrite(output, options.overwrite)

    import_optional("torch", "export", "exporting")
    from aris_deploy.export.engine import Builder
    from aris_deploy.export.files import export_engine, export_onnx
    from aris_deploy.models.checkpoint import load_network

    builder = Builder(options.arch, workspace)
    if is_engine and is_rtx(builder.import_library()) and model_directory:
        raise InputError(RTX_SERVER_MESSAGE)
    network = load_network(options.model)
    spec = network.config.spec
    if spec.fixed and options.dynamic_scale:
        raise InputError(f"this model has only the scale x{spec.fixed.scale}: omit --dynamic-scale")
    if not (spec.fixed or options.dynamic_scale or options.scale is not None):
        raise InputError("one of --dynamic-scale and --scale is required")
    if is_default_precision and settings.precision in spec.unsupported_precisions:
        settings = replace(settings, precision="fp32")
    manifest = settings.create_manifest(network.config)
    if is_engine:
        summaries, shapes = export_engine(network, manifest, output, builder)
    else:
        summaries, shapes = export_onnx(network, manifest, output)
    if model_directory:
        server.write_server_config(model_directory, manifest, shapes, is_engine)
        if options.max_batch and not server.get_max_batch_size(manifest, shapes):
            summaries.append(
                "the server cannot batch requests to this graph, so clients batch by themselves"
                + ": --scale allows it" * options.dynamic_scale
            )
    print(
        f"{output}: {settings.precision}, {output.stat().st_size / 1e6:.1f} MB",
        *summaries,
        sep="\n  ",
    )
    return 0
