"""Repositories for Triton Inference Server, against its schema and ONNX Runtime's shapes."""

from pathlib import Path

import pytest

from aris_deploy.export.options import ExportOptions
from aris_deploy.export.server import write_server_config
from aris_deploy.models.checkpoint import save_network
from aris_deploy.models.config import ModelConfig
from aris_deploy.models.seeded import create_seeded_network
from support import CUBIC_GLOBAL, run_cli

onnxruntime = pytest.importorskip("onnxruntime")
schema = pytest.importorskip("tritonclient.grpc.model_config_pb2")


def read_config(path):
    from google.protobuf import text_format

    return text_format.Parse(Path(path).read_text(), schema.ModelConfig())


def get_dims(config):
    return {tensor.name: list(tensor.dims) for tensor in (*config.input, *config.output)}


def test_fixed_scale_graph_has_static_dims_and_batches(directory):
    save_network(create_seeded_network(CUBIC_GLOBAL), "global.safetensors")
    options = "--model global.safetensors --scale 2 --max-batch 8"
    assert run_cli(f"export {options} --server-repository served") == 0
    config = read_config("served/aris/config.pbtxt")
    session = onnxruntime.InferenceSession("served/aris/1/model.onnx")
    values = *session.get_inputs(), *session.get_outputs()
    assert get_dims(config) == {value.name: value.shape[1:] for value in values}
    assert get_dims(config)["upscaled"] == [3, 96, 96]
    assert (config.max_batch_size, config.HasField("dynamic_batching")) == (8, True)


@pytest.mark.parametrize("engine", [False, True])
def test_graph_with_size_input_is_not_batched(directory, engine):
    manifest = ExportOptions(max_batch=8, uint8=True).create_manifest(ModelConfig())
    shapes = {"image": [-1, -1, -1, 3], "size": [2], "box": [4], "upscaled": [-1, -1, -1, 3]}
    write_server_config(directory, manifest, shapes, engine)
    config = read_config("config.pbtxt")
    assert get_dims(config) == shapes
    assert [tensor.name for tensor in config.output] == ["upscaled"]
    assert config.output[0].data_type == schema.TYPE_UINT8
    assert [tensor.name for tensor in config.input if tensor.is_shape_tensor] == ["size"] * engine
    assert (config.max_batch_size, config.HasField("dynamic_batching")) == (0, False)
