"""The reference of the `lossd` command, from its parser."""

import argparse

from lossd.cli import make_parser
from scripts.site.markdown import plain, table

_HEADINGS = ("Argument", "Meaning")


def reference() -> str:
    parser = make_parser()
    (commands,) = (it for it in parser._actions if isinstance(it, argparse._SubParsersAction))
    # `serve` has the server's flags, and no help of its own.
    described = [command for command in commands.choices.values() if command.add_help]
    shared = table(_HEADINGS, map(_row, _for_servers(commands.choices["heads"])))
    return "\n".join([parser.epilog or "", *map(_section, described), f"## Servers\n\n{shared}"])


def _for_servers(command: argparse.ArgumentParser) -> list[argparse.Action]:
    groups = [group for group in command._action_groups if group.title == "servers"]
    return [action for group in groups for action in group._group_actions]


def _section(command: argparse.ArgumentParser) -> str:
    shared = _for_servers(command)
    own = [it for it in command._actions if it.dest != "help" and it not in shared]
    also = " It takes the [flags for servers](#servers)." if shared else ""
    return (
        f"## {command.prog}\n\n{command.description}{also}\n\n"
        f"```text\n{command.format_usage()}```\n\n"
        f"{table(_HEADINGS, map(_row, own))}\n{command.epilog}\n"
    )


def _row(action: argparse.Action) -> list[str]:
    if not action.help:
        raise ValueError(f"the argument {action.dest} has no help")
    name = action.option_strings[0] if action.option_strings else action.metavar
    return [f"`{name}`", plain(action.help % vars(action))]
