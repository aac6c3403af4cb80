"""`aris doctor`."""

import argparse
import importlib.util

from aris_deploy.core.errors import BackendError
from aris_deploy.system.imports import import_optional

SUMMARY = "report the device, library versions and the status of each backend"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", help="cpu, cuda, cuda:N or mps (default: CUDA if available)")
    add("--check", action="store_true", help="compare each available backend with the reference")


def run_command(options: argparse.Namespace) -> int:
    from aris_deploy.diagnosis import report

    print(*report.format_versions(), sep="\n")
    if not importlib.util.find_spec("torch"):
        return _report_without_torch(options)
    import_optional("torch", "export", "the rest of this report")
    from aris_deploy.diagnosis import backends, parity
    from aris_deploy.runtime.backends.selection import inspect_hardware

    hardware = inspect_hardware(options.device)
    statuses = backends.probe_backends(hardware)
    print("", backends.describe_device(hardware), "", *statuses, sep="\n")
    passed = options.device not in (None, "auto") or not backends.find_unusable_gpu()
    if not options.check:
        return int(not passed)
    print()
    for result in parity.check_parity(
        [status.backend for status in statuses if status.available], hardware
    ):
        print(result, flush=True)
        passed &= result.passed
    return int(not passed)


def _report_without_torch(options: argparse.Namespace) -> int:
    from aris_deploy.diagnosis.exported import probe_exported_backends

    statuses = probe_exported_backends(None if options.device == "auto" else options.device)
    print("", "torch is not installed, so only exported models run", "", *statuses, sep="\n")
    if options.check:
        raise BackendError("--check needs torch, which computes the reference")
    return int(not any(status.available for status in statuses))
