"""Building a strongly typed engine, with TensorRT 10.4 to 11 or TensorRT for RTX."""

import contextlib
import ctypes.util
import re
import sys
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from aris_deploy.core.errors import BackendError
from aris_deploy.export.profile import get_profile_shapes
from aris_deploy.models.manifest import Manifest
from aris_deploy.runtime.backends.exported import import_cupy
from aris_deploy.system.atomic import write_atomically
from aris_deploy.system.cache import get_cache_path
from aris_deploy.system.tensorrt_library import (
    RTX_MARKER,
    get_error_logger,
    import_tensorrt,
    is_rtx,
)

CUDA_DRIVER = "nvcuda" if sys.platform == "win32" else "cuda"
# With the extra to install instead. On sm90 it builds an engine that it then cannot load.
CAPABILITIES_WITHOUT_RTX = {"70": "v100", "90": "tensorrt"}


@dataclass(frozen=True)
class Builder:
    architecture: str | None = None  # such as "sm80": TensorRT for RTX then needs no GPU
    workspace: int | None = None  # bytes
    gpu: int = 0

    def import_library(self) -> Any:
        """Return the TensorRT module. Call it first: it raises if this machine cannot build."""
        if self.architecture is None:
            try:
                trt = import_tensorrt()
                cupy = import_cupy(self.gpu)
            except BackendError as error:
                if ctypes.util.find_library(CUDA_DRIVER):
                    raise
                raise BackendError(
                    "--arch sm80, or another GPU's architecture, builds an engine without a GPU, "
                    "and this machine has no NVIDIA driver. It needs 'aris-deploy[tensorrt-rtx]'"
                ) from error
            capability = cupy.cuda.Device(self.gpu).compute_capability
            if is_rtx(trt) and capability in CAPABILITIES_WITHOUT_RTX:
                raise BackendError(
                    f"TensorRT for RTX does not support this GPU (sm{capability}): "
                    f"pip install 'aris-deploy[{CAPABILITIES_WITHOUT_RTX[capability]}]'"
                )
            return trt
        trt = import_tensorrt(rtx=True)
        supported = [
            name.lower()
            for name in trt.ComputeCapability.__members__
            if re.fullmatch(r"SM\d+", name)
        ]
        if self.architecture not in supported:
            raise BackendError(
                f"TensorRT for RTX builds for {', '.join(supported)}, not {self.architecture}"
            )
        return trt

    def get_gpu_name(self) -> str:
        if self.architecture:
            return self.architecture
        properties = import_cupy(self.gpu).cuda.runtime.getDeviceProperties(self.gpu)
        return f"{properties['name'].decode()} sm{properties['major']}{properties['minor']}"

    def build(self, model: bytes, manifest: Manifest) -> bytes:
        """Return the serialized engine for the serialized ONNX `model` and its `manifest`."""
        trt = self.import_library()
        device_context = (
            contextlib.nullcontext()
            if self.architecture
            else import_cupy(self.gpu).cuda.Device(self.gpu)
        )
        with device_context:
            return self._build(trt, model, manifest)

    def get_scratch_bytes(self) -> int:
        """Return the latest engine's scratch memory at its maximum shapes, or 0 if unreported."""
        return get_error_logger(self.import_library()).scratch_bytes

    def _build(self, trt: Any, model: bytes, manifest: Manifest) -> bytes:
        logger = get_error_logger(trt)
        builder = trt.Builder(logger)
        # Where every network is strongly typed, the flag is deprecated and may be gone.
        strongly_typed_flag = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
        network = builder.create_network(
            0 if strongly_typed_flag is None else 1 << int(strongly_typed_flag)
        )
        parser = trt.OnnxParser(network, logger)
        if not parser.parse(model):
            errors = [str(parser.get_error(index)) for index in range(parser.num_errors)]
            raise TensorRTError("parse the graph", errors + logger.errors)
        # An engine has no metadata, but it keeps its network's name.
        text = manifest.to_json()
        network.name = f"{text.removesuffix('}')}, {RTX_MARKER}}}" if is_rtx(trt) else text

        config = self._create_config(trt, builder, manifest)
        # TensorRT for RTX times nothing while it builds.
        timing_cache_path = get_cache_path(
            "timings", ".cache", trt.__name__, trt.__version__, self.get_gpu_name()
        )
        cache = None
        if not is_rtx(trt):
            cache = config.create_timing_cache(
                timing_cache_path.read_bytes() if timing_cache_path.exists() else b""
            )
            if cache is None or not config.set_timing_cache(cache, ignore_mismatch=False):
                config.set_timing_cache(cache := config.create_timing_cache(b""), False)
        config.progress_monitor = monitor = _create_progress_monitor(trt)
        engine = builder.build_serialized_network(network, config)
        if monitor.interrupted:
            raise KeyboardInterrupt
        if engine is None:
            raise TensorRTError("build the engine", logger.errors)
        if cache is not None:
            with (
                contextlib.suppress(OSError),
                write_atomically(timing_cache_path) as temporary_path,
            ):
                temporary_path.write_bytes(config.get_timing_cache().serialize())
        return bytes(engine)

    def _create_config(self, trt: Any, builder: Any, manifest: Manifest) -> Any:
        config, profile = builder.create_builder_config(), builder.create_optimization_profile()
        shapes = get_profile_shapes(manifest)
        profile.set_shape("image", *(shape.image for shape in shapes))
        if "size" in manifest.inputs:
            profile.set_shape_input("size", *(shape.size for shape in shapes))
        config.add_optimization_profile(profile)
        if hasattr(trt.BuilderFlag, "TF32"):
            config.clear_flag(trt.BuilderFlag.TF32)  # it rounds float32 to 10 bits
        if self.workspace:
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, self.workspace)
        if is_rtx(trt):
            # Its default target is every GPU since Ampere, which excludes Turing.
            name = (self.architecture or "current").upper()
            config.num_compute_capabilities = 1
            config.set_compute_capability(getattr(trt.ComputeCapability, name), 0)
        return config


class TensorRTError(BackendError):
    def __init__(self, action: str, messages: list[str]) -> None:
        lines = (" ".join(message.split()) for message in dict.fromkeys(messages))
        super().__init__(f"TensorRT could not {action}: {' | '.join(lines)}")


def _create_progress_monitor(trt: Any) -> Any:
    class ProgressMonitor(trt.IProgressMonitor):
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self.bars: dict[str, Any] = {}
            self.interrupted = False

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            self.bars[phase_name] = tqdm(
                desc=phase_name, total=num_steps, leave=False, disable=None
            )

        def step_complete(self, phase_name: str, step: int) -> bool:
            try:
                self.bars[phase_name].update()
            except KeyboardInterrupt:  # cannot propagate through TensorRT's native code
                self.interrupted = True
            return not self.interrupted

        def phase_finish(self, phase_name: str) -> None:
            self.bars.pop(phase_name).close()

    return ProgressMonitor()
