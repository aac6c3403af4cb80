"""The whole suite: parity, a sweep, then timings. On a GPU it ends within 8 minutes."""

import argparse
import contextlib
import json
import os
import pkgutil
import subprocess
import sys
import time
from pathlib import Path

import psutil

from aris_deploy.runtime.backends.selection import inspect_hardware
from benchmarks.bench import Bench
from benchmarks.report import RESULTS, Row, get_machine_name, read_rows

# Each section's function, and its deadline in seconds since the start of a GPU's run.
SECTIONS = {
    "parity": ("parity.run", 130),
    "sweep": ("sweep.run", 185),
    "kernels": ("kernels.run", 210),
    "bundled": ("images.run_bundled", 270),
    "fast": ("images.run_fast", 290),
    "released": ("images.run_released", 310),
    "techniques": ("tiles.run_techniques", 330),
    "startup": ("startup.run", 355),
    "tiles": ("tiles.run", 420),
    "liif": ("liif.run", 445),
    "training": ("training.run", 470),
    "video": ("video.run", 200),
    "files": ("files.run", 470),
}
# These mostly time the host's codecs, so a GPU runs them only if they are named.
HOST_SECTIONS = ("video", "files")
# A CPU runs these only at tiny sizes, in Triton's interpreter.
TRITON_SECTIONS = ("sweep",)
# A section starts no row this close to its end.
DEADLINE_MARGIN = 15
UNLIMITED = 1e6


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", help=f"default: {', '.join(SECTIONS)}")
    add("--device", default="auto")
    add("--released", type=Path, help="HAT_ARIS.pt (default: seeded weights of its shape)")
    add("--results", type=Path, default=RESULTS, help="the directory for the JSON files")
    add("--tiny", action="store_true", help="small sizes, to test the suite itself")
    add("--unlimited", action="store_true", help="on a GPU too, take the time that all rows need")
    add("--timeout", type=float, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"unknown sections: {', '.join(unknown)}")
    if options.timeout:
        (name,) = options.sections
        pkgutil.resolve_name(f"benchmarks.{SECTIONS[name][0]}")(
            Bench(
                name,
                options.device,
                options.tiny,
                options.timeout,
                options.results,
                options.released,
            )
        )
        return 0

    started, device, problems = time.monotonic(), inspect_hardware(options.device).device, []
    on_gpu = device.type == "cuda"
    omitted = HOST_SECTIONS if on_gpu else () if options.tiny else TRITON_SECTIONS
    for name in options.sections or [name for name in SECTIONS if name not in omitted]:
        limited = on_gpu and not options.unlimited
        seconds = SECTIONS[name][1] - (time.monotonic() - started) if limited else UNLIMITED
        if failure := _run_in_subprocess(name, seconds, options, on_gpu):
            problems.append(f"{name}: {failure}")
        with contextlib.suppress(FileNotFoundError):
            rows = read_rows(options.results / get_machine_name(device) / f"{name}.json")
            problems += [f"{name}: {json.dumps(row)}" for row in rows if _is_our_failure(row)]
    print(*problems, sep="\n", file=sys.stderr)
    return int(bool(problems))


def _run_in_subprocess(
    name: str, seconds: float, options: argparse.Namespace, on_gpu: bool
) -> str | None:
    """In a process of its own: a CUDA error is fatal to the process."""
    command = [sys.executable, "-m", "benchmarks", name, "--device", options.device]
    command += ["--results", options.results, "--timeout", str(max(seconds - DEADLINE_MARGIN, 1))]
    command += ["--tiny"] * options.tiny + ["--released", options.released] * bool(options.released)
    is_interpreted = name in TRITON_SECTIONS and not on_gpu
    process = psutil.Popen(
        command, env={**os.environ, "TRITON_INTERPRET": "1"} if is_interpreted else None
    )
    try:
        return f"exit code {code}" if (code := process.wait(max(seconds, 1))) else None
    except (psutil.TimeoutExpired, subprocess.TimeoutExpired):
        for descendant in (*process.children(recursive=True), process):
            with contextlib.suppress(psutil.NoSuchProcess):
                descendant.kill()
        return "out of time"


def _is_our_failure(row: Row) -> bool:
    """A baseline may be missing or inexact. An exported backend may only be missing."""
    method = str(row.get("method", "ours"))
    is_ours = method.startswith(("ours", "aris", "load", "+"))
    is_exported = method.startswith(("onnx", "tensorrt"))
    return (is_ours and "failed" in row) or (
        (is_ours or is_exported) and row.get("matches") is False
    )


if __name__ == "__main__":
    sys.exit(main())
