"""`lossd serve`."""

import argparse
import os
from typing import Any

from lossd.local import find_server, server_environment


def add_commands(commands: Any) -> None:
    # No argument can hold that character, so every flag is left to the server, even --help.
    parser = commands.add_parser(
        "serve", help="run lossd-server, with its flags", prefix_chars="\0", add_help=False
    )
    parser.add_argument("flags", nargs="*")
    parser.set_defaults(run=_serve)


def _serve(args: argparse.Namespace) -> None:
    server = find_server()
    os.execve(server, [server, *args.flags], server_environment())
