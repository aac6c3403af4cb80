#!/bin/sh
# Usage: benchmarks/bundle.sh DIRECTORY [options of `uv pip install`, such as --python-version 3.12]
# Copies the suite and its smaller dependencies to DIRECTORY. `python -m benchmarks` then runs in it
# on a machine without a network that has only torch, Triton and NumPy.
set -eu
root=$(dirname "$0")/.. directory=$1
shift
printf '%s\n' torch triton numpy |
    uv pip install --excludes /dev/stdin --target "$directory" "$@" \
        "$root" hypothesis pytest pytest-xdist tensorboard
cp -R "$root/benchmarks" "$root/tests" "$root/export" "$root/pyproject.toml" "$directory"
