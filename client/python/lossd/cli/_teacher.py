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

_NOTES = """\
The worker opens no port. It looks the address up every three seconds, dials new
replicas, and keeps trying those that do not answer. On SIGTERM or SIGINT it
hands its work back, and exits with status 0. It exits with status 1 if its
device or vLLM fails, or if a server refuses it for good, as for a wrong token,
a dropped teacher or no room for the head.

A forward pass must be shorter than the server's `--teacher_timeout`. For a
large model on a slow device, raise that or lower `--batch-tokens`.

With `--states` and a model, it adds a shard to the folder for every 32,768
tokens, after 30 seconds, and when it is stopped.

With transformers:

- The model must be causal, have all its weights, and have a head that is not
  quantised and whose logits lossd can reproduce. A vision-language model stands
  for its text model. Optional kernels from the Hub are never used; for those,
  serve the model with `lossd.worker.Worker`.

- Sequences run end to end in one row, once lossd has proved that the model
  keeps them apart. Recurrent and hybrid models do not, nor do those with eager
  attention, such as Gemma 2 and gpt-oss. They get batches of like lengths,
  whose padding is at most a sixteenth of `--batch-tokens`.

- A sequence may be as long as `max_position_embeddings`, or what RoPE's
  `factor` stretches that to. Dynamic RoPE has no limit.

With `--engine vllm`, which is tested with vLLM 0.32 on the CPU alone:

- Every flag that lossd does not know goes to vLLM, as in `vllm serve`. Put them
  last, as in `--engine vllm --tensor-parallel-size 4 --max-model-len 8192`.
  `CUDA_VISIBLE_DEVICES` chooses the GPUs. A sequence past `--max-model-len`
  fails its call.

- The head is read from the checkpoint, so it must not be quantised, and
  transformers must know the model.

- The first start of a version loads the model twice, to compare lossd's
  log-probabilities with vLLM's own. A pass is recorded under
  `$XDG_CACHE_HOME/lossd/proved`, for that release of vLLM.

- The version covers the weights' files, the config, the dtype, the tokenizer
  and the flags that change the model, such as `--quantization`. It does not
  cover parallelism or `--max-model-len`. The same model under transformers is
  another version.

- For several nodes, run the same command on each, with `--nnodes`,
  `--node-rank` and `--master-addr`. Node 0 is the worker, and the others exit
  when it does. They meet on `--master-port` and the two ports after it, which
  have no authentication.
"""


def add_commands(commands: Any) -> None:
    parser = _common.add_command(
        commands, "teacher", _run, "serve a causal model as a teacher", _NOTES
    )
    _common.add_model(parser, required=False)
    parser.set_defaults(misspelt=parser.error)
    parser.add_argument(
        "--name",
        type=_common.name,
        help="what trainers call it and its head (default: MODEL, or the folder's model)",
    )
    parser.add_argument(
        "--states",
        type=Path,
        metavar="FOLDER",
        help="serve this folder's states; MODEL, if given, runs and adds what it lacks",
    )
    _engines.add_flags(parser)
    parser.add_argument(
        "--ready-file",
        type=Path,
        metavar="PATH",
        help="a file that exists while the worker is registered with a server",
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
