"""How long a step of distillation takes by each route, and which route to take."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

from lossd._base.arrays import NUMPY_DTYPES

# Routes whose times are within this share of each other are too close for the estimate to rank.
_CLOSE = 0.05


class Route(enum.Enum):
    """Each value says what to do."""

    SERVER = "the loss on the server (client=lossd.Client(...))"
    ENGINE = "the loss on an Engine with the teacher by name (client=lossd.Engine())"
    TRAINER = "everything in the trainer (the teacher's own tensors and client=lossd.Engine())"


@dataclass(frozen=True)
class Shapes:
    """One optimizer step. Parameters are counted without the embedding and the head."""

    tokens: int
    micro_batches: int
    vocab: int
    hidden: int
    teacher_hidden: int
    dtype: str
    trainable_head: bool
    student_parameters: float
    teacher_parameters: float | None
    """Without it, there is no estimate for Route.TRAINER."""

    @property
    def value_bytes(self) -> int:
        return NUMPY_DTYPES[self.dtype].itemsize


class Rates(NamedTuple):
    round_trip_seconds: float
    up_bytes_per_second: float
    down_bytes_per_second: float
    flops_per_second: float
    chunk_rows: int
    """How many of a call's rows the server takes at a time."""


Step = dict[str, float]
"""Seconds, by what they are spent on. A transfer counts only while the trainer waits for it."""


def estimate(shapes: Shapes, rates: Rates, local_flops_per_second: float) -> dict[Route, Step]:
    """With the teacher's states in the server's cache, and asked for a step ahead."""
    tokens = shapes.tokens * shapes.micro_batches
    student_products = 3 if shapes.trainable_head else 2  # Logits, grad_input and grad_weight.
    columns = student_products * shapes.hidden + shapes.teacher_hidden
    loss_flops = 2 * tokens * shapes.vocab * columns
    student = 6 * tokens * shapes.student_parameters / local_flops_per_second
    local = {"student": student, "loss": loss_flops / local_flops_per_second}
    download = tokens * shapes.teacher_hidden * shapes.value_bytes / rates.down_bytes_per_second
    steps = {
        Route.SERVER: _on_server(shapes, rates, student, loss_flops / rates.flops_per_second),
        Route.ENGINE: local | {"teacher's states": max(download - sum(local.values()), 0)},
    }
    if shapes.teacher_parameters is not None:
        teacher = 2 * tokens * shapes.teacher_parameters / local_flops_per_second
        steps[Route.TRAINER] = local | {"teacher": teacher}
    return steps


def _on_server(shapes: Shapes, rates: Rates, student: float, loss: float) -> Step:
    ways = (rates.up_bytes_per_second, rates.down_bytes_per_second)
    row_bytes = shapes.hidden * shapes.value_bytes
    up, down = (shapes.tokens * shapes.micro_batches * row_bytes / rate for rate in ways)
    # A call's chunks go up, through the device and down as in a pipeline: the slowest stage takes
    # all its time, and the rest only that of one chunk. The two directions overlap by about half:
    # on links of 0.1 to 2 Gbit/s, calls of 8 or 16 chunks took 1.4 to 1.6 times their upload.
    slowest = max(loss, max(up, down) + min(up, down) / 2)
    calls = slowest + (up + loss + down - slowest) * min(rates.chunk_rows / shapes.tokens, 1)
    step = {
        "student": student,
        "loss": loss,
        "student's states": calls - loss,
        "round trips": 2 * shapes.micro_batches * rates.round_trip_seconds,
    }
    if shapes.trainable_head:
        # The weights go up behind one forward pass, and the gradient down behind one backward pass.
        weights, gradient = (shapes.vocab * row_bytes / rate for rate in ways)
        forward = student / shapes.micro_batches / 3
        step["head"] = max(weights - forward, 0) + max(gradient - 2 * forward, 0)
    return step


def fastest(steps: dict[Route, Step]) -> list[Route]:
    """The fastest route, and after it those that are too close to tell from it."""
    seconds = {route: sum(step.values()) for route, step in steps.items()}
    ranked = sorted(seconds, key=seconds.__getitem__)
    return [route for route in ranked if seconds[route] <= (1 + _CLOSE) * seconds[ranked[0]]]


def advice(steps: dict[Route, Step]) -> str:
    """One sentence."""
    best, *close = fastest(steps)
    if close:
        others = " or ".join(route.value for route in close)
        return f"Use {best.value} or {others}: they are within {_CLOSE:.0%} of each other."
    least, next_least, *_ = sorted(sum(step.values()) for step in steps.values())
    return f"Use {best.value}: it is {next_least / least:.2f} times as fast as the next best."
