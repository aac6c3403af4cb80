"""The remaining memory under Linux control groups, which enforce container limits."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

MEMBERSHIP, MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# Version 1 writes "no limit" as a number just under 2**63.
UNLIMITED = 2**62


class ControllerFiles(NamedTuple):
    limit: str
    usage: str
    # The prefix of the `memory.stat` keys that include a group's descendants.
    prefix: str


# Keyed by the hierarchy's controller name: "memory" in version 1, empty in version 2.
CONTROLLER_FILES = {
    "memory": ControllerFiles("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    "": ControllerFiles("memory.max", "memory.current", ""),
}


def get_remaining_memory() -> int:
    """Return the bytes left under the lowest limit. Page cache is reclaimable, so it is free."""
    remaining = UNLIMITED
    for group, files in _find_limited_groups():
        stats = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
        cached = sum(int(stats.get(f"{files.prefix}{age}active_file", 0)) for age in ("", "in"))
        used = int((group / files.usage).read_text()) - cached
        remaining = min(remaining, max(_read_limit(group, files) - used, 0))
    return remaining


@cache
def _find_limited_groups() -> list[tuple[Path, ControllerFiles]]:
    """Include all ancestors, since a container's own group may be mounted as the root."""
    groups = []
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller in CONTROLLER_FILES:
            process_group = Path(path.lstrip("/"))
            groups += [
                (MOUNT / controller / group, CONTROLLER_FILES[controller])
                for group in (process_group, *process_group.parents)
            ]
    return [(group, files) for group, files in groups if _read_limit(group, files) < UNLIMITED]


def _read_limit(group: Path, files: ControllerFiles) -> int:
    try:
        return int((group / files.limit).read_text())
    except (OSError, ValueError):  # the group is not mounted, or its limit is "max"
        return UNLIMITED
