"""Parsing and formatting of byte counts, and queries of the host's memory."""

import ctypes
import math
import os
import platform
import re
from numbers import Real

import numpy as np
import psutil

from aris_deploy.core.errors import InputError, OutOfMemoryError
from aris_deploy.system import cgroups

# Reading the free memory takes longer than a GPU needs for a small image.
MAX_UNCHECKED_BYTES = 1 << 20
MAX_CACHED_PRIMITIVES = 64
MAX_REUSED_BYTES = 2**25 - 2**16


def parse_bytes(amount: int | float | str) -> int:
    """Convert a number or a string to bytes. KiB and a bare K are 1024; KB is 1000."""
    if isinstance(amount, Real) and 0 <= amount < math.inf:
        return int(amount)
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(ib|i|b)?|b)?\s*", str(amount).lower())
    if not match:
        raise InputError(
            f"a memory size must be a byte count or a string like 512MiB or 1.5GiB, got {amount!r}"
        )
    number, prefix, unit = match.groups()
    return int(float(number) * (1000 if unit == "b" else 1024) ** " kmgt".index(prefix or " "))


def format_bytes(byte_count: int) -> str:
    """Format a byte count, rounding up so that a printed minimum budget is sufficient."""
    if byte_count > 100 << 30:
        return f"{-(-byte_count >> 30)}GiB"
    return f"{-(-byte_count >> 20)}MiB" if byte_count >= 1 << 20 else f"{byte_count}B"


def get_free_host_memory() -> int:
    return min(psutil.virtual_memory().available, cgroups.get_remaining_memory())


def release_host_memory() -> None:
    """Return free heap pages to the OS. Fragmentation can reach three times the live arrays."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def reuse_host_memory() -> None:
    """Raise glibc's trim threshold to 64 MiB, so that reallocating causes no page faults.

    The threshold is twice the size of the largest freed block under 32 MiB.
    """
    np.empty(MAX_REUSED_BYTES, np.uint8)


def limit_primitive_caches() -> None:
    """Bound oneDNN's and ideep's caches of compiled kernels. Both read this on their first use.

    Each input shape adds entries, so with the default of 1024 they grow by about 100 MiB.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(MAX_CACHED_PRIMITIVES))


def get_resident_memory() -> int:
    return psutil.Process().memory_info().rss


def require_host_memory(byte_count: int, purpose: str) -> None:
    """Raise `OutOfMemoryError` unless `byte_count` bytes are free.

    With overcommit, the allocation itself would succeed and the process be killed later.
    """
    if byte_count > MAX_UNCHECKED_BYTES and byte_count > (free_bytes := get_free_host_memory()):
        raise OutOfMemoryError(
            f"{purpose} needs {format_bytes(byte_count)}, "
            f"and only {format_bytes(free_bytes)} is free"
        )
