"""Where results go, with the machine that gave them."""

import json
import os
import re
from pathlib import Path
from typing import Any

import torch

from aris_deploy.diagnosis.backends import get_device_name
from aris_deploy.diagnosis.report import get_installed_versions
from aris_deploy.system.atomic import write_atomically

RESULTS = Path(__file__).with_name("results")

Row = dict[str, Any]


def read_rows(path: Path) -> list[Row]:
    return json.loads(path.read_text())["rows"]


def describe_machine(device: torch.device) -> dict[str, str]:
    """Virtual machines give processors of different generations one name."""
    if device.type == "cuda":
        return {"device": get_device_name(device)}
    return {
        "device": get_device_name(device),
        "instructions": torch.backends.cpu.get_cpu_capability(),
    }


def get_machine_name(device: torch.device) -> str:
    return re.sub(r"\W+", "-", " ".join(describe_machine(device).values())).strip("-").lower()


class Report:
    """Prints each row and saves it at once, so that a run can be cut short."""

    def __init__(self, name: str, device: torch.device, directory: Path = RESULTS) -> None:
        self.path = directory / f"{name}.json"
        self.rows: list[Row] = []
        self.machine: dict[str, Any] = {
            **describe_machine(device),
            "cores": os.cpu_count(),
            "threads": torch.get_num_threads(),
            "versions": get_installed_versions(),
        }

    def add(self, **row: Any) -> None:
        row = {
            name: float(f"{value:.5g}") if isinstance(value, float) else value
            for name, value in row.items()
        }
        print(json.dumps(row), flush=True)
        self.rows.append(row)
        rows = ",\n".join(map(json.dumps, self.rows))
        with write_atomically(self.path) as partial:
            partial.write_text(
                f'{{"machine": {json.dumps(self.machine)},\n"rows": [\n{rows}\n]}}\n'
            )
