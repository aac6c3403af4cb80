"""The manual's examples run, its links resolve, and the README's figures match the benchmarks."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

from aris_deploy.images.sample import draw_sample
from aris_deploy.training.recipe import read_recipe

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"(<!-- not run: [^\n]* -->\n)?```(sh|python|toml)\n(.*?)```", re.DOTALL)
GENERATED_TABLE = re.compile(r"<!-- table: \S+ -->(.*?)<!-- end -->", re.DOTALL)
FIGURES_SECTION = re.compile(r"^## Figures\n(.*?)(?=^## |\Z)", re.DOTALL | re.MULTILINE)
NUMBER = r"\d+(?:[.,]\d+)*"
FIGURE = re.compile(rf"({NUMBER})\s(s|ms|dB)\b")


def find_examples(page):
    """Return (language, text) for each example, except the setup commands that CI runs."""
    blocks = CODE_BLOCK.findall(page.read_text())
    return [
        (language, text)
        for skip_marker, language, text in blocks
        if not skip_marker and "uv run" not in text
    ]


def check_recipe_example(text):
    """Assert that each setting in the TOML `text` has that value in the loaded recipe."""
    Path("recipe.toml").write_text(text)
    recipe = read_recipe("recipe.toml")
    expected = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in tomllib.loads(text).items()
        if name != "preset"
    }
    assert expected
    assert {name: getattr(recipe, name) for name in expected} == expected


@pytest.mark.parametrize("page", [*filter(find_examples, PAGES)], ids=lambda page: page.stem)
@pytest.mark.slow
def test_examples_run_successfully(directory, page):
    spandrel = pytest.importorskip("spandrel.architectures.RCAN")
    network = spandrel.RCAN(scale=2, n_resgroups=1, n_resblocks=1, n_feats=8, reduction=4)
    torch.save(network.state_dict(), "RCAN_x2.pth")
    draw_sample().save("photo.png")
    for name, size in {"photos": (30, 20), "images": (390, 384)}.items():
        Path(name).mkdir()
        for index in range(2):
            draw_sample(size).save(f"{name}/{index}.jpg")

    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for language, text in find_examples(page):
        if language == "toml":
            check_recipe_example(text)
        else:
            shell = ["bash", "-ec"] if language == "sh" else [sys.executable, "-c"]
            subprocess.run([*shell, text], check=True, env={**os.environ, "PATH": search_path})


def test_links_resolve_to_files_and_headings():
    for page in PAGES:
        for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            if heading:
                titles = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
                anchors = {re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles}
                assert heading in anchors, (page.name, heading)


def test_readme_figures_appear_in_generated_benchmark_tables():
    (section,) = FIGURES_SECTION.findall((ROOT / "README.md").read_text())
    tables = "\n".join(GENERATED_TABLE.findall((ROOT / "docs/benchmarks.md").read_text()))
    # PSNR cells have no unit. Whole tokens are compared, so that 1.7 s does not match 11.7 s.
    figures = [
        number if unit == "dB" else f"{number} {unit}" for number, unit in FIGURE.findall(section)
    ]
    table_figures = {" ".join(match) for match in FIGURE.findall(tables)}
    table_numbers = set(re.findall(NUMBER, tables))
    assert figures
    assert [figure for figure in figures if figure not in table_figures | table_numbers] == []
