"""Measures a link and a server's device, and estimates a training step from them."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import lossd
from lossd._base.arrays import NUMPY_DTYPES, Host
from lossd.cli._accuracy import scratch_name

_VALUE_BYTES = 2
_MOST_HEAD_BYTES = 1 << 30
_FIRST_HEAD_BYTES = 4 << 20
# A measurement that has lasted this long is not repeated with larger heads.
_LONG_ENOUGH_SECONDS = 0.5


@dataclass(frozen=True)
class Shapes:
    """One optimizer step of distillation."""

    tokens: int
    micro_batches: int
    vocab: int
    hidden: int
    teacher_hidden: int
    trainable_head: bool
    teacher_parameters: float | None
    """If set, the teacher is remote too, and its states are ready."""


class Rates(NamedTuple):
    round_trip_seconds: float
    up_bytes_per_second: float
    down_bytes_per_second: float
    flops_per_second: float


class Estimate(NamedTuple):
    """Seconds in one step, by what they are spent on."""

    remote: dict[str, float]
    local: dict[str, float]


def _timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    value = work()
    return time.perf_counter() - start, value


def _noise(rows: int, columns: int, deviation: float) -> Host:
    block = np.random.default_rng(0).normal(0, deviation, (min(rows, 127), columns))
    return np.resize(block.astype(NUMPY_DTYPES["bfloat16"]), (rows, columns))


def _try_heads(client: lossd.Client, shapes: Shapes, vocab: int) -> tuple[float, ...]:
    """The rates up, down and of the device with heads of this many rows, and the longest time."""
    # No more rows than one chunk, so that the device's time holds no wait for the link.
    rows = min(shapes.tokens, 1024 if client.server_info().device.startswith("cuda") else 256)
    sizes = (shapes.hidden, shapes.teacher_hidden)
    weight, teacher_weight = (_noise(vocab, size, 3 / size**0.5) for size in sizes)
    x, teacher_x = (_noise(rows, size, 1) for size in sizes)
    up, teacher_head = _timed(lambda: client.put_head(scratch_name(), teacher_weight))
    with teacher_head, client.put_head(scratch_name(), weight) as head:
        call: Any = {"hidden": x, "head": head, "teacher_hidden": teacher_x}
        call |= {"teacher_head": teacher_head, "grad_input": False}
        results = [client.compute(lossd.JSD(), **call) for _ in range(2)]
        device = min(result.timings["compute_seconds"] for result in results)
        total = client.accumulator()
        call |= {"hidden": x[:1], "teacher_hidden": teacher_x[:1], "accumulator": total}
        client.compute(lossd.JSD(), **call)
        down, _ = _timed(total.read)
    rates = (
        teacher_weight.nbytes / up,
        weight.nbytes / down,
        2 * rows * vocab * sum(sizes) / device,
    )
    return *rates, max(up, down, device)


def measure_rates(client: lossd.Client, shapes: Shapes) -> Rates:
    """With heads of the given hidden sizes, whose vocabulary grows while that is quick."""
    round_trip = statistics.median(_timed(client.server_info)[0] for _ in range(15))
    row_bytes = _VALUE_BYTES * (shapes.hidden + shapes.teacher_hidden)
    most = min(shapes.vocab, _MOST_HEAD_BYTES // row_bytes)
    vocab = min(most, max(_FIRST_HEAD_BYTES // row_bytes // 64, 1) * 64)
    *rates, longest = _try_heads(client, shapes, vocab)
    while vocab < most and longest < _LONG_ENOUGH_SECONDS:
        vocab = min(4 * vocab, most)
        try:
            *rates, longest = _try_heads(client, shapes, vocab)
        except lossd.ResourceExhausted:
            break
    return Rates(round_trip, *rates)


def estimate(shapes: Shapes, rates: Rates, local_flops_per_second: float) -> Estimate:
    tokens = shapes.tokens * shapes.micro_batches
    student_products = 3 if shapes.trainable_head else 2  # Logits, grad_input and grad_weight.
    flops = 2 * tokens * shapes.vocab * (student_products * shapes.hidden + shapes.teacher_hidden)
    both_ways = _VALUE_BYTES * (1 / rates.up_bytes_per_second + 1 / rates.down_bytes_per_second)
    remote = {
        "loss": flops / rates.flops_per_second,
        "student's states": tokens * shapes.hidden * both_ways,
        "round trips": 2 * shapes.micro_batches * rates.round_trip_seconds,
    }
    local = {"loss": flops / local_flops_per_second}
    if shapes.teacher_parameters is None:
        teacher_bytes = _VALUE_BYTES * tokens * shapes.teacher_hidden
        remote["teacher's states"] = teacher_bytes / rates.up_bytes_per_second
    else:
        local["teacher"] = 2 * tokens * shapes.teacher_parameters / local_flops_per_second
    if shapes.trainable_head:
        remote["head"] = shapes.vocab * shapes.hidden * both_ways
    return Estimate(remote, local)
