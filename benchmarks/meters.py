"""Time, memory, and the rates that bound them."""

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from aris_deploy.system.memory import release_host_memory


def time_call(call: Callable[[], Any], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    started = time.perf_counter()
    call()
    synchronize(device)
    return time.perf_counter() - started


def measure_peak_memory(call: Callable[[], Any], device: torch.device) -> tuple[Any, int]:
    """Return the call's result and its peak memory: by torch on a GPU, resident on a Linux CPU."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        return call(), torch.cuda.max_memory_allocated(device) - before
    release_host_memory()  # or the call could reuse freed memory unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _read_resident_bytes("VmRSS")
    return call(), _read_resident_bytes("VmHWM") - before


def _read_resident_bytes(field: str) -> int:
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) << 10


def measure_matrix_rate(device: torch.device, dtype: torch.dtype, side: int) -> float:
    """Return the FLOP/s of the fastest of some large matmuls."""
    left, right, result = torch.randn(3, side, side, device=device).to(dtype)
    times = (time_call(lambda: torch.mm(left, right.T, out=result), device) for _ in range(20))
    return 2 * side**3 / min(times)


def measure_memory_rate(device: torch.device, count: int) -> float:
    """Return the bytes read and written per second in the fastest of some large copies."""
    source, copy = torch.ones(2, count, dtype=torch.uint8, device=device)
    return 2 * count / min(time_call(lambda: copy.copy_(source), device) for _ in range(5))
