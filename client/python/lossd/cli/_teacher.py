"""lossd teacher."""

import argparse
import contextlib
import os
import signal
import sys
import threading
from pathlib import Path
from typing import Any, NoReturn

import lossd
from lossd._folder.folder import check_writable, name_in
from lossd.cli import _common, _engines


def add_commands(commands: Any) -> None:
    parser = _common.add_command(commands, "teacher", _run, "serve a causal model as a teacher")
    _common.add_model(parser, required=False)
    parser.set_defaults(misspelt=parser.error)
    parser.add_argument(
        "--name",
        type=_common.name,
        help="what trainers call it (default: MODEL, or the folder's model)",
    )
    parser.add_argument(
        "--states",
        type=Path,
        metavar="FOLDER",
        help="serve this folder's states; MODEL, if given, runs and adds what it lacks",
    )
    _engines.add_flags(parser)
    parser.add_argument(
        "--ready-file", type=Path, metavar="PATH", help="exists while it serves some server"
    )
    parser.add_argument(
        "--exit-with-stdin", action="store_true", help="exit when standard input closes"
    )


def _exit_at_once(*_: object) -> NoReturn:
    """Before it serves there is nothing to hand back, and a download would hold up the exit."""
    os._exit(0)


def _terminate_when_stdin_closes() -> None:
    while os.read(sys.stdin.fileno(), 4096):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def _check_before_loading(args: argparse.Namespace) -> None:
    """Finds in a moment the mistakes that would otherwise show only after minutes."""
    _engines.check(args)
    if args.model is None:
        args.name = args.name or name_in(args.states)
    elif args.states is not None:
        check_writable(args.states)
    try:
        args.name = args.name or _common.name(args.model)
    except argparse.ArgumentTypeError as error:
        raise lossd.InvalidArgument(f"{error}; give another with --name") from None
    if args.ready_file is not None:
        if not os.access(args.ready_file.parent, os.W_OK):
            raise lossd.InvalidArgument(f"cannot create the ready file {args.ready_file}")
        args.ready_file.unlink(missing_ok=True)  # One that a killed worker has left.
    with (
        contextlib.suppress(lossd.Unavailable, lossd.DeadlineExceeded),
        lossd.Client(args.address, timeout=1, credentials=_common.credentials(args)) as client,
    ):
        client.server_info()


def _run(args: argparse.Namespace) -> None:
    if args.model is None and (args.states is None or args.engine != "transformers"):
        args.misspelt("MODEL is required, unless --states is given with no --engine")
    stop_signals = (signal.SIGTERM, signal.SIGINT)
    for number in stop_signals:
        signal.signal(number, _exit_at_once)
    if args.exit_with_stdin:
        threading.Thread(target=_terminate_when_stdin_closes, daemon=True).start()
    _check_before_loading(args)
    _engines.show_logs()
    if _engines.follow_first_node(args):
        return
    model = None
    if args.model is not None:
        tokenizer = _engines.load_tokenizer(args)
        model = _engines.load(args, args.name, tokenizer)
        if tokenizer is None:
            _engines.log.warning("it has no tokenizer, so trainers must pass tokenizer=None")
    worker = _common.import_worker().Worker(
        args.name,
        model,
        None,
        address=args.address,
        credentials=_common.credentials(args),
        batch_tokens=args.batch_tokens,
        ready_file=args.ready_file,
        states=args.states,
    )

    def stop(*_: object) -> NoReturn:
        for number in stop_signals:
            signal.signal(number, _exit_at_once)
        sys.exit(0)

    for number in stop_signals:
        signal.signal(number, stop)
    with contextlib.suppress(SystemExit), worker:
        while not worker.wait(timeout=0.2):  # A signal that reaches another thread wakes no wait.
            pass
    worker.wait()  # Its last states may not have been written.
