"""The command `lossd`. Its help is its reference, which `./run docs` puts in the site."""

import argparse
import os
import sys
from collections.abc import Sequence

from lossd._version import __version__
from lossd.cli import _doctor, _heads, _precompute, _serve, _teacher
from lossd.cli._common import Parser, one_line
from lossd.errors import Error

_NOTES = """\
`python -m lossd` is the same command. Every command that has `--address` acts
on all the replicas behind it.

A failure is one line on standard error, with status 1, or 2 for a misspelt
command. Characters in a name that a terminal would obey, or cannot show, are
escaped.
"""


def make_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="lossd",
        description="Runs a lossd server and its teachers, and manages heads.",
        epilog=_NOTES,
    )
    parser.add_argument("--version", action="version", version=f"lossd {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", dest="command", required=True)
    for module in (_serve, _teacher, _precompute, _heads, _doctor):
        module.add_commands(commands)
    return parser


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = make_parser()
    args, others = parser.parse_known_args(argv)
    if others and getattr(args, "engine", None) != "vllm":
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    args.for_vllm = [each for each in others if each != "--"]
    return args


def main(argv: Sequence[str] | None = None) -> None:
    """Exits with status 1 if the command fails, and 2 if it is misspelt."""
    args = parse(argv)
    try:
        args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # As in `lossd heads | head -1`. The exit would flush once more.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (Error, OSError) as error:
        sys.exit(f"lossd {args.command}: {one_line(str(error))}")
    except KeyboardInterrupt:
        sys.exit(130)
