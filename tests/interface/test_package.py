import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from PIL import Image

from aris_deploy.images.sample import draw_sample

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("install_source", ["wheel", "git"])
def test_installed_package_upscales_outside_checkout(tmp_path, install_source):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    pip = [sys.executable, "-m", "pip"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    if install_source == "wheel":
        subprocess.run([*pip, "wheel", *offline, "-w", tmp_path, source], check=True)
        (package,) = tmp_path.glob("*.whl")
    else:
        shutil.copy(ROOT / ".gitignore", source)
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for step in (["init"], ["add", "."], ["commit", "-m", "Test"]):
            subprocess.run([*git, *step], check=True, capture_output=True)
        package = f"git+{source.as_uri()}"
    subprocess.run([*pip, "install", *offline, "-t", site, package], check=True)
    shutil.rmtree(source)

    packages = {path.parent.name for path in site.glob("*/__init__.py")}
    assert packages == {"aris_deploy", "aris_kernels"}
    # An editable install could mask a missing file, so compare the two trees.
    for tree in (ROOT / "aris_deploy", ROOT / "kernels/aris_kernels"):
        for path in (
            *tree.rglob("*.py"),
            *tree.rglob("*.safetensors"),
            *tree.rglob("*.toml"),
            tree / "py.typed",
        ):
            assert (site / path.relative_to(tree.parent)).is_file(), path

    draw_sample((30, 20)).save(tmp_path / "photo.png")
    command = [site / "bin/aris", "upscale", "photo.png", "-o", "upscaled.png", "--scale", "2.7"]
    subprocess.run(command, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(site)}, check=True)
    assert Image.open(tmp_path / "upscaled.png").size == (81, 54)


def link_distribution(name, site):
    """Link an installed distribution and its requirements into `site`, in place of downloading."""
    package = distribution(name)
    for entry in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
        if not (site / entry).exists():
            (site / entry).symlink_to(package.locate_file(entry))
    for requirement in map(Requirement, package.requires or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            link_distribution(requirement.name, site)


def test_documented_installation_without_torch_passes_doctor_and_upscales(directory):
    pytest.importorskip("onnxruntime")
    (names,) = re.findall(r"^pip install (msgspec .*)", (ROOT / "docs/export.md").read_text(), re.M)
    venv.create("clean", symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(directory / "clean")}))
    for name in names.split():
        link_distribution(name, site)
    (site / "aris_deploy").symlink_to(ROOT / "aris_deploy")

    def run_aris(*arguments):
        command = ["clean/bin/python", "-I", "-m", "aris_deploy", *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    doctor = run_aris("doctor")
    assert doctor.returncode == 0, doctor.stderr
    assert "torch is not installed" in doctor.stdout
    assert re.search(r"onnx +yes", doctor.stdout)
    draw_sample((30, 20)).save("in.png")
    line = "upscale", "in.png", "-o", "out.png", "--scale", "2.7"
    assert "needs torch" in run_aris(*line).stderr
    result = run_aris(*line, "--model", ROOT / "tests/stored_files/version_1/model.onnx")
    assert result.returncode == 0, result.stderr
    assert Image.open("out.png").size == (81, 54)
