"""Selects an operation's fastest implementation by timing, once per device and shape."""

import contextlib
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from aris_kernels.tuning import is_autotuning, measure_seconds


class Autotuner:
    """Times implementations, and caches the name of the fastest for each operation and shape.

    Outside `set_autotuning(True)`, a shape with no cached result uses the default implementation.

    Args:
        cache_path: A JSON Lines file, which must be specific to the device and library versions.
    """

    def __init__(self, cache_path: Path) -> None:
        self.best_implementations: dict[str, str] = {}
        self._cache_path = cache_path
        # A missing or truncated cache file only causes the timing to be repeated.
        with contextlib.suppress(OSError, ValueError):
            for line in cache_path.read_text().splitlines():
                self.best_implementations.update(json.loads(line))

    def create_dispatcher[Implementation: Callable[..., Any]](
        self, operation: str, **implementations: Implementation
    ) -> Implementation:
        """Return a function that calls the fastest implementation for its arguments.

        Args:
            operation: The prefix of the cache keys.
            **implementations: Equivalent functions whose first argument is a tensor. The first
                function is the default.
        """
        default = next(iter(implementations))

        def dispatch(*arguments: Any) -> Any:
            key = " ".join([operation, *map(_describe_argument, arguments)])
            if (
                is_autotuning()
                and key not in self.best_implementations
                and not _is_capturing(arguments[0])
            ):
                seconds = {
                    name: measure_seconds(partial(implementation, *arguments), arguments[0].device)
                    for name, implementation in implementations.items()
                }
                self._store_result(key, min(seconds, key=seconds.__getitem__))
            return implementations[self.best_implementations.get(key, default)](*arguments)

        return cast(Implementation, dispatch)

    def _store_result(self, key: str, best_name: str) -> None:
        self.best_implementations[key] = best_name
        with contextlib.suppress(OSError):
            self._cache_path.parent.mkdir(parents=True, exist_ok=True)
            with self._cache_path.open("a") as file:
                file.write(json.dumps({key: best_name}) + "\n")


def _describe_argument(argument: Any) -> str:
    """Bucket row counts by powers of two, so that most image sizes share a cache key."""
    if not isinstance(argument, Tensor):
        return str(argument)
    row_count = argument.shape[:-1].numel()
    return f"{argument.dtype}[2^{row_count.bit_length()},{argument.shape[-1]}]"


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
