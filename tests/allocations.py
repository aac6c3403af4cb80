"""Recording torch's allocations."""

import numpy as np
import torch

from support import CPU, DEVICE


def measure_peak_allocation(call):
    """Return torch's peak allocated bytes during `call`, including library scratch space."""
    if DEVICE != CPU:
        torch.ones(8, 8, device=DEVICE).matrix_power(2)  # cuBLAS keeps a workspace from now on
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        call()
    events = [
        event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"
    ]
    return max(
        np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    )
