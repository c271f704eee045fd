"""lossd teacher."""

import argparse
import contextlib
import logging
import os
import signal
import sys
import threading
from pathlib import Path
from typing import Any, NoReturn

import lossd
from lossd._base.log import logger
from lossd.cli import _common

log = logger("lossd.worker")


def add_commands(commands: Any) -> None:
    parser = _common.add_command(commands, "teacher", _run, "serve a causal model as a teacher")
    _common.add_model(parser)
    parser.add_argument("--name", type=_common.name, help="what trainers call it (default: MODEL)")
    parser.add_argument(
        "--device", help="cpu, cuda[:N], or all to spread it over the GPUs (default: auto)"
    )
    parser.add_argument(
        "--dtype", choices=("auto", *_common.DTYPES), help="default: auto, that of the checkpoint"
    )
    parser.add_argument(
        "--batch-tokens",
        type=_common.count,
        metavar="N",
        help="the most in one forward pass (default: 8192 on a GPU, 2048 on the CPU)",
    )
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
    _common.need_teacher_extra()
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
    stop_signals = (signal.SIGTERM, signal.SIGINT)
    for number in stop_signals:
        signal.signal(number, _exit_at_once)
    if args.exit_with_stdin:
        threading.Thread(target=_terminate_when_stdin_closes, daemon=True).start()
    _check_before_loading(args)
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)

    import torch

    # cuDNN builds a plan for each new shape of batch, which takes longer than the batch.
    torch.backends.cuda.enable_cudnn_sdp(False)
    library = _common.import_worker()
    model = library.load_model(
        args.model, revision=args.revision, device=args.device, dtype=args.dtype
    )
    tokenizer = library.load_tokenizer(args.model, revision=args.revision)
    worker = library.Worker(
        args.name,
        model,
        tokenizer,
        address=args.address,
        credentials=_common.credentials(args),
        batch_tokens=args.batch_tokens,
        ready_file=args.ready_file,
        private=True,
    )
    devices = sorted({str(weight.device) for weight in model.parameters()})
    log.info("loaded %r in %s on %s", args.model, model.dtype, ", ".join(devices))
    if tokenizer is None:
        log.warning("it has no tokenizer, so trainers must pass tokenizer=None")

    def stop(*_: object) -> NoReturn:
        for number in stop_signals:
            signal.signal(number, _exit_at_once)
        sys.exit(0)

    for number in stop_signals:
        signal.signal(number, stop)
    with worker:
        while not worker.wait(timeout=0.2):  # A signal that reaches another thread wakes no wait.
            pass
