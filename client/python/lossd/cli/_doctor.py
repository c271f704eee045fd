"""lossd doctor."""

import argparse
import math
from typing import Any

import lossd
from lossd.cli import _accuracy, _common, _speed

_SHAPES = {
    "tokens": (8192, "live tokens in a micro-batch"),
    "micro_batches": (8, "micro-batches in an optimizer step"),
    "vocab": (151_936, "the vocabulary's size"),
    "hidden": (1024, "the student's hidden size"),
    "teacher_hidden": (4096, "the teacher's hidden size"),
}


def _amount(text: str) -> float:
    """A number above 0, such as 400, 7e9, 7B or 350M."""
    try:
        value = float(text.upper().replace("B", "e9").replace("M", "e6"))
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return value


def _parameters(text: str) -> float:
    if (value := _amount(text)) < 1e4:
        raise argparse.ArgumentTypeError(f"{text} is too few; for billions, write {text}B")
    return value


def add_commands(commands: Any) -> None:
    summary = "check a server's results, measure it, and estimate whether it pays"
    parser = _common.add_command(commands, "doctor", _run, summary)
    for field, (default, meaning) in _SHAPES.items():
        parser.add_argument(
            f"--{field.replace('_', '-')}",
            type=_common.count,
            default=default,
            metavar="N",
            help=f"{meaning} (default: {default})",
        )
    parser.add_argument("--trainable-head", action="store_true", help="default: it is frozen")
    parser.add_argument(
        "--teacher-parameters",
        type=_parameters,
        metavar="N",
        help="such as 7B, for a teacher by name (default: the teacher stays with the trainer)",
    )
    parser.add_argument(
        "--local-tflops",
        type=_amount,
        metavar="X",
        help="what the trainer's device sustains in bf16 (default: as the server's)",
    )


def _check_results(client: lossd.Client) -> None:
    print("Relative error of JSD against float64:")
    print(f"  {'':10}{'loss':>9}{'grad_input':>12}{'grad_weight':>13}")
    wrong = []
    for dtype in _common.DTYPES:
        errors = _accuracy.measure_errors(client, dtype)
        if not all(e <= bound for e, bound in zip(errors, _accuracy.bounds(dtype), strict=True)):
            wrong.append(dtype)
        verdict = "WRONG" if dtype in wrong else "ok"
        print(f"  {dtype:10}{errors[0]:9.1e}{errors[1]:12.1e}{errors[2]:13.1e}  {verdict}")
    if wrong:
        raise lossd.Error(f"{client.server} gives wrong results in {', '.join(wrong)}")


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def _print_estimate(shapes: _speed.Shapes, rates: _speed.Rates, tflops: float | None) -> None:
    local_rate = tflops * 1e12 if tflops else rates.flops_per_second
    estimate = _speed.estimate(shapes, rates, local_rate)
    print(
        f"Estimate for a step of {shapes.micro_batches} x {shapes.tokens} tokens, hidden sizes "
        f"{shapes.hidden} and {shapes.teacher_hidden}, vocabulary {shapes.vocab}, "
        f"{'trainable' if shapes.trainable_head else 'frozen'} head:"
    )
    for place, parts in estimate._asdict().items():
        detail = ", ".join(f"{what} {_duration(seconds)}" for what, seconds in parts.items())
        print(f"  {place:8}{_duration(sum(parts.values())):>9}  ({detail})")
    saving = sum(estimate.local.values()) - sum(estimate.remote.values())
    print(f"{'Remote' if saving > 0 else 'Local'} is faster, by {_duration(abs(saving))} a step.")

    device = f"{tflops:g} TFLOP/s" if tflops else "as fast as the server's (see --local-tflops)"
    teacher = (
        "the teacher runs in the trainer either way (see --teacher-parameters)"
        if shapes.teacher_parameters is None
        else "a remote teacher's states are ready in time, from the cache or a prefetch"
    )
    print("This assumes that:")
    for assumption in (
        f"the trainer's device is {device}, and has room for the logits and the teacher",
        teacher,
        "everything is 16-bit, and all products run at the rate measured for the forward pass",
        "transfers do not overlap the loss (in part they do), and the server is otherwise idle",
    ):
        print(f"  - {assumption}")


def _run(args: argparse.Namespace) -> None:
    fields = (*_SHAPES, "trainable_head", "teacher_parameters")
    shapes = _speed.Shapes(**{field: getattr(args, field) for field in fields})
    for client in _common.clients(args):
        info = client.server_info()
        print(_common.one_line(f"{client.server}: lossd {info.version} on {info.device}"))
        _check_results(client)
        rates = _speed.measure_rates(client, shapes)
        print(
            f"Link: round trip {_duration(rates.round_trip_seconds)}, "
            f"up {rates.up_bytes_per_second / 1e9:.3g} GB/s, "
            f"down {rates.down_bytes_per_second / 1e9:.3g} GB/s"
        )
        print(f"Device: {rates.flops_per_second / 1e12:.3g} TFLOP/s in bfloat16, softmax included")
        _print_estimate(shapes, rates, args.local_tflops)
