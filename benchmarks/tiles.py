"""The released model on the same tiles: ours, every baseline, and what each technique gains."""

from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import aris_deploy
from aris_deploy.core.geometry import Region, SamplingGrid, create_grids, to_slice
from aris_deploy.diagnosis.parity import compare_images
from aris_deploy.models.checkpoint import load_network
from aris_deploy.models.network import convert_network, prepare_for_inference
from aris_deploy.runtime.backends.base import Backend
from aris_deploy.runtime.backends.pytorch import TorchBackend
from aris_kernels import Operations, set_autotuning
from benchmarks import baselines
from benchmarks.bench import Bench, Method

TILE = 48
OURS, OURS_VALID = "ours, whole tile", "ours, valid region"


def get_tile_grids(scale: int) -> SamplingGrid:
    return create_grids((TILE, TILE), (TILE * scale,) * 2)


class Tiles:
    def __init__(self, bench: Bench) -> None:
        self.bench, path = bench, bench.models["released"]
        network = load_network(path)
        self.network = network
        self.backend = cache(
            lambda name: aris_deploy.load(path, backend=name, device=str(bench.device)).backend
        )
        self.baselines = baselines.BaselineSet(bench, network, bench.dtype)
        self.tile = baselines.create_test_tile(bench, TILE)
        self.expected = cache(self._reference)

    def _reference(self, scale: int) -> Tensor:
        return baselines.compute_expected(
            self.bench, self.network, self.tile, get_tile_grids(scale)
        )

    def method(
        self,
        prepare: Callable[[], Callable[[], Any]],
        scale: int,
        batch: int,
        precision: str,
        region: Region | None = None,
        cached: bool = False,
    ) -> Method:
        def check(result: Any) -> tuple[bool, str]:
            expected = self.expected(scale)
            expected = (
                expected[..., to_slice(region[0]), to_slice(region[1])] if region else expected
            )
            return compare_images(torch.from_dlpack(result)[-1:].float().cpu(), expected, precision)

        flop = baselines.count_flops(
            self.network, (batch, 3, TILE, TILE), get_tile_grids(scale), region, cached
        )
        return Method(prepare, check, flop, notes={"tiles": batch})

    def prepare_backend(
        self, name: str, scale: int, batch: int, region: Region
    ) -> Callable[[], Any]:
        backend: Backend = self.backend(name)
        backend.tune()
        with backend.execution_context():
            tiles = backend.upload(self.tile.repeat(batch, 1, 1, 1))

        def call() -> Any:
            with backend.execution_context():
                return backend.run_tiles(tiles, Fraction(scale), region, backend.capabilities.chunk)

        return call

    def create_methods(self, scale: int, batch: int, peers: bool) -> dict[str, Method]:
        whole, center = (range(TILE * scale),) * 2, (range(12 * scale, 36 * scale),) * 2
        method, half = partial(self.method, scale=scale, batch=batch), self.bench.precision
        tiles = self.tile.repeat(batch, 1, 1, 1)

        def stock(make: Callable[[], baselines.Run], count: int = batch) -> Callable[[], Any]:
            return partial(make(), tiles[:count], get_tile_grids(scale))

        methods = {
            OURS: method(
                partial(self.prepare_backend, "auto", scale, batch, whole),
                precision=half,
                cached=True,
            ),
            OURS_VALID: method(
                partial(self.prepare_backend, "auto", scale, batch, center),
                precision=half,
                region=center,
                cached=True,
            ),
        }
        for name, make in self.baselines.eager.items():
            # The authors' code takes one tile a call, and on a GPU rounds convolutions to TF32.
            alone = name == baselines.EAGER_FP32
            precision = "fp32" if alone and not self.bench.on_gpu else half
            count = 1 if alone else batch
            methods[name] = self.method(partial(stock, make, count), scale, count, precision)
        if peers:
            methods["torch.compile"] = method(
                partial(stock, self.baselines.compiled), precision=half
            )
            for name in ("onnx", "tensorrt")[: 1 + self.bench.on_gpu]:
                methods[name] = method(
                    partial(self.prepare_backend, name, scale, batch, whole), precision="fp32"
                )
        return methods

    def create_techniques(self, scale: int, batch: int) -> dict[str, Method]:
        """Each adds one thing to the one before."""
        ours, bench = self.backend("auto"), self.bench
        assert isinstance(ours, TorchBackend)
        ours.tune()
        tiles, grid, tuned = self.tile.repeat(batch, 1, 1, 1), get_tile_grids(scale), ours.ops

        def step(ops: Operations, ready: bool, cached: bool) -> Callable[[], Any]:
            conversion = self.network, bench.device, bench.dtype
            network = (
                prepare_for_inference(*conversion, ops) if ready else convert_network(*conversion)
            )
            constants = network.compute_constants(grid, ops) if cached else None
            run = partial(network, tiles, grid, ops=ops, constants=constants)
            return torch.no_grad()(set_autotuning(True)(run))

        attending = replace(baselines.SDPA, attention=tuned.attention)
        ablation_steps = {
            "eager, SDPA": (baselines.SDPA, False, False),
            "+ constants per grid": (baselines.SDPA, False, True),
            "+ padding, fixed position bias": (baselines.SDPA, True, True),
            "+ our attention": (attending, True, True),
            "+ our window attention": (
                replace(attending, window_attention=tuned.window_attention),
                True,
                True,
            ),
            "+ fused matmuls and norms": (replace(tuned, block_kernels=None), True, True),
        }
        if tuned.block_kernels:
            ablation_steps["+ fused blocks"] = tuned, True, True
        methods = {
            name: self.method(
                partial(step, *settings), scale, batch, bench.precision, cached=settings[2]
            )
            for name, settings in ablation_steps.items()
        }
        final = self.create_methods(scale, batch, peers=False)
        if bench.on_gpu:
            methods["+ CUDA graph"] = final[OURS]
        return methods | {"+ last layers on the valid region": final[OURS_VALID]}


def run(bench: Bench) -> None:
    tiles = Tiles(bench)
    for scale in bench.select_size([2], [4, 8], [4, 8, 2, 12]):
        batch = bench.select_size(2, 1, 32 if scale <= 4 else 4)
        # Compiling and exporting are slow, and the headline scales have the first claim on time.
        peers = scale in (4, 8) or bench.tiny
        bench.run_case(
            {"case": "tile", "scale": scale}, partial(tiles.create_methods, scale, batch, peers)
        )


def run_techniques(bench: Bench) -> None:
    scale, batch = bench.select_size((2, 1), (4, 1), (4, 32))
    bench.run_case(
        {"case": "technique", "scale": scale}, partial(Tiles(bench).create_techniques, scale, batch)
    )
