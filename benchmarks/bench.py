"""One section's run: methods take turns on a case, and a failure costs only its own row."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from aris_deploy.core.errors import get_first_line
from aris_deploy.models import BUNDLED_MODELS
from aris_deploy.models.backbones.config import HatConfig
from aris_deploy.models.checkpoint import save_network
from aris_deploy.models.config import ModelConfig
from aris_deploy.models.families.global_.config import GlobalConfig
from aris_deploy.models.seeded import RELEASED, create_seeded_network
from aris_deploy.runtime.backends.selection import DTYPES, inspect_hardware, select_backend
from benchmarks.meters import (
    measure_matrix_rate,
    measure_memory_rate,
    measure_peak_memory,
    time_call,
)
from benchmarks.report import Report, get_machine_name

TINY_RELEASED = ModelConfig(
    HatConfig(4, 12, 1, 2, 2, 8, 16, overlapping_window=12, conv_width=4, gate_width=2),
    GlobalConfig(heads=2, encoder_layers=1, decoder_layers=2, feed_forward=24),
    RELEASED.scales,
)
MAX_RUNS = 200


@dataclass(frozen=True)
class Method:
    """`prepare` does the set-up and returns the call to time. `check` judges the call's result."""

    prepare: Callable[[], Callable[[], Any]]
    check: Callable[[Any], tuple[bool, str]]
    flop: float = 0
    traffic: float = 0  # the bytes that must be read and written
    notes: dict[str, Any] = field(default_factory=dict)
    extrapolation: float = 1  # how many such calls the row stands for
    once: bool = False  # so slow, and already so warm, that its first call is the measurement


class Bench:
    def __init__(
        self,
        section: str,
        device: str | None,
        tiny: bool,
        seconds: float,
        directory: Path,
        released: Path | None,
    ) -> None:
        self.hardware, self.tiny = inspect_hardware(device), tiny
        self.device, self.on_gpu = self.hardware.device, self.hardware.device.type == "cuda"
        self.report = Report(f"{get_machine_name(self.device)}/{section}", self.device, directory)
        self._deadline, self._released = time.monotonic() + seconds, released
        self._scratch = tempfile.TemporaryDirectory()
        self.scratch = Path(self._scratch.name)
        self.precision = select_backend("auto", "auto", self.hardware, RELEASED).precision
        self.dtype = DTYPES[self.precision]
        self.matrix_rate = measure_matrix_rate(
            self.device, self.dtype, self.select_size(256, 2048, 8192)
        )
        self.memory_rate = measure_memory_rate(self.device, self.select_size(2**20, 2**27, 2**30))
        self.report.machine |= {
            "precision": self.precision,
            "matrix_gflops": round(self.matrix_rate / 1e9),
            "memory_gb_per_s": round(self.memory_rate / 1e9),
        }

    def select_size(self, tiny: Any, cpu: Any, gpu: Any = None) -> Any:
        return tiny if self.tiny else gpu if self.on_gpu and gpu is not None else cpu

    @cached_property
    def models(self) -> dict[str, Path]:
        """Seeded weights run as fast as trained ones."""
        released = self._released or self.scratch / "released.safetensors"
        if not self._released:
            save_network(create_seeded_network(TINY_RELEASED if self.tiny else RELEASED), released)
        return BUNDLED_MODELS | {"released": released}

    def run_case(
        self,
        labels: dict[str, Any],
        methods: Callable[[], dict[str, Method]],
        seconds: float = 3,
        min_runs: int = 3,
    ) -> None:
        """Time each method for about `seconds` on a CPU, and a tenth of that on a GPU."""
        ready: dict[str, tuple[Method, Callable[[], Any], dict[str, Any]]] = {}
        for name, method in (self.attempt(labels, methods) or {}).items():
            if started := self.attempt(labels | {"method": name}, self._start, method):
                ready[name] = method, *started
        times = {
            name: [first_call["first_call_s"]] * method.once
            for name, (method, _, first_call) in ready.items()
        }
        seconds, min_runs = self.select_size(
            (0, 1), (seconds, min_runs), (seconds / 10, max(min_runs, 3))
        )
        for run in range(MAX_RUNS):
            for name, (method, call, _) in ready.items():
                if not method.once and (run < min_runs or sum(times[name]) < seconds):
                    times[name].append(time_call(call, self.device))
        for name, (method, _, first_call) in ready.items():
            self.report.add(
                **labels,
                method=name,
                **self._compute_figures(method, times[name]),
                **first_call,
                **method.notes,
            )

    def attempt(self, labels: dict[str, Any], step: Callable[..., Any], *arguments: Any) -> Any:
        if time.monotonic() > self._deadline:
            return self.report.add(**labels, skipped="out of time")
        try:
            return step(*arguments)
        except Exception as error:  # a baseline that is missing or broken is a result too
            return self.report.add(
                **labels, failed=f"{type(error).__name__}: {get_first_line(error)[:200]}"
            )

    def _start(self, method: Method) -> tuple[Callable[[], Any], dict[str, Any]]:
        started = time.perf_counter()
        call = method.prepare()
        result, peak = measure_peak_memory(call, self.device)
        setup = time.perf_counter() - started
        if self.on_gpu:
            call()  # tunes
            result = call()  # captures a CUDA graph
        passed, error = method.check(result)
        return call, {
            "matches": passed,
            "error": error,
            "peak_mib": peak >> 20,
            "first_call_s": setup,
        }

    def _compute_figures(self, method: Method, times: list[float]) -> dict[str, Any]:
        median, slowest = np.percentile(times, [50, 99])
        figures = {
            "median_s": median * method.extrapolation,
            "p99_s": slowest * method.extrapolation,
            "runs": len(times),
        }
        if method.extrapolation != 1:
            figures["extrapolated"] = True
        if method.flop:
            figures["matrix_share"] = method.flop / median / self.matrix_rate
        if method.traffic:
            figures["memory_share"] = method.traffic / median / self.memory_rate
        return figures
