"""The reference, torch and triton backends: one network with three sets of operations."""

import logging
import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from fractions import Fraction
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from aris_deploy.core.errors import (
    ArisError,
    KernelFaultError,
    NonFiniteError,
    OutOfMemoryError,
    get_first_line,
)
from aris_deploy.core.geometry import Region, SamplingGrid, create_grids
from aris_deploy.core.resampling import Array
from aris_deploy.core.version import __version__
from aris_deploy.models.layers import WeightedLayer
from aris_deploy.models.network import convert_network, prepare_for_inference
from aris_deploy.models.network_base import FusedNetwork, Network
from aris_deploy.models.spec import Implementation
from aris_deploy.runtime.backends.base import Backend, BackendCapabilities
from aris_deploy.runtime.backends.cuda_graphs import CudaGraphCache
from aris_deploy.runtime.backends.selection import DTYPES, BackendConfig
from aris_deploy.runtime.backends.transfers import TransferQueue
from aris_deploy.system.cache import get_cache_path
from aris_deploy.system.memory import (
    get_free_host_memory,
    get_resident_memory,
    limit_primitive_caches,
    release_host_memory,
    reuse_host_memory,
)
from aris_kernels import (
    FUSED_OPS,
    MPS_OPS,
    ONEDNN_OPS,
    REFERENCE_OPS,
    Autotuner,
    KernelError,
    Operations,
    create_autotuned_operations,
    set_autotuning,
    triton_operations,
    with_block_kernels,
    with_fp32_residual,
    with_matmul_convolutions,
)

logger = logging.getLogger(__name__)

IMPLEMENTATIONS: dict[str, Implementation] = {
    "reference": "reference",
    "torch": "fused",
    "triton": "kernel",
}

# The CPU allocator, oneDNN, CUDA, cuBLAS and cuDNN report allocation failure as a RuntimeError.
OUT_OF_MEMORY_PATTERN = re.compile(
    r"CPUAllocator|bad_alloc|could not create a primitive$|out of memory|ALLOC(ATION)?_FAILED"
)

# Releasing memory in smaller amounts doubles the run time of the minimum plans.
MIN_RELEASE_BYTES = 8 << 20

# (tile, batch, chunk), keyed by device type and `ModelSpec.is_continuous`. A CPU is fastest when
# the working set fits its caches; a GPU is fastest with few, large launches.
PREFERRED_SIZES = {
    ("cpu", True): (320, 1, 112**2),
    ("cpu", False): (768, 2, 2048),
    ("mps", True): (1024, 1, 512**2),
    ("mps", False): (1024, 8, 8192),
    ("cuda", True): (2048, 1, 2048**2),
    ("cuda", False): (1536, 32, 16384),
}
# The fused x86 kernels block for the caches themselves. Their tiles trade halos for page faults.
FUSED_CPU_TILE_HALOS, FUSED_CPU_CHUNK = 32, 256**2


class TorchBackend(Backend):
    xp = torch
    device: torch.device

    def __init__(self, network: Network, backend_config: BackendConfig) -> None:
        self.config = network.config
        self.name, self.device, self.precision = (
            backend_config.backend,
            backend_config.device,
            backend_config.precision,
        )
        self._backend_config, dtype = backend_config, DTYPES[backend_config.precision]
        self._source_network = network  # in float32 on the host, for creating fallbacks
        # MPS has no float64, so images of any dtype are converted on the host.
        self._transfer_device = torch.device("cpu") if self.device.type == "mps" else self.device
        self._transfers, self._has_budget = TransferQueue(self._transfer_device), False
        self._is_tuning = False
        self._graphs: CudaGraphCache | None = None
        self.autotuner: Autotuner | None = None
        self.ops = self._create_operations()
        # On a GPU the fused kernels' weights fit shared memory only in half precision.
        self._fits_fused_kernels = self.precision != "fp32" or self.device.type == "cpu"
        if (
            self.name == "triton"
            and self.config.spec.has_fusable_blocks
            and self._fits_fused_kernels
        ):
            self.ops = with_block_kernels(self.ops)
        with self.execution_context():
            if self.device.type == "cpu":
                reuse_host_memory()
                limit_primitive_caches()
            self._fused = self._create_fused_network(network)
            if self._fused:
                self.network = self._fused.network
            elif self.name == "reference":
                self.network = convert_network(network, self.device, dtype)
            else:
                self.network = prepare_for_inference(network, self.device, dtype, self.ops)
        self._constants: dict[Fraction, Any] = {}
        self._fallbacks: dict[BackendConfig, TorchBackend] = {}
        tile, batch, chunk = PREFERRED_SIZES[self.device.type, self.config.spec.is_continuous]
        if self.device.type == "cpu":
            chunk = self.config.spec.cpu_chunk or chunk
            if self._fused:
                tile = max(tile, FUSED_CPU_TILE_HALOS * (self.config.spec.halo or 0))
                chunk = FUSED_CPU_CHUNK
        self.capabilities = BackendCapabilities(
            4 if backend_config.fp32_residual else dtype.itemsize,
            self._fused.implementation if self._fused else IMPLEMENTATIONS[self.name],
            tile,
            batch,
            chunk,
        )

    def _create_operations(self) -> Operations:
        ops = self._select_library_operations()
        if self.name != "triton":
            return with_fp32_residual(ops) if self._backend_config.fp32_residual else ops
        if self.device.type != "cuda":
            return triton_operations()
        versions = (__version__, torch.__version__, import_module("triton").__version__)
        gpu_name = torch.cuda.get_device_name(self.device)
        self.autotuner = Autotuner(get_cache_path("autotuning", ".jsonl", gpu_name, *versions))
        return create_autotuned_operations(self.autotuner, ops)

    def _select_library_operations(self) -> Operations:
        if self.name == "reference":
            ops = REFERENCE_OPS
        elif self.device.type == "mps":
            ops = MPS_OPS
        else:
            ops = ONEDNN_OPS if self._backend_config.onednn else FUSED_OPS
        is_cuda_fp32 = self.device.type == "cuda" and self.precision == "fp32"
        return with_matmul_convolutions(ops) if is_cuda_fp32 else ops

    def _create_fused_network(self, network: Network) -> FusedNetwork | None:
        spec, message = self.config.spec, "using one kernel per operation, not the fused ones: %s"
        if self._backend_config.onednn and self.precision == "fp32" and spec.is_fusable:
            return network.create_fused_cpu()
        if self.name != "triton" or not spec.has_fused_path:
            return None
        if not self._fits_fused_kernels:
            logger.info(message, "the precision is fp32, not fp16 or bf16")
            return None
        if spec.fusion_obstacle:
            logger.warning(message, spec.fusion_obstacle)
            return None
        return network.create_fused_triton(self.device, DTYPES[self.precision], self.autotuner)

    def tune(self) -> None:
        self._is_tuning = True
        # External layers may synchronize with the host, which graph capture forbids.
        is_capturable = not self.config.spec.has_external_layers
        if self.device.type == "cuda" and self.name != "reference" and is_capturable:
            self._graphs = self._graphs or CudaGraphCache(self.device)

    def get_free_memory(self) -> int:
        if self.device.type == "cpu":
            return get_free_host_memory()
        if self.device.type == "mps":  # which shares the host's memory
            free_bytes = torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
            return min(free_bytes, get_free_host_memory())
        stats = torch.cuda.memory_stats_as_nested_dict(self.device)
        cached = (
            stats["reserved_bytes"]["all"]["current"] - stats["allocated_bytes"]["all"]["current"]
        )
        return torch.cuda.mem_get_info(self.device)[0] + cached

    @contextmanager
    def limit_memory(self, budget: int | None) -> Iterator[None]:
        self._has_budget = budget is not None
        # torch's CUDA allocator releases its cache automatically when an allocation fails.
        if budget is None or self.device.type != "cpu":
            yield
            return
        release_host_memory()
        resident_bytes = get_resident_memory()

        # Released pages must be faulted in again: releasing them all the time costs 40% more.
        def release_above_threshold(*_: object) -> None:
            nonlocal resident_bytes
            if get_resident_memory() > resident_bytes + max(budget // 8, MIN_RELEASE_BYTES):
                release_host_memory()
                resident_bytes = get_resident_memory()

        with ExitStack() as hooks:
            for module in self.network.modules():
                if isinstance(module, WeightedLayer | torch.nn.Conv2d | torch.nn.Linear):
                    hooks.enter_context(module.register_forward_pre_hook(release_above_threshold))
            yield

    @contextmanager
    def execution_context(self, stream: int | None = None) -> Iterator[None]:
        stream_context = (
            nullcontext()
            if stream is None or self.device.type != "cuda"
            else torch.cuda.stream(_get_cuda_stream(stream, self.device))
        )
        try:
            with (
                _disable_tf32_convolutions(),
                torch.inference_mode(),
                torch.autocast(self.device.type, enabled=False),
                set_autotuning(self._is_tuning),
                stream_context,
            ):
                yield
        except KernelError as error:
            raise KernelFaultError(get_first_line(error)) from error
        except (MemoryError, RuntimeError) as error:
            if not _is_out_of_memory(error):
                raise
            if self._graphs:
                self._graphs.clear()
            raise OutOfMemoryError(f"{self.device} ran out of memory") from error

    def upload(self, pixels: Array) -> Tensor:
        return self._transfers.upload(pixels).float().to(self.device)

    def store(self, block: Tensor, destination: Array) -> None:
        self._transfers.store(block.to(self._transfer_device), destination)

    def finish(self) -> None:
        with torch.inference_mode():
            self._transfers.finish()

    def check_finite(self, planes: Tensor) -> Tensor:
        if self._fused:
            return planes  # its last kernel sets a flag instead
        # The check synchronizes with the device, so first finish the previous block's host copy.
        self.finish()
        return super().check_finite(planes)

    def check_results(self, stream: int | None) -> None:
        if self._fused:
            with self.execution_context(stream):
                self._require_finite(not self._fused.pop_non_finite())

    def run_local(self, planes: Tensor, grids: SamplingGrid, region: Region, chunk: int) -> Tensor:
        if self._fused:
            return self._render_fused(planes, grids, region, chunk, clamp=False)
        return self.network(planes, grids, region, ops=self.ops, chunk=chunk)

    def run_fused(
        self, pixels: Array, destination: Array, grids: SamplingGrid, region: Region, chunk: int
    ) -> None:
        images = self._transfers.upload(pixels).permute(0, 3, 1, 2)
        if images.is_floating_point() and self._fused and self._fused.float_image_dtype:
            images = images.to(self._fused.float_image_dtype)
        block = self._render_fused(images, grids, region, chunk, clamp=True)
        self.store(block.permute(0, 2, 3, 1), destination)

    def _render_fused(
        self, images: Tensor, grids: SamplingGrid, region: Region, chunk: int, clamp: bool
    ) -> Tensor:
        """The result has the dtype and the channel layout of `images`."""
        fused, shape = self._fused, (*images.shape[:2], *map(len, region))
        assert fused
        layout = torch.channels_last if images.stride(1) == 1 else torch.contiguous_format

        def render(images: Tensor) -> Tensor:
            output = torch.empty(
                shape, dtype=images.dtype, device=self.device, memory_format=layout
            )
            return fused.render(images, output, grids, region, chunk, clamp)

        return self._run_or_replay((grids, region, chunk, clamp, layout), render, images)

    def _run_or_replay(
        self, key: Hashable, function: Callable[[Tensor], Tensor], source: Tensor
    ) -> Tensor:
        # CUDA graphs retain a private memory pool between calls, which a budget cannot bound.
        if self._graphs and not self._has_budget:
            return self._graphs.run(key, function, source)
        return function(source)

    def run_tiles(self, tiles: Tensor, scale: Fraction, region: Region, chunk: int) -> Tensor:
        grids = create_grids(tiles.shape[2:], [int(size * scale) for size in tiles.shape[2:]])
        constants = None if self.name == "reference" else self._get_constants(scale, grids, chunk)
        run = partial(
            self.network, grids=grids, region=region, ops=self.ops, chunk=chunk, constants=constants
        )
        return self._run_or_replay((grids, region, chunk), run, tiles)

    def get_fallback(self, error: ArisError) -> "TorchBackend | None":
        backend_config = self._backend_config
        if isinstance(error, NonFiniteError) and backend_config.precision != "fp32":
            return self._get_variant(replace(backend_config, precision="fp32", fp32_residual=False))
        if (
            isinstance(error, KernelFaultError)
            and self.name == "triton"
            and backend_config.allow_backend_fallback
        ):
            return self._get_variant(replace(backend_config, backend="torch"))
        return None

    def get_high_precision_backend(self) -> "TorchBackend":
        """A model that predicts a residual never rounds the input values, so it needs no fp32."""
        is_accurate = self.precision == "fp32" or self.config.spec.predicts_residual
        if is_accurate or not self._backend_config.allow_fp32_fallback:
            return self
        return self._get_variant(
            replace(self._backend_config, precision="fp32", fp32_residual=False)
        )

    def _get_variant(self, backend_config: BackendConfig) -> "TorchBackend":
        if backend_config not in self._fallbacks:
            self._fallbacks[backend_config] = TorchBackend(self._source_network, backend_config)
        return self._fallbacks[backend_config]

    def _get_constants(self, scale: Fraction, grids: SamplingGrid, chunk: int) -> Any:
        """Cache the constants of every trained scale, which are small, and of the latest other."""
        if scale not in self._constants:
            for cached_scale in set(self._constants) - set(self.config.scales):
                del self._constants[cached_scale]
            self._constants[scale] = self.network.compute_constants(grids, self.ops, chunk)
        return self._constants[scale]


@contextmanager
def _disable_tf32_convolutions() -> Iterator[None]:
    """cuDNN's default, TF32, rounds inputs to 10 mantissa bits, which exceeds the error limits.

    `conv.fp32_precision` inherits from `cudnn.fp32_precision`, and that from the global setting.
    No value restores the initial state of `conv`, so it is assigned only if it is already explicit.
    """
    backends: Any = torch.backends
    cudnn = backends.cudnn
    with ExitStack() as stack:
        if cudnn.conv.fp32_precision != "ieee":
            # Getters resolve inheritance, so clear the global setting to read the stored value.
            global_precision, backends.fp32_precision = backends.fp32_precision, "none"
            stack.callback(setattr, cudnn, "fp32_precision", cudnn.fp32_precision)
            backends.fp32_precision = global_precision
            cudnn.fp32_precision = "ieee"
        if cudnn.conv.fp32_precision != "ieee":
            stack.callback(setattr, cudnn.conv, "fp32_precision", cudnn.conv.fp32_precision)
            cudnn.conv.fp32_precision = "ieee"
        yield


def _get_cuda_stream(handle: int, device: torch.device) -> torch.cuda.Stream:
    return (
        torch.cuda.ExternalStream(handle, device) if handle else torch.cuda.default_stream(device)
    )


def _is_out_of_memory(error: Exception) -> bool:
    has_memory_type = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return has_memory_type or bool(OUT_OF_MEMORY_PATTERN.search(str(error)))
