"""Replaying a block or a batch of tiles as one CUDA graph, instead of many kernel launches."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

MAX_GRAPHS = 32
# The total size of the graphs' inputs and results. Their intermediate tensors share one pool.
MAX_STATIC_BYTES = 1 << 30


class _Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    source: Tensor
    result: Tensor
    function: Callable[[Tensor], Tensor]  # keeps alive the constants that the graph reads


class CudaGraphCache:
    """All graphs share one memory pool. That is safe because each result is copied out at once."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._captures: OrderedDict[Hashable, _Capture] = OrderedDict()
        self._seen: OrderedDict[Hashable, None] = OrderedDict()

    def run(self, key: Hashable, function: Callable[[Tensor], Tensor], source: Tensor) -> Tensor:
        """Return `function(source)`: directly the first time, and from then on by a graph.

        `key` and the source's shape and dtype must fully determine the launches of `function`.
        """
        key = key, source.shape, source.dtype
        capture = self._captures.get(key)
        if capture is None and key not in self._seen:
            self._seen[key] = None
            # The graph of a key that repeats less often would be evicted before its next use.
            if len(self._seen) > MAX_GRAPHS:
                self._seen.popitem(last=False)
            return function(source)
        with torch.cuda.device(self._device):
            if capture is None:
                capture = self._captures[key] = self._capture(function, source.clone())
                self._evict()
            self._captures.move_to_end(key)
            capture.source.copy_(source)
            capture.graph.replay()
            return capture.result.clone()

    def clear(self) -> None:
        self._captures.clear()
        self._seen.clear()

    def _evict(self) -> None:
        """Evict the least recently used graphs, but never the newest."""
        captures = self._captures
        while len(captures) > 1 and (
            len(captures) > MAX_GRAPHS
            or sum(capture.source.nbytes + capture.result.nbytes for capture in captures.values())
            > MAX_STATIC_BYTES
        ):
            self._seen.pop(captures.popitem(last=False)[0], None)

    def _capture(self, function: Callable[[Tensor], Tensor], source: Tensor) -> _Capture:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            function(source)  # compilation, self-checks and autotuning cannot be captured
        graph = torch.cuda.CUDAGraph()
        pool = next((capture.graph.pool() for capture in self._captures.values()), None)
        with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
            result = function(source)
        return _Capture(graph, source, result, function)
