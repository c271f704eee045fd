"""What the commands share: their flags for a server, and their manners."""

import argparse
import contextlib
import importlib.util
import logging
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import lossd
from lossd._base import log
from lossd.client import DEFAULT_ADDRESS, address_or_default

DTYPES = ("bfloat16", "float16", "float32")

_CREDENTIALS = {
    "token": ("TOKEN", "the tenant's token; other users can see a flag, so prefer a file"),
    "token_file": ("PATH", "a file that holds the token"),
    "ca_file": ("PATH", "who may sign the server's certificate; turns on TLS"),
    "cert_file": ("PATH", "this client's certificate, for mutual TLS"),
    "key_file": ("PATH", "that certificate's key"),
    "server_name": ("NAME", "the name in the server's certificate"),
}


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(
            allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **options
        )

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {one_line(message)}; see `{self.prog} --help`\n")


def one_line(text: str) -> str:
    """Names may hold anything. This escapes what a terminal would obey, or cannot show."""
    encoding = sys.stdout.encoding or "utf-8"
    return log.one_line(text).encode(encoding, "backslashreplace").decode(encoding)


def say(line: str) -> None:
    print(one_line(line))


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def name(text: str) -> str:
    """Bytes that the locale does not know, as in an ASCII one, are taken as UTF-8."""
    with contextlib.suppress(UnicodeError):
        if 1 <= len(data := text.encode(errors="surrogateescape")) <= 256:
            return data.decode()
    raise argparse.ArgumentTypeError(f"the name {text!r} is not 1 to 256 bytes of UTF-8")


def name_for(model: str) -> str:
    """A model's own, or the end of it if it is too long."""
    return model.encode(errors="surrogateescape")[-256:].decode(errors="ignore")


def add_local_command(
    commands: Any, word: str, run: Callable[[argparse.Namespace], None], summary: str, notes: str
) -> argparse.ArgumentParser:
    """`notes` follow the flags in its help as they are, and are Markdown in the reference."""
    parser: argparse.ArgumentParser = commands.add_parser(
        word, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", epilog=notes
    )
    parser.set_defaults(run=run)
    return parser


def add_command(
    commands: Any,
    word: str,
    run: Callable[[argparse.Namespace], None],
    summary: str,
    notes: str = "",
) -> argparse.ArgumentParser:
    """One that acts on servers."""
    parser = add_local_command(commands, word, run, summary, notes)
    group = parser.add_argument_group("servers")
    group.add_argument(
        "--address",
        metavar="HOST:PORT[,...]",
        help=f"the servers and their replicas (default: $LOSSD_ADDRESS, or {DEFAULT_ADDRESS})",
    )
    for field, (kind, meaning) in _CREDENTIALS.items():
        flag = f"--{field.replace('_', '-')}"
        group.add_argument(flag, metavar=kind, help=f"{meaning} (default: $LOSSD_{field.upper()})")
    group.add_argument(
        "--tls",
        action="store_true",
        default=None,
        help="TLS, trusting the public authorities (default: $LOSSD_TLS)",
    )
    group.add_argument(
        "--encrypted-link",
        action="store_true",
        default=None,
        help="something else encrypts the link, so a token needs no TLS "
        "(default: $LOSSD_ENCRYPTED_LINK)",
    )
    return parser


def add_model(parser: argparse.ArgumentParser, required: bool = True) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        nargs=None if required else "?",
        help="a folder, or a name on the Hugging Face Hub; with transformers, also PEFT's adapters",
    )
    parser.add_argument("--revision", help="a branch, tag or commit on the Hub")
    parser.add_argument(
        "--trust-remote-code",
        action="store_true",
        help="run the code that the model comes with, which then counts in its version",
    )


def credentials(args: argparse.Namespace) -> lossd.Credentials:
    fields = (*_CREDENTIALS, "tls", "encrypted_link")
    return lossd.Credentials(**{field: getattr(args, field) for field in fields})


def clients(args: argparse.Namespace) -> Iterator[lossd.Client]:
    """One for each replica, open until the next is taken."""
    address = address_or_default(args.address)
    for rank in range(len(lossd.replicas(address))):
        with lossd.Client(
            address, timeout=3600, credentials=credentials(args), rank=rank
        ) as client:
            yield client


def need_extra(extra: str) -> None:
    needed = ("torch", "transformers", "accelerate", *(["trl"] if extra == "trl" else []))
    if missing := [package for package in needed if importlib.util.find_spec(package) is None]:
        raise lossd.FailedPrecondition(
            f"this needs {', '.join(missing)}; install the extra: pip install 'lossd[{extra}]'"
        )


def import_worker() -> Any:
    """lossd.worker, which takes seconds to import, with its libraries' chatter turned down."""
    import transformers

    from lossd import worker

    transformers.logging.set_verbosity_error()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    return worker
