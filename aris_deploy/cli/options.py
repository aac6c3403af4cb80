"""Options that several commands share."""

import argparse
from dataclasses import fields
from typing import Any

from aris_deploy.runtime.options import LoadOptions

LOAD_FIELDS = [entry for entry in fields(LoadOptions) if entry.metadata]


def add_model_arguments(parser: argparse.ArgumentParser, **overrides: dict[str, Any]) -> None:
    """`overrides` replaces arguments of `add_argument`, by the option's name."""
    group = parser.add_argument_group("model")
    for entry in sorted(LOAD_FIELDS, key=lambda entry: entry.name != "model"):
        flag = f"--{entry.name.replace('_', '-')}"
        group.add_argument(
            flag, default=entry.default, **{**entry.metadata, **overrides.get(entry.name, {})}
        )


def get_load_options(options: argparse.Namespace) -> dict[str, Any]:
    """Return the keyword arguments of `load` from the parsed command line."""
    return {entry.name: getattr(options, entry.name) for entry in LOAD_FIELDS}


def parse_numbers(text: str) -> tuple[float, ...]:
    """Parse comma-separated numbers. Integral values become `int`."""
    try:
        values = [float(item) for item in text.split(",") if item.strip()]
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"expected numbers such as 2,3,4.5, got {text!r}"
        ) from None
    return tuple(int(value) if value.is_integer() else value for value in values)


def parse_positive_int(text: str) -> int:
    """Parse an integer of at least 1. Scientific notation such as 4e9 is accepted."""
    try:
        value = float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected an integer, got {text!r}") from None
    if not value.is_integer():
        raise argparse.ArgumentTypeError(f"expected an integer, got {text!r}")
    if value < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text!r}")
    return int(value)


def parse_shape(text: str) -> tuple[int, int]:
    """Parse WIDTHxHEIGHT, or one side for both, to (height, width)."""
    lengths = text.lower().split("x")
    if len(lengths) > 2:
        raise argparse.ArgumentTypeError(f"expected a size such as 1920x1080, got {text!r}")
    return parse_positive_int(lengths[-1]), parse_positive_int(lengths[0])
