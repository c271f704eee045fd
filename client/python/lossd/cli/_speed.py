"""Measures a link and a server's device."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import lossd
from lossd._base.arrays import NUMPY_DTYPES, Host
from lossd.cli._accuracy import scratch_name
from lossd.cli._estimate import Rates, Shapes

_MOST_HEAD_BYTES = 1 << 30
_FIRST_HEAD_BYTES = 1 << 20
_LINK_HIDDEN = 1024
# A trial that has lasted this long is not repeated with larger heads.
_LONG_ENOUGH_SECONDS = 0.5

_Trial = tuple[list[float], float]
"""The rates found, and the seconds of its longest part."""


def _timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    value = work()
    return time.perf_counter() - start, value


def _noise(rows: int, columns: int, deviation: float, dtype: str) -> Host:
    block = np.random.default_rng(0).normal(0, deviation, (min(rows, 127), columns))
    return np.resize(block.astype(NUMPY_DTYPES[dtype]), (rows, columns))


def _try_link(client: lossd.Client, dtype: str, vocab: int) -> _Trial:
    """Bytes a second as a head goes up, and as its gradient comes down."""
    weight, x = (_noise(rows, _LINK_HIDDEN, 0.1, dtype) for rows in (vocab, 1))
    up, head = _timed(lambda: client.put_head(scratch_name(), weight))
    with head:
        total, labels = client.accumulator(), np.zeros(1, np.int64)
        client.compute(lossd.CrossEntropy(), hidden=x, head=head, labels=labels, accumulator=total)
        down, _ = _timed(total.read)
    return [weight.nbytes / up, weight.nbytes / down], max(up, down)


def _try_device(client: lossd.Client, shapes: Shapes, rows: int, vocab: int) -> _Trial:
    """Operations a second in a JSD's forward pass."""
    sizes = (shapes.hidden, shapes.teacher_hidden)
    weight, teacher_weight = (_noise(vocab, size, 3 / size**0.5, shapes.dtype) for size in sizes)
    x, teacher_x = (_noise(rows, size, 1, shapes.dtype) for size in sizes)
    up, teacher_head = _timed(lambda: client.put_head(scratch_name(), teacher_weight))
    with teacher_head, client.put_head(scratch_name(), weight) as head:
        call: Any = {"hidden": x, "head": head, "teacher_hidden": teacher_x}
        call |= {"teacher_head": teacher_head, "grad_input": False}
        results = [client.compute(lossd.JSD(), **call) for _ in range(2)]
    device = min(result.timings["compute_seconds"] for result in results)
    return [2 * rows * vocab * sum(sizes) / device], max(up, device)


def _grow(trial: Callable[[int], _Trial], row_bytes: int, most_bytes: int) -> list[float]:
    """The rates with the largest vocabulary whose trial is quick, and for which there is room."""
    most = max(min(most_bytes, _MOST_HEAD_BYTES) // row_bytes, 1)
    vocab = min(most, max(_FIRST_HEAD_BYTES // row_bytes // 64, 1) * 64)
    rates, longest = trial(vocab)
    while vocab < most and longest < _LONG_ENOUGH_SECONDS:
        vocab = min(4 * vocab, most)
        try:
            rates, longest = trial(vocab)
        except lossd.ResourceExhausted:
            break
    return rates


def measure_rates(client: lossd.Client, shapes: Shapes) -> Rates:
    round_trip = statistics.median(_timed(client.server_info)[0] for _ in range(15))
    # A small transfer shows a link's latency or its burst, so match the largest that a step makes.
    states = shapes.tokens * shapes.micro_batches * max(shapes.hidden, shapes.teacher_hidden)
    up, down = _grow(
        functools.partial(_try_link, client, shapes.dtype),
        row_bytes=shapes.value_bytes * _LINK_HIDDEN,
        most_bytes=shapes.value_bytes * max(states, shapes.vocab * shapes.hidden),
    )
    chunk_rows = 1024 if client.server_info().device.startswith("cuda") else 512  # The defaults.
    row_bytes = shapes.value_bytes * (shapes.hidden + shapes.teacher_hidden)
    # No more rows than one chunk, so that the device's time holds no wait for the link.
    device = functools.partial(_try_device, client, shapes, min(shapes.tokens, chunk_rows))
    (flops,) = _grow(device, row_bytes, most_bytes=row_bytes * shapes.vocab)
    return Rates(round_trip, up, down, flops, chunk_rows)
