"""Distils a teacher of Qwen3-8B's shape into a student of Qwen3-0.6B's shape, on one GPU.

Once through lossd, with a server, a worker and a trainer as three processes and the loss on either
route, and once with the teacher and Liger-Kernel in the trainer's process. All start together, and
are timed in turn.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import sys
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import lossd

Figures = dict[str, dict[str, float]]
"""For each case: tokens_per_second, peak_bytes and so on."""

HEADS = ("frozen", "trainable")
CACHES = ("cold cache", "warm cache", "cold, a step ahead")
ROUTES = ("server", "Engine")
"""Where lossd computes the loss."""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.teacher", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="toy shapes on the CPU, as a trial")
    parser.add_argument("--steps", type=int, default=3, help="optimizer steps for each figure")
    parser.add_argument("--micro-batches", type=int, default=2, help="in a step")
    parser.add_argument("--batch", type=int, default=16, help="sequences in a micro-batch")
    parser.add_argument("--length", type=int, help="of a sequence (default: 1024)")
    parser.add_argument("--batch-tokens", type=int, help="the worker's")
    parser.add_argument("--workspace", default="4GiB", help="the server's")
    parser.add_argument(
        "--chunks",
        type=int,
        nargs="*",
        default=[4096],
        help="sizes to try for Liger's chunked JSD, besides its Triton one; each must compile",
    )
    parser.add_argument(
        "--liger-layers",
        action=argparse.BooleanOptionalAction,
        help="Liger's RMSNorm, RoPE and SwiGLU in every model, on both sides (default: on a GPU)",
    )
    parser.add_argument("--json", type=Path, help="where to write the figures too")
    args = parser.parse_args()
    args.length = args.length or (16 if args.tiny else 1024)
    args.liger_layers = not args.tiny if args.liger_layers is None else args.liger_layers
    return args


def play(role: str, *arguments: Any) -> None:
    from bench import teacher_roles  # Here, so that the processes import PyTorch side by side.

    getattr(teacher_roles, role)(*arguments)


@contextlib.contextmanager
def process(role: str, *arguments: Any) -> Iterator[Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=play, args=(role, theirs, *arguments))
    child.start()
    theirs.close()
    try:
        yield ours
    finally:
        child.kill()
        child.join()


def receive(role: str, pipe: Connection) -> Any:
    """None if the process has failed, so that the others' figures are not lost."""
    try:
        return pipe.recv()
    except EOFError:
        print(f"{role} has failed", flush=True)
        return None


def measure(role: str, pipe: Connection) -> Figures:
    figures: Figures = {}
    pipe.send("go")
    while result := receive(role, pipe):
        case, values = result
        figures[case] = values
        line = (
            f"  {case:48}{values['tokens_per_second']:10,.0f}{values['peak_bytes'] / 2**20:10,.0f}"
        )
        print(f"{line}{values.get('teacher_tokens', ''):>16}", flush=True)
    return figures


def compare(remote: Figures, local: Figures, teacher_bytes: int) -> None:
    print(f"The teacher's weights are {teacher_bytes / 2**20:,.0f} MiB.")
    for head, route in itertools.product(HEADS, ROUTES):
        cases = {case: values for case, values in local.items() if case.startswith(head)}
        best = max(cases, key=lambda case: cases[case]["tokens_per_second"])
        cold, warm, ahead = (remote[f"{head} head, {route}, {cache}"] for cache in CACHES)
        rate = cases[best]["tokens_per_second"]
        speedups = [each["tokens_per_second"] / rate for each in (cold, warm, ahead)]
        fall = cases[best]["peak_bytes"] - max(cold["peak_bytes"], warm["peak_bytes"])
        print(
            f"{route} against the fastest in process ({best}): {speedups[0]:.2f} times as fast "
            f"cold, {speedups[2]:.2f} a step ahead and {speedups[1]:.2f} warm; the peak falls by "
            f"{fall / 2**20:,.0f} MiB."
        )


def main() -> None:
    args, start = parse_arguments(), time.monotonic()
    flags = {"device": "cuda", "workspace": args.workspace, "teacher_cache": "16GiB"}
    if args.tiny:
        flags = {"device": "cpu", "workspace": "64MiB"}
    teacher_tokens = multiprocessing.get_context("spawn").RawValue("q", 0)
    with (
        process("train_in_process", args) as local_pipe,  # First, since it has most to compile.
        lossd.local_server(**flags) as address,
        process("serve_teacher", args, address, teacher_tokens) as worker_pipe,
        process("train_through_lossd", args, address, teacher_tokens) as remote_pipe,
    ):
        print(lossd.Client(address).server_info().device, flush=True)
        teacher_bytes = receive("the worker", worker_pipe)
        pipes = {"lossd": remote_pipe} if teacher_bytes else {}
        pipes["Liger"] = local_pipe
        first_losses = {}
        for role, pipe in pipes.items():
            if (loss := receive(role, pipe)) is not None:
                first_losses[role] = loss
                elapsed = time.monotonic() - start
                print(f"{role} is ready after {elapsed:.0f} s; first loss {loss:.6f}", flush=True)
        print(f"Steps of {args.micro_batches} x {args.batch} x {args.length} tokens:")
        print(f"  {'':48}{'tokens/s':>10}{'peak MiB':>10}{'teacher tokens':>16}")
        figures = {role: measure(role, pipes[role]) for role in first_losses}

    if args.json:
        args.json.write_text(json.dumps({"teacher_bytes": teacher_bytes, **figures}, indent=1))
    if len(figures.get("lossd", ())) < len(CACHES) * len(HEADS) * len(ROUTES) or not all(
        any(case.startswith(head) for case in figures.get("Liger", ())) for head in HEADS
    ):
        sys.exit("the run is incomplete")
    compare(figures["lossd"], figures["Liger"], teacher_bytes)
    if abs(first_losses["lossd"] / first_losses["Liger"] - 1) > 0.02:
        sys.exit("the two sides do not compute the same loss")


if __name__ == "__main__":
    main()
