"""The `aris` command. Each module adds one subcommand."""

import argparse
import logging
import warnings
from collections.abc import Sequence
from typing import NoReturn

from aris_deploy.cli import doctor, evaluate, export, train, upscale
from aris_deploy.core.errors import ArisError, get_first_line
from aris_deploy.core.version import __version__

logger = logging.getLogger("aris_deploy")

COMMANDS = {
    "upscale": upscale,
    "eval": evaluate,
    "train": train,
    "export": export,
    "doctor": doctor,
}
SIGINT_EXIT_CODE = 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Print a one-line error without the usage text, and exit."""
        self.exit(2, f"aris: {message}\n")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with `arguments` (default: `sys.argv[1:]`) and return its exit code."""
    parser = _Parser(prog="aris", description="Super-resolution at any scale.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.SUMMARY, description=module.SUMMARY)
        command.set_defaults(run_command=module.run_command)
        module.add_arguments(command)
    options = parser.parse_args(arguments)

    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("aris: %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    # Decoders warn about nonstandard metadata, which does not affect the output.
    warnings.filterwarnings("ignore", module="PIL")
    for decoder in ("pyvips", "tifffile"):
        logging.getLogger(decoder).setLevel(logging.CRITICAL)
    try:
        return options.run_command(options)
    except (ArisError, OSError, MemoryError) as error:
        logger.error("%s", get_first_line(error))
        return 1
    except KeyboardInterrupt:
        return SIGINT_EXIT_CODE
    finally:
        logger.removeHandler(handler)
