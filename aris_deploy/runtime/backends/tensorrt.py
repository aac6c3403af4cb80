"""TensorRT engines. CuPy holds the arrays."""

from pathlib import Path

import numpy as np

from aris_deploy.core.errors import BackendError, CheckpointError
from aris_deploy.core.resampling import Array
from aris_deploy.models.manifest import Manifest
from aris_deploy.runtime.backends.exported import ExportedBackend, import_cupy, parse_gpu_index
from aris_deploy.system.tensorrt_library import RTX_MARKER, get_error_logger, import_tensorrt

ALIGNMENT = 256  # of every tensor's address


def get_engine_gpu(device: str | None) -> int:
    if (gpu := parse_gpu_index(device or "cuda")) is None:
        raise BackendError("a TensorRT engine runs only on a CUDA device")
    return gpu


class TensorRTBackend(ExportedBackend):
    name = "tensorrt"

    def __init__(self, path: Path, device: str | None) -> None:
        gpu, content = get_engine_gpu(device), path.read_bytes()
        trt = import_tensorrt(rtx=RTX_MARKER.encode() in content)
        self._logger = get_error_logger(trt)
        with import_cupy(gpu).cuda.Device(gpu):
            self._runtime = trt.Runtime(self._logger)
            self._engine = self._runtime.deserialize_cuda_engine(content)
            if self._engine is None:
                raise CheckpointError(
                    f"{trt.__name__} {trt.__version__} cannot load it ({self._format_errors()}). "
                    "An engine is specific to a library version and GPU architecture: "
                    "export it again here"
                )
            # By default a context allocates memory for the profile's largest shapes.
            strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
            self._context = self._engine.create_execution_context(strategy)
            self._check_success(self._context is not None, "create an execution context")
        super().__init__(Manifest.from_json(self._engine.name), gpu)

    def execute(self, inputs: dict[str, Array], output: Array) -> None:
        context, cupy = self._context, self.xp
        self._logger.errors.clear()
        accepted = context.set_input_shape("image", inputs["image"].shape)
        arrays = {
            name: _align_array(array) for name, array in (inputs | {"upscaled": output}).items()
        }
        for name, array in arrays.items():
            accepted &= context.set_tensor_address(name, _get_address(array))
        self._check_success(
            accepted and tuple(context.get_tensor_shape("upscaled")) == output.shape,
            f"map the input shape {inputs['image'].shape} to {output.shape}",
        )
        # CuPy's pool reuses this allocation only for later work on the same stream.
        size = context.update_device_memory_size_for_shapes()
        scratch = cupy.cuda.alloc(size)
        context.set_device_memory(scratch.ptr, size)
        self._check_success(context.execute_async_v3(cupy.cuda.get_current_stream().ptr), "run")
        if arrays["upscaled"] is not output:
            output[...] = arrays["upscaled"]

    def _check_success(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            raise BackendError(f"TensorRT could not {action}: {self._format_errors()}")

    def _format_errors(self) -> str:
        return "; ".join(" ".join(error.split()) for error in self._logger.errors)


def _get_address(array: Array) -> int:
    """`size` is a shape tensor, which TensorRT reads on the host."""
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr


def _align_array(array: Array) -> Array:
    if _get_address(array) % ALIGNMENT == 0:
        return array
    if not isinstance(array, np.ndarray):
        return array.copy()
    buffer = np.empty(array.nbytes + ALIGNMENT, np.uint8)
    aligned = buffer[-_get_address(buffer) % ALIGNMENT :][: array.nbytes].view(array.dtype)
    aligned[...] = array
    return aligned
