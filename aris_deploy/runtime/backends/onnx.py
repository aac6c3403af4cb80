"""The backends that run graphs on ONNX Runtime."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from aris_deploy.core.errors import BackendError, CheckpointError, get_first_line
from aris_deploy.core.geometry import Shape
from aris_deploy.core.resampling import Array
from aris_deploy.models.external_graph import check_channels, describe_graph, run_on_rgb
from aris_deploy.models.manifest import METADATA_KEY, Manifest
from aris_deploy.runtime.backends.exported import ExportedBackend
from aris_deploy.runtime.backends.onnx_session import Provider, import_onnxruntime

OUT_OF_MEMORY_PATTERN = re.compile(
    r"Failed to allocate|bad_alloc|out of memory|Available memory of"
)
IMAGE_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
# A network for 0..255 can map a flat image to far outside 0..1, and would give a white one.
PROBE_VALUE, MAX_PROBE_RESULT = 0.5, 8


def open_onnx(path: Path, provider: Provider, budget: int | None = None) -> ExportedBackend:
    """Load a graph of `aris export`, or another project's. `budget` is in bytes."""
    # Without TF32, the CUDA provider avoids the tensor cores in half precision too.
    session = provider.open_session(path, budget, allow_tf32=True)
    metadata = session.get_modelmeta().custom_metadata_map
    manifest = Manifest.from_json(metadata[METADATA_KEY]) if METADATA_KEY in metadata else None
    if provider.gpu is not None and _is_fp32(session, manifest):
        del session
        session = provider.open_session(path, budget, allow_tf32=False)
    if manifest:
        return OnnxBackend(session, manifest, provider, budget)
    return ExternalOnnxBackend(session, provider, budget)


def _is_fp32(session: Any, manifest: Manifest | None) -> bool:
    if manifest:
        return manifest.precision == "fp32"
    return any(value.type == "tensor(float)" for value in session.get_inputs())


class OnnxBackend(ExportedBackend):
    name = "onnx"

    def __init__(
        self, session: Any, manifest: Manifest, provider: Provider, budget: int | None
    ) -> None:
        super().__init__(manifest, provider.gpu)
        self.provider, self._session = provider, session
        self._output_name = session.get_outputs()[0].name
        self._run_options = import_onnxruntime().RunOptions()
        if budget is not None and self.gpu is not None:
            # Or blocks of earlier shapes would fill the bounded arena.
            key = "memory.enable_memory_arena_shrinkage"
            self._run_options.add_run_config_entry(key, f"gpu:{self.gpu}")

    def __str__(self) -> str:
        return f"{self.name} on {self.provider} in {self.precision}"

    def execute(self, inputs: dict[str, Array], output: Array) -> None:
        binding = self._session.io_binding()
        for name, array in inputs.items():
            binding.bind_input(name, *self._get_binding_arguments(array))
        binding.bind_output(self._output_name, *self._get_binding_arguments(output))
        if self.gpu is not None:
            # The session uses its own CUDA stream, which it synchronizes before returning.
            self.xp.cuda.get_current_stream().synchronize()
        try:
            self._session.run_with_iobinding(binding, self._run_options)
        except Exception as error:  # ONNX Runtime's exceptions have no common base class
            if OUT_OF_MEMORY_PATTERN.search(str(error)):
                raise MemoryError from error
            raise BackendError(f"ONNX Runtime failed: {get_first_line(error)}") from error

    def _get_binding_arguments(self, array: Array) -> tuple[Any, ...]:
        if isinstance(array, np.ndarray):
            return "cpu", 0, array.dtype.type, array.shape, array.ctypes.data
        return "cuda", self.gpu, array.dtype.type, array.shape, array.data.ptr


class ExternalOnnxBackend(OnnxBackend):
    """Another project's graph, which maps one NCHW image in 0..1 to another."""

    def __init__(self, session: Any, provider: Provider, budget: int | None) -> None:
        inputs, outputs = session.get_inputs(), session.get_outputs()
        if len(inputs) != 1 or len(outputs) != 1 or len(inputs[0].shape) != 4:
            raise CheckpointError(
                "was not made by `aris export`, and does not map one NCHW image to another: "
                f"it maps {_describe_values(inputs)} to {_describe_values(outputs)}"
            )
        image, self._session = inputs[0], session
        batch, channels, height, width = (
            size if isinstance(size, int) and size > 0 else None for size in image.shape
        )
        if not {image.type, outputs[0].type} <= set(IMAGE_DTYPES) or (batch or 1) != 1:
            raise CheckpointError(
                "must take and give float32 or float16 with a batch of 1, "
                f"got {_describe_values([image, *outputs])}"
            )
        self._input_name, self._channels = image.name, (channels or 3, 3)
        self._dtypes = IMAGE_DTYPES[image.type], IMAGE_DTYPES[outputs[0].type]
        check_channels(*self._channels)
        precision = "fp16" if self._dtypes[0] == np.float16 else "fp32"
        manifest = describe_graph((height, width), precision, self._probe_shape)
        check_channels(*self._channels)
        super().__init__(session, manifest, provider, budget)

    def _probe_shape(self, shape: Shape) -> Shape | None:
        """Run the graph, and record its output channels."""
        image: Array = np.full((1, self._channels[0], *shape), PROBE_VALUE, self._dtypes[0])
        try:
            (output,) = self._session.run(None, {self._input_name: image})
        except Exception:  # ONNX Runtime's exceptions have no common base class
            return None
        if output.ndim != 4:
            raise CheckpointError(f"its output must be NCHW, got the shape {output.shape}")
        if abs(median := float(np.median(output))) > MAX_PROBE_RESULT:
            raise CheckpointError(
                f"must take and give values in 0..1, but maps {PROBE_VALUE} to {median:.3g}"
            )
        self._channels = self._channels[0], output.shape[1]
        return output.shape[2], output.shape[3]

    def execute(self, inputs: dict[str, Array], output: Array) -> None:
        def run_network(images: Array) -> Array:
            pixels = self.xp.empty((1, self._channels[1], *output.shape[2:]), self._dtypes[1])
            images = self.xp.ascontiguousarray(images, self._dtypes[0])
            OnnxBackend.execute(self, {self._input_name: images}, pixels)
            return pixels

        output[...] = run_on_rgb(self.xp, run_network, inputs["image"], self._channels)


def _describe_values(values: list[Any]) -> str:
    return ", ".join(f"{value.name} ({value.type} {value.shape})" for value in values)
