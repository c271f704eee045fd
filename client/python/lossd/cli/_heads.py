"""lossd put-head, heads and drop."""

import argparse
import dataclasses
from collections.abc import Sequence
from typing import Any

import lossd
from lossd._base.progress import transfer_bar
from lossd.cli import _common
from lossd.cli._common import one_line, say

_PUT_NOTES = """\
It reads the head's weight and bias, or the embedding if they are tied, from
safetensors or `pytorch_model.bin`, and downloads only the shards that it needs.
It prints the scale and softcap that it found, and refuses a head that is
quantised. The norm may be RMSNorm, Gemma's form of it, or LayerNorm.

The server keeps the head until it is dropped or the server stops, and
`client.get_head(NAME)` finds it.
"""


def add_commands(commands: Any) -> None:
    put = _common.add_command(
        commands, "put-head", _put, "upload a model's head, to be kept", _PUT_NOTES
    )
    put.add_argument("name", metavar="NAME", type=_common.name, help="what clients call it")
    _common.add_model(put)
    put.add_argument(
        "--with-norm", action="store_true", help="add the final norm, for states taken before it"
    )
    put.add_argument(
        "--dtype", choices=_common.DTYPES, help="casts the weight (default: the checkpoint's)"
    )
    _common.add_command(commands, "heads", _list, "list the heads and teachers")
    drop = _common.add_command(
        commands,
        "drop",
        _drop,
        "free the head and the teacher of a name",
        "The teacher's workers exit.",
    )
    drop.add_argument("name", metavar="NAME", type=_common.name, help="every version of it goes")


def _shape(head: lossd.HeadInfo) -> str:
    return f"{head.vocab}x{head.hidden} {head.dtype}"


def _options(head: lossd.HeadInfo) -> str:
    options = {
        "bias": head.has_bias,
        f"scale={head.logit_scale:g}": head.logit_scale != 1,
        f"softcap={head.softcap or 0:g}": head.softcap,
        f"norm={head.norm}": head.norm,
    }
    return " ".join(text for text, present in options.items() if present)


def _put(args: argparse.Namespace) -> None:
    _common.need_extra("teacher")
    for client in _common.clients(args):
        client.server_info()  # A wrong address or token should not cost a download.
    library = _common.import_worker()
    head = library.read_head(
        args.model,
        revision=args.revision,
        with_norm=args.with_norm,
        trust_remote_code=args.trust_remote_code,
    )
    if args.dtype:
        import torch

        head = dataclasses.replace(head, weight=head.weight.to(getattr(torch, args.dtype)))
    for client in _common.clients(args):
        with transfer_bar(f"head to {client.server}", head.weight.nbytes) as bar:
            info = head.put(client, args.name, keep=True, progress=bar.update).info
        facts = [f"version {info.version.hex()}", _shape(info), _options(info)]
        say(f"{client.server} keeps {args.name!r}: {', '.join(filter(None, facts))}")
        if (versions := sum(each.name == args.name for each in client.list_heads())) > 1:
            print(f"  It has {versions} versions of that name; `lossd drop` frees them all.")


def _print_table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    lines = [[one_line(cell) for cell in row] for row in (titles, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines if rows else ():
        print(" ", "  ".join(map(str.ljust, line, widths)).rstrip())


def _list(args: argparse.Namespace) -> None:
    for client in _common.clients(args):
        heads, teachers = client.list_heads(), client.list_teachers()
        say(f"{client.server}{'' if heads or teachers else ' has no heads and no teachers'}")
        _print_table(
            ("HEAD", "VERSION", "SHAPE", "OPTIONS"),
            [(h.name, h.version.hex(), _shape(h), _options(h)) for h in heads],
        )
        _print_table(
            ("TEACHER", "VERSION", "SHAPE", "WORKERS", "MAX LENGTH", "OWNER"),
            [
                (
                    *(t.name, t.version.hex(), _shape(t.head), str(t.workers), str(t.max_length)),
                    "another tenant" if t.shared else "you",
                )
                for t in teachers
            ],
        )


def _drop(args: argparse.Namespace) -> None:
    total = 0
    for client in _common.clients(args):
        teachers, heads = client.drop_teacher(args.name), client.drop_head(args.name)
        total += teachers + heads
        if teachers or heads:
            say(f"{client.server} dropped {args.name!r}: teachers {teachers}, heads {heads}")
    if not total:
        raise lossd.NotFound(f"there is no head or teacher {args.name!r}; see `lossd heads`")
