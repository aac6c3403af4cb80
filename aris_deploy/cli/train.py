"""`aris train`."""

import argparse
import tomllib
from dataclasses import fields
from typing import Any, get_origin

from aris_deploy.cli.options import parse_numbers
from aris_deploy.training.recipe import PRESETS, TrainingConfig, read_recipe

SUMMARY = "train a plugin on a directory of images, or resume a run"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help=f"a TOML file, or {', '.join(PRESETS)}")
    for entry in fields(TrainingConfig):
        field_type: Any = get_origin(entry.type) or entry.type
        parse_options: dict[str, Any] = {
            "type": {tuple: parse_numbers, dict: parse_table}.get(field_type, field_type)
        }
        parser.add_argument(
            "--" + entry.name.replace("_", "-"),
            default=argparse.SUPPRESS,
            help=entry.metadata["help"],
            **({"action": argparse.BooleanOptionalAction} if field_type is bool else parse_options),
        )


def run_command(options: argparse.Namespace) -> int:
    names = {entry.name for entry in fields(TrainingConfig)}
    overrides = {name: value for name, value in vars(options).items() if name in names}
    recipe = read_recipe(options.config, overrides)
    from aris_deploy.training.loop import train

    train(recipe)
    return 0


def parse_table(text: str) -> dict[str, Any]:
    """Parse the body of a TOML inline table, such as `blocks=4,features=32`."""
    try:
        return tomllib.loads(f"value = {{{text}}}")["value"]
    except tomllib.TOMLDecodeError:
        raise argparse.ArgumentTypeError(
            f"expected settings such as blocks=4,features=32, got {text!r}"
        ) from None
