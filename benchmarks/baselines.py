"""The reference network, run in each way that stock PyTorch offers."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from aris_deploy.core.geometry import Region, SamplingGrid
from aris_deploy.images.sample import draw_sample_planes
from aris_deploy.models.backbones.config import TAIL_SCALE
from aris_deploy.models.backbones.transformer import Block, Group
from aris_deploy.models.families.global_.plugin import Layer
from aris_deploy.models.network import build_network, convert_network
from aris_deploy.models.network_base import Network
from aris_deploy.models.positions import add_detail, get_axis
from aris_deploy.runtime.backends.cuda_graphs import CudaGraphCache
from aris_kernels import FUSED_OPS, REFERENCE_OPS, Operations, Positions
from benchmarks.bench import Bench

# From images and their output grids to the result.
Run = Callable[[Tensor, SamplingGrid], Tensor]

EAGER_FP32 = "eager fp32"
SDPA = REFERENCE_OPS.with_attention(FUSED_OPS.attention)
SDPA_BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "math": SDPBackend.MATH,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}


def xformers_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    from xformers.ops import memory_efficient_attention

    return memory_efficient_attention(
        *(part.transpose(1, 2) for part in (query, key, value))
    ).transpose(1, 2)


def get_sdpa_backends(bench: Bench) -> dict[str, SDPBackend]:
    return dict(list(SDPA_BACKENDS.items())[: 4 if bench.on_gpu else 2])


def run_sdpa(backend: SDPBackend, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(query, key, value)


def create_eager(
    bench: Bench,
    network: Network,
    dtype: torch.dtype,
    ops: Operations,
    autocast: torch.dtype | None = None,
) -> Run:
    return _create_runner(bench, convert_network(network, bench.device, dtype), ops, autocast)


def compute_expected(bench: Bench, network: Network, images: Tensor, grids: SamplingGrid) -> Tensor:
    """Return the network's result in fp32 through PyTorch's fused operators, on the host."""
    with torch.backends.cudnn.flags(enabled=False):  # which would round to TF32
        return create_eager(bench, network, torch.float32, FUSED_OPS)(images, grids).cpu()


def _create_runner(
    bench: Bench, network: Network, ops: Operations, autocast: torch.dtype | None = None
) -> Run:
    def run(images: Tensor, grids: SamplingGrid) -> Tensor:
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.enter_context(_tune_cudnn())
            if autocast not in (None, torch.float32):
                stack.enter_context(torch.autocast(bench.device.type, autocast))
            return network(images, grids, ops=ops)

    return run


def create_compiled(bench: Bench, network: Network, dtype: torch.dtype) -> Run:
    """torch.compile for static shapes; on a GPU, the whole network replays as one CUDA graph."""
    network = convert_network(network, bench.device, dtype)
    torch._dynamo.config.recompile_limit = 64
    is_local = network.config.spec.is_continuous
    run = _compile_local(bench, network) if is_local else _compile_global(bench, network)
    if not bench.on_gpu:
        return run
    graphs = CudaGraphCache(bench.device)
    return lambda images, grids: graphs.run(grids, lambda given: run(given, grids), images)


def _compile_local(bench: Bench, network: Any) -> Run:
    """The whole network as one graph. Its positions, which are exact fractions, stay outside."""

    @torch.compile(fullgraph=True, dynamic=False)
    def forward(images: Tensor, queries: list[Positions], pixels: list[Positions]) -> Tensor:
        decoded = network.plugin(
            network.backbone.encode(images, REFERENCE_OPS), *queries, REFERENCE_OPS
        )
        rows, columns = pixels
        detail = network.backbone.tail(decoded, REFERENCE_OPS)[
            ..., : len(rows.floor_index), : len(columns.floor_index)
        ]
        return add_detail(detail, images, rows, columns, network.config.backbone, REFERENCE_OPS)

    @cache
    def get_positions(grids: SamplingGrid, cell_size: int) -> list[Positions]:
        cells = (axis_grid.group_pixels(cell_size) for axis_grid in grids)
        return [get_axis(each, range(each.length)).to_positions(bench.device) for each in cells]

    def run(images: Tensor, grids: SamplingGrid) -> Tensor:
        with torch.no_grad(), _tune_cudnn():
            return forward(images, get_positions(grids, TAIL_SCALE), get_positions(grids, 1))

    return run


def _compile_global(bench: Bench, network: Network) -> Run:
    """Each repeated block is compiled once, which takes minutes less than 54 copies of it."""
    for module in network.modules():
        if isinstance(module, Block | Layer):
            module.compile(dynamic=False)
        elif isinstance(module, Group):
            module.register_forward_pre_hook(_build_tables)
    network.backbone.tail = torch.compile(network.backbone.tail, dynamic=False)  # type: ignore[method-assign]
    # The positional encoding is computed on the host, which a CUDA graph cannot hold.
    return _create_runner(
        bench, network, replace(SDPA, fourier_codes=_cache_clones(REFERENCE_OPS.fourier_codes))
    )


@contextmanager
def _tune_cudnn() -> Iterator[None]:
    """Let cuDNN time its algorithms, as a user who wants speed would."""
    previous, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = previous


def _cache_clones(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    cached = cache(function)
    return lambda *arguments: cached(*arguments).clone()


def _build_tables(group: object, inputs: tuple[Any, ...]) -> None:
    """Outside the compiled blocks, where a cached property would break the graph."""
    for windows in inputs[1]:
        for table in ("query_pixels", "key_pixels", "pixel_tokens", "relative_position_index"):
            getattr(windows, table)
    getattr(inputs[1].shifted, "mask")  # noqa: B009


def create_test_tile(bench: Bench, side: int) -> Tensor:
    return torch.from_numpy(draw_sample_planes((side, side)))[None].contiguous().to(bench.device)


class BaselineSet:
    """A network's baselines. Each is created on first use, and cached."""

    def __init__(self, bench: Bench, network: Network, dtype: torch.dtype) -> None:
        self.eager = {
            name: cache(make) for name, make in _get_eager_factories(bench, network, dtype).items()
        }
        self.compiled = cache(partial(create_compiled, bench, network, dtype))


def _get_eager_factories(
    bench: Bench, network: Network, dtype: torch.dtype
) -> dict[str, Callable[[], Run]]:
    """Return a factory for each baseline. In fp32, those that would repeat another are left out."""
    make, is_half = partial(create_eager, bench, network), dtype != torch.float32
    runs: dict[str, Callable[[], Run]] = {EAGER_FP32: partial(make, torch.float32, REFERENCE_OPS)}
    if is_half:
        runs["eager, half weights"] = partial(make, dtype, REFERENCE_OPS)
    if network.config.spec.is_continuous:
        if is_half:
            runs["eager, autocast"] = partial(make, torch.float32, REFERENCE_OPS, dtype)
        return runs
    runs["eager, SDPA"] = partial(make, dtype, SDPA)
    for name, backend in get_sdpa_backends(bench).items() if is_half else ():
        # Not every backend takes a bias, so the windows keep PyTorch's own choice.
        ops = replace(SDPA, attention=partial(run_sdpa, backend))
        runs[f"eager, autocast, SDPA {name}"] = partial(make, torch.float32, ops, dtype)
    if bench.on_gpu:
        runs["xformers"] = partial(make, dtype, replace(SDPA, attention=xformers_attention))
    return runs


def count_flops(
    network: Network,
    shape: tuple[int, ...],
    grids: SamplingGrid,
    region: Region | None = None,
    cached: bool = False,
) -> float:
    """Count the reference's matmul and convolution FLOPs. `cached` omits a grid's constants."""
    with torch.device("meta"), torch.no_grad():
        empty = build_network(network.config)
        constants = empty.compute_constants(grids, REFERENCE_OPS) if cached else None
        with FlopCounterMode(display=False) as counter:
            empty(torch.empty(shape), grids, region, constants=constants)
    return counter.get_total_flops()
