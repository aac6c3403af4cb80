"""Whole images through the Python API, beside stock PyTorch."""

import itertools
import math
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

import aris_deploy
from aris_deploy.core.geometry import SamplingGrid, Shape
from aris_deploy.diagnosis.parity import compare_images
from aris_deploy.export.engine import Builder
from aris_deploy.export.onnx import trace_network
from aris_deploy.export.options import ExportOptions
from aris_deploy.images.sample import SAMPLE_SIZE, draw_sample
from aris_deploy.models.checkpoint import load_network
from aris_deploy.runtime.backends.base import Backend
from aris_deploy.runtime.backends.selection import DTYPES
from aris_deploy.runtime.pipeline import PipelineBuilder
from aris_deploy.runtime.stages import LocalPass
from aris_deploy.runtime.target import resolve_target
from aris_deploy.runtime.tile_stages import TilePass
from benchmarks import baselines
from benchmarks.bench import Bench, Method
from benchmarks.tiles import get_tile_grids

CHECKED_SIDE = 10  # input pixels, and whole output pixels at every scale here


def compare_bytes(actual: Any, expected: Any, precision: str) -> tuple[bool, str]:
    """Compare an 8-bit result with a float one in 0..1, apart from its rounding."""
    levels = np.asarray(actual, np.float64)
    return compare_images(
        np.clip(expected, (levels - 0.5) / 255, (levels + 0.5) / 255), expected, precision
    )


def get_checked_region(size: Shape, scale: float) -> tuple[tuple[int, ...], tuple[slice, ...]]:
    """Return the center of the test image's wheel, as an input box and as slices of the result."""
    left, top = (
        side * 55 // original // CHECKED_SIDE * CHECKED_SIDE
        for side, original in zip(size, SAMPLE_SIZE, strict=True)
    )
    region = (
        slice(round(start * scale), round((start + CHECKED_SIDE) * scale)) for start in (top, left)
    )
    return (left, top, left + CHECKED_SIDE, top + CHECKED_SIDE), tuple(region)


class ImageCases:
    def __init__(self, bench: Bench, model: str) -> None:
        self.bench, self.model, path = bench, model, bench.models[model]
        self.network = load_network(path)
        self.upscaler = cache(partial(aris_deploy.load, path, device=str(bench.device)))
        self.dtype = DTYPES[self.upscaler().backend.precision]
        self.baselines = baselines.BaselineSet(bench, self.network, self.dtype)

    def build_pipeline(self, shape: Shape, scale: float, tiling: str = "auto") -> list[Any]:
        return PipelineBuilder(self.network.config.spec, tiling).build(
            shape, resolve_target(shape, scale).grids
        )

    def count_flops(self, shape: Shape, scale: float) -> float:
        total = 0.0
        for stage in self.build_pipeline(shape, scale):
            if isinstance(stage, LocalPass):
                total += baselines.count_flops(self.network, (1, 3, *stage.source), stage.grids)
            elif isinstance(stage, TilePass):
                side = int(12 * stage.get_scale(0))
                center = (range(side, 3 * side),) * 2
                each = baselines.count_flops(
                    self.network,
                    (1, 3, 48, 48),
                    get_tile_grids(int(stage.get_scale(0))),
                    center,
                    True,
                )
                total += each * count_tiles(stage)
        return total

    def create_methods(self, size: Shape, scale: float, peers: str) -> dict[str, Method]:
        """`peers` is "none", "eager" or "all"."""
        pixels, shape, bench = np.asarray(draw_sample(size)), size[::-1], self.bench
        box, region = get_checked_region(size, scale)
        expected = self.upscaler(backend="reference")(pixels.astype("f4") / 255, scale, box=box)

        def check(precision: str, result: Any) -> tuple[bool, str]:
            if isinstance(result, Tensor):
                result = result.reshape(result.shape[-3:]).permute(1, 2, 0)[region].cpu().numpy()
            else:
                result = result[region]
            if result.dtype == np.uint8:
                return compare_bytes(result, expected, precision)
            return compare_images(result.clip(0, 1), expected, precision)

        precision = self.upscaler().backend.precision
        # On a GPU, stock fp32 rounds convolutions to TF32, and exports run in fp16.
        check_fp32 = partial(check, precision if bench.on_gpu else "fp32")
        notes = {"megapixels": math.prod(resolve_target(shape, scale).shape) / 1e6}
        method = partial(
            Method,
            check=partial(check, precision),
            flop=self.count_flops(shape, scale),
            notes=notes,
        )
        on_device = torch.tensor(pixels).permute(2, 0, 1).contiguous().to(bench.device)

        def api(image: Any = pixels, **options: str) -> Callable[[], Any]:
            return partial(self.upscaler(**options), image, scale)

        def stock(make: Callable[[], baselines.Run]) -> Callable[[], Any]:
            return partial(make(), on_device[None] / 255, resolve_target(shape, scale).grids)

        methods = {"ours": method(api, once=self.model == "released" and not bench.on_gpu)}
        if bench.on_gpu:
            methods["ours, on the device"] = method(partial(api, on_device))
        if self.model == "released":
            return methods | self._create_extrapolated_methods(shape, scale)
        if peers != "none":
            methods |= {
                name: method(partial(stock, make)) for name, make in self.baselines.eager.items()
            }
            methods[baselines.EAGER_FP32] = replace(methods[baselines.EAGER_FP32], check=check_fp32)
            methods["eager, in our tiles"] = method(
                partial(api, backend="reference", precision=precision)
            )
        if peers == "all":
            methods["torch.compile"] = method(partial(stock, self.baselines.compiled))
            methods["onnx"] = method(partial(api, backend="onnx"), check=check_fp32)
            if not (bench.on_gpu or bench.tiny):
                methods["OpenVINO"] = method(
                    partial(self._run_openvino, on_device[None] / 255, scale)
                )
            for name in ("onnx", "tensorrt") if bench.on_gpu else ():
                methods[f"{name}, whole image on the device"] = method(
                    partial(self._run_whole_image, name, on_device[None] / 255, scale)
                )
        return methods

    def _build_engine(self, shape: Shape, scale: float) -> Backend:
        """An engine whose profile just holds this image."""
        settings = ExportOptions("tensorrt", "fp16", None, scale, min(shape), max(shape))
        manifest, path = (
            settings.create_manifest(self.network.config),
            self.bench.scratch / "model.engine",
        )
        graph = trace_network(self.network, manifest).SerializeToString()
        path.write_bytes(Builder(gpu=self.bench.device.index).build(graph, manifest))
        return aris_deploy.load(path, device=str(self.bench.device)).backend

    def _run_openvino(self, planes: Tensor, scale: float) -> Callable[[], Any]:
        """Our exported graph on the whole image, compiled for its static shape."""
        # OpenVINO reports its import over the network, unless this package cannot be imported.
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
        core = import_module("openvino").Core()
        options = ExportOptions(scale=scale, max_size=max(planes.shape))
        graph = trace_network(self.network, options.create_manifest(self.network.config))
        model = core.read_model(graph.SerializeToString())
        model.reshape(list(planes.shape))
        compiled = core.compile_model(model, "CPU", {"PERFORMANCE_HINT": "LATENCY"})
        return lambda: torch.from_numpy(compiled(planes.numpy(), share_outputs=True)[0])

    def _run_whole_image(self, name: str, planes: Tensor, scale: float) -> Callable[[], Any]:
        """An exported graph alone: no tiles, transfers or conversions."""
        shape = planes.shape[2], planes.shape[3]
        is_engine, target = name == "tensorrt", resolve_target(shape, scale)
        backend = (
            self._build_engine(shape, scale) if is_engine else self.upscaler(backend=name).backend
        )
        with backend.execution_context():
            uploaded = backend.upload(planes)

        def call() -> Tensor:
            with backend.execution_context():
                return torch.from_dlpack(
                    backend.run_local(uploaded, target.grids, target.region, 0)
                )

        return call

    def _create_extrapolated_methods(self, shape: Shape, scale: float) -> dict[str, Method]:
        """One reference tile, times the tile count at the authors' stride and at ours."""
        tile = baselines.create_test_tile(self.bench, 48)
        methods = {}
        for tiling, name in (
            ("paper", "reference, authors' protocol"),
            ("auto", "reference, at our stride"),
        ):
            stage = self.build_pipeline(shape, scale, tiling)[0]

            grids = get_tile_grids(int(stage.get_scale(0)))

            def prepare(grid: SamplingGrid = grids) -> Callable[[], Any]:
                return partial(self.baselines.eager[baselines.EAGER_FP32](), tile, grid)

            def check(result: Tensor, grid: SamplingGrid = grids) -> tuple[bool, str]:
                expected = baselines.compute_expected(self.bench, self.network, tile, grid)
                return compare_images(
                    result.cpu(), expected, "bf16" if self.bench.on_gpu else "fp32"
                )

            count = count_tiles(stage)
            methods[name] = Method(
                prepare,
                check,
                notes={"tiles": count},
                extrapolation=count,
            )
        return methods

    def create_changing_scale_methods(self, size: Shape) -> dict[str, Method]:
        pixels, random = np.asarray(draw_sample(size)), np.random.default_rng(0)
        # The released model's untrained scales cost what the next trained one does.
        scales = itertools.cycle(random.uniform(1.5, 4, 1000))

        def call() -> Any:
            return (scale := float(next(scales))), self.upscaler()(pixels, scale)

        def check(outcome: Any) -> tuple[bool, str]:
            expected = self.upscaler(backend="reference")(pixels.astype("f4") / 255, outcome[0])
            return compare_bytes(outcome[1], expected, self.upscaler().backend.precision)

        return {"ours": Method(lambda: call, check)}


def count_tiles(stage: TilePass) -> int:
    return math.prod(len(tiling.get_spans(range(tiling.output_length))) for tiling in stage.tilings)


def _run(bench: Bench, model: str, cases: list[tuple[Shape, float, str]]) -> None:
    images, small = ImageCases(bench, model), bench.select_size((12, 12), (48, 48))
    labels: dict[str, Any]
    labels = {"case": model, "input": "{}x{}".format(*small), "scale": "1.5 to 4, changing"}
    bench.run_case(labels, partial(images.create_changing_scale_methods, small), seconds=4)
    for size, scale, peers in cases:
        labels = {"case": model, "input": "{}x{}".format(*size), "scale": scale}
        slow = model == "released" or math.prod(size) > 1e6
        bench.run_case(
            labels, partial(images.create_methods, size, scale, peers), 2, 1 if slow else 3
        )


def run_bundled(bench: Bench) -> None:
    full = [
        ((510, 339), 4, "all"),
        ((48, 48), 4, "eager"),
        *(((510, 339), scale, "eager" if bench.on_gpu else "all") for scale in (1.5, 2)),
        ((240, 160), 8, "eager" if bench.on_gpu else "none"),
    ]
    large = [
        ((1920, 1080), 2, "all"),
        # 0.25, 2.5 and 25 megapixels
        *((size, 4, "none") for size in ((144, 108), (456, 342), (1443, 1082))),
        ((128, 128), 30, "none"),
        ((3840, 2160), 1.5, "none"),
    ]
    _run(bench, "default", bench.select_size([((20, 12), 2.5, "eager")], full, full + large))


def run_fast(bench: Bench) -> None:
    small, large = ((48, 48), 4, "none"), ((1920, 1080), 2, "all" if bench.on_gpu else "none")
    peers = "eager" if bench.on_gpu else "all"
    full = [large, small, *(((510, 339), scale, peers) for scale in (1.5, 2, 4))]
    _run(bench, "fast", bench.select_size([((20, 12), 2.5, "all")], full))


def run_released(bench: Bench) -> None:
    cases = bench.select_size(
        [((50, 20), 2)], [((510, 339), 4)], [((510, 339), 4), ((510, 339), 1.5), ((48, 48), 30)]
    )
    _run(bench, "released", [(size, scale, "none") for size, scale in cases])
