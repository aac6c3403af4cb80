"""The scratch memory of engines built for sm80, without a GPU: `python -m benchmarks.engines`."""

from typing import Any

import torch

from aris_deploy.core.geometry import format_shape
from aris_deploy.export.engine import Builder
from aris_deploy.export.onnx import trace_network
from aris_deploy.export.options import ExportOptions
from aris_deploy.models.checkpoint import load_network
from aris_deploy.models.seeded import create_seeded_network
from benchmarks.liif import LIIF
from benchmarks.report import RESULTS, Report, read_rows

COLUMNS = "Model", "Options", "Largest input", "Largest output", "Strips", "Scratch"
CASES: tuple[tuple[str, str, dict[str, Any]], ...] = (
    ("default", "", {}),
    ("default", "--max-size 512", {"max_size": 512}),
    ("default", "--max-size 512 --strips 1", {"max_size": 512, "strips": 1}),
    ("fast", "", {}),
    ("LIIF", "", {}),
)


def get_table_lines() -> list[list[object]]:
    return [
        [
            row["model"],
            f"`{row['flags']}`" if row["flags"] else "",
            *(row[key] for key in ("input", "output", "strips")),
            f"{row['scratch_mib'] / 1024:.2f} GiB",
        ]
        for row in read_rows(RESULTS / "engines.json")
    ]


def main() -> None:
    report, builder = Report("engines", torch.device("cpu")), Builder("sm80")
    for model, flags, options in CASES:
        network = create_seeded_network(LIIF) if model == "LIIF" else load_network(model)
        manifest = ExportOptions("tensorrt", "fp16", **options).create_manifest(network.config)
        builder.build(trace_network(network, manifest).SerializeToString(), manifest)
        limits = manifest.limits
        report.add(
            model=model,
            flags=flags,
            input=format_shape(limits.max_shape),
            output=format_shape(limits.max_output_shape or manifest.max_output_shape),
            strips=limits.strip_count or 1,
            scratch_mib=builder.get_scratch_bytes() >> 20,
        )


if __name__ == "__main__":
    main()
