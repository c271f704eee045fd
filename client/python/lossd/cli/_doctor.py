"""lossd doctor."""

import argparse
import math
from typing import Any

import lossd
from lossd.cli import _accuracy, _common, _estimate, _speed

_SHAPES = {
    "tokens": (8192, "live tokens in a micro-batch"),
    "micro_batches": (8, "micro-batches in an optimizer step"),
    "vocab": (151_936, "the vocabulary's size"),
    "hidden": (1024, "the student's hidden size"),
    "teacher_hidden": (4096, "the teacher's hidden size"),
}
# Qwen3-0.6B has 420 and Qwen3-8B 414, besides the embedding and the head.
_PARAMETERS_PER_HIDDEN_SQUARED = 400

_NOTES = """\
Run it on the trainer's machine, because it measures the link from there. It
first compares a JSD and its gradients with float64, in each dtype, and fails if
one is out of bounds. It then measures the link and the server's device, with
heads of up to 1 GiB that it drops again. Last, it estimates a step of
distillation by each route, and names all those within 5% of the fastest.

Every route's step has the loss and the student's backbone, at six operations
for each parameter and token. The routes differ in what else they wait for:

- `server`, with `client=lossd.Client(...)`, waits for the student's states each
  way where the loss does not hide them. It waits for a trainable head and its
  gradient where they outlast one micro-batch's forward and backward pass.

- `engine`, with `client=lossd.Engine()` and a teacher by name, waits for the
  teacher's states where they outlast the whole step.

- `trainer`, with the teacher's own tensors, waits for the teacher's forward
  pass.

The estimate assumes that the states are cached or the workers keep up, and that
the trainer asks for them a step ahead. It leaves out the optimizer, attention's
scores and what is paid only once. It checks neither the room on the trainer's
device, nor the right to read the teacher that an Engine needs.
"""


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
    summary = "check a server's results, measure it, and say which route suits your shapes"
    parser = _common.add_command(commands, "doctor", _run, summary, _NOTES)
    for field, (default, meaning) in _SHAPES.items():
        parser.add_argument(
            f"--{field.replace('_', '-')}",
            type=_common.count,
            default=default,
            metavar="N",
            help=f"{meaning} (default: {default})",
        )
    parser.add_argument(
        "--trainable-head",
        action="store_true",
        help="the student's head is trained, with a HeadAccumulator",
    )
    parser.add_argument(
        "--dtype",
        choices=_common.DTYPES,
        default="bfloat16",
        help="of the heads and the hidden states (default: bfloat16)",
    )
    parser.add_argument(
        "--student-parameters",
        type=_parameters,
        metavar="N",
        help="such as 440M, without its embedding and head "
        f"(default: {_PARAMETERS_PER_HIDDEN_SQUARED} times the square of --hidden)",
    )
    parser.add_argument(
        "--teacher-parameters",
        type=_parameters,
        metavar="N",
        help="such as 7B, counted likewise; adds an estimate with the teacher in the trainer",
    )
    parser.add_argument(
        "--local-tflops",
        type=_amount,
        metavar="X",
        help="what the trainer's device sustains in that dtype (default: as the server's)",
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


def _print_estimate(shapes: _estimate.Shapes, rates: _estimate.Rates, tflops: float | None) -> None:
    steps = _estimate.estimate(shapes, rates, tflops * 1e12 if tflops else rates.flops_per_second)
    print(
        f"Estimate for a step of {shapes.micro_batches} x {shapes.tokens} tokens, hidden sizes "
        f"{shapes.hidden} and {shapes.teacher_hidden}, vocabulary {shapes.vocab}, "
        f"{'trainable' if shapes.trainable_head else 'frozen'} head:"
    )
    for route, step in steps.items():
        detail = ", ".join(f"{what} {_duration(seconds)}" for what, seconds in step.items())
        print(f"  {route.name.lower():8}{_duration(sum(step.values())):>9}  ({detail})")

    device = f"{tflops:g} TFLOP/s" if tflops else "as fast as the server's (see --local-tflops)"
    head_bytes = shapes.vocab * shapes.teacher_hidden * shapes.value_bytes
    assumptions = [
        f"the trainer's device is {device}, and the server is otherwise idle",
        "each product runs at its device's rate, and a transfer counts only while it is waited for",
        f"the student has {shapes.student_parameters / 1e6:,.1f}M parameters in its backbone "
        "(see --student-parameters)",
        "the teacher's states are cached or its workers keep up, and are asked for a step ahead",
        f"an Engine may read the teacher, and has room for its head of {head_bytes / 1e9:.3g} GB",
    ]
    if shapes.trainable_head:
        assumptions.append("the head has a lossd.torch.HeadAccumulator")
    if shapes.teacher_parameters is None:
        assumptions.append("the teacher cannot run in the trainer (see --teacher-parameters)")
    print("This assumes that:")
    for assumption in assumptions:
        print(f"  - {assumption}")
    print(_estimate.advice(steps))


def _run(args: argparse.Namespace) -> None:
    fields = (*_SHAPES, "dtype", "trainable_head", "teacher_parameters")
    student = args.student_parameters or _PARAMETERS_PER_HIDDEN_SQUARED * args.hidden**2
    shapes = _estimate.Shapes(
        student_parameters=student, **{field: getattr(args, field) for field in fields}
    )
    for client in _common.clients(args):
        info = client.server_info()
        _common.say(f"{client.server}: lossd {info.version} on {info.device}")
        _check_results(client)
        rates = _speed.measure_rates(client, shapes)
        print(
            f"Link: round trip {_duration(rates.round_trip_seconds)}, "
            f"up {rates.up_bytes_per_second / 1e9:.3g} GB/s, "
            f"down {rates.down_bytes_per_second / 1e9:.3g} GB/s"
        )
        tflops = rates.flops_per_second / 1e12
        print(f"Device: {tflops:.3g} TFLOP/s in {shapes.dtype}, softmax included")
        _print_estimate(shapes, rates, args.local_tflops)
