"""Rewrites the tables and plots of the docs from the results: `python -m benchmarks.publish`."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

import aris_deploy
from aris_deploy.evaluation.baselines import lanczos
from aris_deploy.evaluation.degradations import compress
from aris_deploy.images.sample import draw_sample
from aris_deploy.models import BUNDLED_MODELS
from benchmarks import engines
from benchmarks.report import RESULTS, Row, read_rows

DOCS = Path(__file__).parents[1] / "docs"
COLUMNS = "Case", "Method", "Median", "p99", "Runs", "Throughput", "Of peak", "Peak MiB", "Error"
MIN_P99_RUNS = 100
BLOCK = re.compile(r"(<!-- table: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def format_table(header: Iterable[str], lines: Iterable[Iterable[object]]) -> str:
    names = list(header)
    return "".join(
        f"| {' | '.join(map(str, line))} |\n" for line in (names, ["---"] * len(names), *lines)
    )


def format_duration(seconds: float) -> str:
    return (
        f"{seconds:,.0f} s"
        if seconds >= 100
        else f"{seconds:.3g} s"
        if seconds >= 0.9995
        else f"{seconds * 1e3:.3g} ms"
    )


def get_case_name(row: Row) -> str:
    scale = row.get("scale") and f"x{row['scale']}"
    return " ".join(
        str(part) for part in (row["case"], row.get("use"), row.get("input"), scale) if part
    )


def format_timing_cells(row: Row) -> dict[str, str]:
    if "median_s" not in row:
        return {"Median": row.get("failed") or row["skipped"]}
    median = row["median_s"]
    cells = {
        "Median": format_duration(median) + " (extrapolated)" * bool(row.get("extrapolated")),
        "Runs": str(row["runs"]),
        "Error": row["error"] + " **differs**" * (not row["matches"]),
    }
    if row["runs"] >= MIN_P99_RUNS:
        cells["p99"] = format_duration(row["p99_s"])
    for key, unit in (("megapixels", "MP/s"), ("tiles", "tiles/s"), ("crops", "crops/s")):
        if key in row:
            cells["Throughput"] = f"{float(f'{row[key] / median:.3g}'):,g} {unit}"
    if bound := [(row[key], key) for key in ("matrix_share", "memory_share") if key in row]:
        fraction, key = max(bound)
        cells["Of peak"] = f"{fraction:.0%} {key.removesuffix('_share')}"
        cells["Peak MiB"] = str(row["peak_mib"])
    return cells


def format_timings(section: str) -> str:
    """A table for each machine."""
    parts = []
    for path in sorted(RESULTS.glob(f"*/{section}.json")):
        machine, rows = json.loads(path.read_text())["machine"], read_rows(path)
        names = [get_case_name(row) for row in rows]
        cells = [
            {"Case": name * (name != previous), "Method": row.get("method", "")}
            | format_timing_cells(row)
            for row, name, previous in zip(rows, names, ["", *names], strict=False)
        ]
        header = [column for column in COLUMNS if any(column in row for row in cells)]
        lines = ([row.get(column, "") for column in header] for row in cells)
        rates = "{matrix_gflops:,} GFLOP/s in {precision}, {memory_gb_per_s:,} GB/s".format(
            **machine
        )
        host = machine["device"]
        if "instructions" in machine:
            host += f" ({machine['instructions']})"
        parts.append(f"{host}: {rates}.\n\n{format_table(header, lines)}")
        if section in ("tiles", "techniques"):
            image = f"figures/{path.parent.name}-{section}.png"
            plot_rates(rows, DOCS / image)
            parts.append(f"![Tiles a second, by method]({image})\n")
    return "\n".join(parts)


def plot_rates(rows: list[Row], path: Path) -> None:
    cases = defaultdict(list)
    for row in rows:
        if "median_s" in row:
            cases[get_case_name(row)].append(row)
    figure = Figure((7, 0.26 * len(rows) + 0.7 * len(cases)), layout="constrained")
    for axes, (name, case_rows) in zip(
        figure.subplots(len(cases), squeeze=False)[:, 0], cases.items(), strict=True
    ):
        methods, rates = (
            [row["method"] for row in case_rows],
            [row["tiles"] / row["median_s"] for row in case_rows],
        )
        colors = [
            "#1f3a5f" if method.startswith(("ours", "+")) else "#b9bec6" for method in methods
        ]
        axes.bar_label(axes.barh(methods, rates, color=colors), fmt=" %.3g")
        axes.set(title=f"{name}: tiles a second", xlim=(0, 1.12 * max(rates)))
        axes.invert_yaxis()
    figure.savefig(path, dpi=90)


def format_ablation(name: str, case: str) -> str:
    """PSNR by method and scale, with bicubic's in brackets where a row has it."""
    cells: dict[str, dict[float, str]] = defaultdict(dict)
    for row in read_rows(RESULTS / f"{name}.json"):
        if row["case"] == case:
            baseline = f" ({row['bicubic']:.2f})" if "bicubic" in row else ""
            cells[row["method"]][row["scale"]] = f"{row['psnr']:.2f}{baseline}"
    scales = next(iter(cells.values()))
    return format_table(
        ["", *(f"x{scale}" for scale in scales)],
        ([name, *line.values()] for name, line in cells.items()),
    )


def read_quality_rows(case: str) -> list[Row]:
    return [row for row in read_rows(RESULTS / "quality.json") if row["case"] == case]


def format_quality(case: str) -> str:
    """PSNR by input and method."""
    rows = read_quality_rows(case)
    methods = [name for name in rows[0] if name not in ("case", "set", "scale")]
    lines = (
        [row["set"], f"x{row['scale']}", *(f"{row[name]:.2f}" for name in methods)] for row in rows
    )
    return format_table(["", "Scale", *methods], lines)


def plot_sweep() -> str:
    rows, figure = read_quality_rows("sweep"), Figure((7, 2.8), layout="constrained")
    axes = figure.subplots()
    for name in BUNDLED_MODELS:
        gains = [row[name] - row["bicubic"] for row in rows]
        axes.semilogx([row["scale"] for row in rows], gains, ".-", label=name)
    axes.set(xlabel="scale", ylabel="dB over bicubic")
    axes.set_xticks((ticks := [1, 1.5, 2, 3, 4, 6, 8, 12, 16]), map(str, ticks))
    axes.minorticks_off()
    axes.legend()
    figure.savefig(DOCS / "figures/gain-by-scale.png", dpi=90)
    return "![The gain over bicubic from x1.1 to x16](figures/gain-by-scale.png)\n"


def plot_comparison() -> str:
    rows, figure = read_rows(RESULTS / "comparison.json"), Figure((7, 3.6), layout="constrained")
    axes = figure.subplots()
    for row in rows:
        point = row["median_s"] * 1000, row["psnr"]
        axes.semilogx(
            *point, "o", color="#1f3a5f" if row["method"] in BUNDLED_MODELS else "#9aa1ab"
        )
        axes.annotate(row["method"], point, (-6, -3), textcoords="offset points", ha="right")
    axes.set(xlabel="ms per image", ylabel="PSNR (dB)")
    axes.margins(0.15, 0.08)
    figure.savefig(DOCS / "figures/quality-against-time.png", dpi=90)
    lines = (
        [row["method"], f"{row['psnr']:.2f}", format_duration(row["median_s"])] for row in rows
    )
    table = format_table(["", "PSNR", "Median time"], lines)
    return f"![PSNR against time per image](figures/quality-against-time.png)\n\n{table}"


def format_traffic() -> str:
    rows = read_rows(RESULTS / "traffic.json")
    lines = ([row["method"], row["launches"], f"{row['bytes'] / 1e6:,.0f}"] for row in rows)
    return format_table(["One HAT block on 32 tiles", "Launches", "MB"], lines)


def format_memory() -> str:
    lines = (
        [
            model,
            "{}x{}".format(*row["input"]),
            f"x{row['scale']}",
            row["budget"],
            f"{row['used_mib']} MiB",
        ]
        for model in ("bundled", "released")
        for row in read_rows(RESULTS / f"memory_{model}.json")
    )
    return format_table(["Model", "Input", "Scale", "Budget", "Used"], lines)


def format_case(section: str, case: str, **columns: str) -> str:
    """A table for each machine. `columns` maps each heading to a template over a row's fields."""
    return "\n".join(
        "{device}, {cores} cores:\n\n".format(**json.loads(path.read_text())["machine"])
        + format_table(
            (heading.replace("_", " ") for heading in columns),
            (
                [template.format(**row) for template in columns.values()]
                for row in read_rows(path)
                if row["case"] == case
            ),
        )
        for path in sorted(RESULTS.glob(f"*/{section}.json"))
    )


TABLES: dict[str, Callable[[], str]] = {
    **{case: partial(format_quality, case) for case in ("test", "degraded", "content", "variant")},
    **{
        case: partial(format_ablation, "ablation", case)
        for case in ("losses", "tiling", "untrained")
    },
    "frozen": partial(format_ablation, "frozen", "frozen"),
    "comparison": plot_comparison,
    "sweep": plot_sweep,
    "engines": lambda: format_table(engines.COLUMNS, engines.get_table_lines()),
    "traffic": format_traffic,
    "memory": format_memory,
    "files-directory": partial(
        format_case,
        "files",
        "directory",
        Output="{format}",
        Decode="{decode_cpu_s:.1f} s",
        Upscale="{upscale_cpu_s:.1f} s",
        Encode="{encode_cpu_s:.1f} s",
        Total="{total_s:.1f} s",
        Ratio="{ratio:.2f}",
        Strict_ratio="{strict_ratio:.2f}",
    ),
    "files-memory": partial(
        format_case, "files", "memory", Images="{images:,}", Peak="{peak_mib} MiB"
    ),
    "files-rerun": partial(
        format_case, "files", "rerun", Files="{images:,}", Time="{total_s:.1f} s"
    ),
    "video-peers": partial(
        format_case, "video", "peers", Input="{input}", Method="{method}", Rate="{fps:.2f} fps"
    ),
    "video-overhead": partial(
        format_case,
        "video",
        "overhead",
        Input="{input}",
        Call="`{method}`",
        Overhead="{overhead:.1%}",
    ),
    "video-pipeline": partial(
        format_case,
        "video",
        "pipeline",
        Case="{input} x{scale}, {preset}",
        Decode="{decode_fps:,.0f} fps",
        Upscale="{upscale_fps:.1f} fps",
        Convert="{convert_fps:,.0f} fps",
        Encode="{encode_fps:.1f} fps",
        Pipeline="{fps:.1f} fps",
        Of_the_slowest="{share:.0%}",
    ),
    "video-memory": partial(
        format_case, "video", "memory", Input="{input}", Frames="{frames:,}", Peak="{peak_mib} MiB"
    ),
    "video-flicker": partial(
        format_case, "video", "flicker", Method="{method}", Levels="{levels:.2f}"
    ),
}


def publish_tables(page: str) -> str:
    def fill(match: re.Match[str]) -> str:
        name = match[2]
        return f"{match[1]}{TABLES[name]() if name in TABLES else format_timings(name)}\n{match[3]}"

    return BLOCK.sub(fill, page)


def draw_comparison() -> Image.Image:
    """Lanczos beside the default model, on the test image as a JPEG of quality 60."""
    size = 446, 297
    source = compress(
        np.asarray(draw_sample(size)), size=(165, 110), file_format="JPEG", quality=60
    )
    results = [upscale(source, size=size) for upscale in (lanczos, aris_deploy.load())]
    return Image.fromarray(np.concatenate(results, axis=1))


if __name__ == "__main__":
    draw_comparison().save(DOCS / "figures/before-and-after.png", optimize=True)
    for path in DOCS.glob("*.md"):
        path.write_text(publish_tables(path.read_text()))
