"""Opening an ONNX Runtime session on one execution provider, without a silent CPU fallback."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aris_deploy.core.errors import BackendError, CheckpointError, get_first_line
from aris_deploy.runtime.backends.exported import import_cupy, parse_gpu_index
from aris_deploy.system.imports import import_optional

# By the name of the `provider` option: ONNX Runtime's name, and what installs it.
PROVIDERS = {
    "cpu": ("CPUExecutionProvider", "'aris-deploy[onnx]'"),
    "cuda": ("CUDAExecutionProvider", "'aris-deploy[onnxruntime-gpu]'"),
    "openvino": ("OpenVINOExecutionProvider", "onnxruntime-openvino (on Python 3.12 or 3.13)"),
    "directml": ("DmlExecutionProvider", "onnxruntime-directml (on Windows)"),
    "coreml": ("CoreMLExecutionProvider", "onnxruntime (on macOS)"),
}
CPU_PROVIDER = PROVIDERS["cpu"][0]
OPENVINO_DEVICES = ("cpu", "gpu", "npu")
ACCURATE_MODE = {"EXECUTION_MODE_HINT": "ACCURACY"}
# Providers leave shape arithmetic on the CPU, but these operators are the network itself.
HEAVY_OPERATORS = {"Conv", "FusedConv", "NhwcFusedConv", "ConvTranspose", "MultiHeadAttention"}
LOG_SEVERITY_FATAL = 4  # lower-severity errors are also raised as exceptions


def import_onnxruntime(purpose: str = "running an ONNX model") -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read at import; 1.32 sends it by default
    return import_optional("onnxruntime", "onnx", purpose)


@dataclass(frozen=True)
class Provider:
    name: str = "cpu"
    device: str = ""  # CUDA's or DirectML's index, or one of `OPENVINO_DEVICES`

    def __str__(self) -> str:
        return f"{self.name}:{self.device}" if self.device else self.name

    @property
    def gpu(self) -> int | None:
        """The CUDA device that holds the arrays. Other providers take host arrays."""
        return int(self.device) if self.name == "cuda" else None

    @classmethod
    def select(cls, provider: str | None, device: str | None) -> "Provider":
        """Resolve the options. With onnxruntime-gpu installed, the default is CUDA."""
        name, _, suffix = (provider or "").lower().partition(":")
        if provider and name not in PROVIDERS:
            raise BackendError(f"provider must be one of {', '.join(PROVIDERS)}, got {provider!r}")
        if name in ("", "cpu", "cuda") and not suffix:
            has_cuda = PROVIDERS["cuda"][0] in import_onnxruntime().get_available_providers()
            gpu = parse_gpu_index(device or name or ("cuda" if has_cuda else "cpu"))
            selected = cls() if gpu is None else cls("cuda", str(gpu))
        elif name == "openvino" and suffix in ("", *OPENVINO_DEVICES):
            selected = cls(name, suffix or "cpu")
        elif not suffix or (name == "directml" and suffix.isdecimal()):
            selected = cls(name, suffix)
        else:
            raise BackendError(
                "a provider's device must be directml:N or "
                f"openvino:{'|'.join(OPENVINO_DEVICES)}, got {provider!r}"
            )
        is_consistent = selected.name in ("cpu", "cuda") or device in (None, "cpu")
        if name not in ("", selected.name) or not is_consistent:
            raise BackendError(f"provider {provider!r} does not run on device {device!r}")
        return selected

    def check_available(self) -> None:
        runtime, (runtime_name, package) = import_onnxruntime(), PROVIDERS[self.name]
        if runtime_name not in runtime.get_available_providers():
            raise BackendError(
                f"this ONNX Runtime has no {runtime_name.removesuffix('ExecutionProvider')}: "
                f"uninstall it, then pip install {package}"
            )
        if self.gpu is not None:
            import_cupy(self.gpu)

    def get_options(self, budget: int | None, allow_tf32: bool = False) -> dict[str, Any]:
        if self.name == "cuda":
            options = {
                "device_id": self.gpu,
                "use_tf32": int(allow_tf32),
                "arena_extend_strategy": "kSameAsRequested",
                "cudnn_conv_algo_search": "HEURISTIC",
            }
            limits = {"gpu_mem_limit": budget, "cudnn_conv_use_max_workspace": 0}
            return options if budget is None else options | limits
        if self.name == "openvino":
            # By default it lowers fp32 graphs to bf16 or fp16 where the device has them.
            device = self.device.upper()
            return {"device_type": device, "load_config": json.dumps({device: ACCURATE_MODE})}
        if self.name == "directml":
            return {"device_id": int(self.device or 0)}
        # Core ML's older format computes in fp16, and lacks most operators.
        return {"ModelFormat": "MLProgram"} if self.name == "coreml" else {}

    def open_session(self, path: Path, budget: int | None, allow_tf32: bool) -> Any:
        """With a `budget` in bytes, the memory arenas are bounded or off, which is slower."""
        self.check_available()
        runtime, runtime_name = import_onnxruntime(), PROVIDERS[self.name][0]
        options = runtime.SessionOptions()
        options.log_severity_level = LOG_SEVERITY_FATAL
        options.enable_cpu_mem_arena = budget is None
        # A memory pattern is cached per input shape, and tiles have many. DirectML forbids it.
        options.enable_mem_pattern = False
        if self.name == "cuda":
            runtime.preload_dlls()
            # Keeps the weights, which a budget excludes, out of the bounded arena.
            options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
        if self.name == "openvino":  # which optimizes the graph better from its original operators
            options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if self.name != "cpu":
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        providers = [(runtime_name, self.get_options(budget, allow_tf32))]
        try:
            session = runtime.InferenceSession(path, options, providers, enable_fallback=False)
        except Exception as error:  # ONNX Runtime's exceptions have no common base class
            hint = " (a CPU runs only fp32 and fp16 graphs)" * ("NOT_IMPLEMENTED" in str(error))
            raise CheckpointError(
                f"ONNX Runtime cannot load it{hint}: {get_first_line(error)}"
            ) from error
        if self.name != "cpu":
            self._check_assignment(session)
        return session

    def _check_assignment(self, session: Any) -> None:
        if PROVIDERS[self.name][0] not in session.get_providers():
            raise BackendError(
                f"ONNX Runtime could not initialize {self}: fix its setup, or use provider cpu"
            )
        cpu_operators = {
            node.op_type
            for subgraph in session.get_provider_graph_assignment_info()
            if subgraph.ep_name == CPU_PROVIDER
            for node in subgraph.get_nodes()
        }
        if unsupported := sorted(cpu_operators & HEAVY_OPERATORS):
            raise BackendError(
                f"provider {self} leaves this graph's {', '.join(unsupported)} on the CPU: export "
                "it with --scale and equal --min-size and --max-size, or use provider cpu"
            )
