"""Maps the two source trees to packages. The metadata is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=find_packages(include=["aris_deploy*"]) + find_packages("kernels"),
    package_dir={"aris_deploy": "aris_deploy", "aris_kernels": "kernels/aris_kernels"},
    package_data={"": ["bundled/*.safetensors", "presets/*.toml", "py.typed"]},
)
