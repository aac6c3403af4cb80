"""A model's configuration for NVIDIA Triton Inference Server."""

from pathlib import Path

from aris_deploy.models.manifest import UNLIMITED, Manifest
from aris_deploy.system.atomic import write_atomically

CONFIG_FILE_NAME = "config.pbtxt"


def get_model_path(directory: Path, engine: bool) -> Path:
    """Return the path of version 1 of the model in the server's model `directory`."""
    return directory / "1" / ("model.plan" if engine else "model.onnx")


def get_max_batch_size(manifest: Manifest, shapes: dict[str, list[int]]) -> int:
    """Return 0 unless the server can batch: that needs a batch axis in every input."""
    is_batchable = manifest.inputs == ("image",) and shapes["image"][0] == -1
    max_batch = manifest.limits.largest_batch
    return max_batch if is_batchable and max_batch < UNLIMITED else 0


def write_server_config(
    directory: Path, manifest: Manifest, shapes: dict[str, list[int]], engine: bool
) -> None:
    """Write `config.pbtxt` to `directory`, for an engine if `engine` and else for an ONNX file.

    `shapes` are the graph's own, since the server rejects -1 for an axis that the graph fixes.
    """
    image_type = "UINT8" if manifest.uint8 else "FP32"
    data_types = {"image": image_type, "size": "INT64", "box": "FP32", "upscaled": image_type}
    max_batch_size = get_max_batch_size(manifest, shapes)
    lines = [
        f'platform: "{"tensorrt_plan" if engine else "onnxruntime_onnx"}"',
        f"max_batch_size: {max_batch_size}",
    ]
    if max_batch_size:
        lines.append("dynamic_batching { }")
    for name, shape in shapes.items():
        role = "input" if name in manifest.inputs else "output"
        dims = shape[1:] if max_batch_size else shape
        shape_field = ", is_shape_tensor: true" * (engine and name == "size")
        fields = f'name: "{name}", data_type: TYPE_{data_types[name]}, dims: {dims}{shape_field}'
        lines.append(f"{role} {{ {fields} }}")
    with write_atomically(directory / CONFIG_FILE_NAME) as temporary_path:
        temporary_path.write_text("\n".join(lines) + "\n")
