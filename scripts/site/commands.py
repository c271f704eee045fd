"""The reference of the `lossd` command, from its parser."""

import argparse

from lossd.cli import make_parser
from scripts.site.markdown import plain, table


def reference() -> str:
    parser = make_parser()
    (commands,) = (it for it in parser._actions if isinstance(it, argparse._SubParsersAction))
    # `serve` has the server's flags, and no help of its own.
    described = [command for command in commands.choices.values() if command.add_help]
    return "\n".join([parser.epilog or "", *map(_section, described)])


def _section(command: argparse.ArgumentParser) -> str:
    rows = [_row(action) for action in command._actions if action.dest != "help"]
    return (
        f"## {command.prog}\n\n{command.description}\n\n"
        f"```text\n{command.format_usage()}```\n\n"
        f"{table(['Argument', 'Meaning'], rows)}\n{command.epilog}\n"
    )


def _row(action: argparse.Action) -> list[str]:
    if not action.help:
        raise ValueError(f"the argument {action.dest} has no help")
    name = action.option_strings[0] if action.option_strings else action.metavar
    return [f"`{name}`", plain(action.help % vars(action))]
