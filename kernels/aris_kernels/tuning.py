"""Timing on a device, and the switch that allows kernels to be autotuned."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

TIMED_CALLS = 5
# Calls queue behind this delay, so Python's overhead, which a CUDA graph removes, is not timed.
SLEEP_CYCLES = 10_000_000

_autotuning = ContextVar("autotuning", default=False)


@contextmanager
def set_autotuning(enabled: bool) -> Iterator[None]:
    """Within the block, large launches on a GPU use the fastest of their configurations."""
    token = _autotuning.set(enabled)
    try:
        yield
    finally:
        _autotuning.reset(token)


def is_autotuning() -> bool:
    return _autotuning.get()


def measure_seconds(call: Callable[[], Any], device: torch.device) -> float:
    """Return the mean time of `call` on `device`, after one call that compiles.

    `triton.testing.do_bench` allocates 256 MB to flush the L2 cache, which no memory budget covers.
    """
    call()
    if device.type == "cpu":
        start_time = time.perf_counter()
        call()
        return time.perf_counter() - start_time
    with torch.cuda.device(device):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(SLEEP_CYCLES)
        start.record()
        for _ in range(TIMED_CALLS):
            call()
        end.record()
        end.synchronize()
    return start.elapsed_time(end) / 1000 / TIMED_CALLS
