"""What a call returns."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lossd import _summaries
from lossd._arrays import Array, Host
from lossd._rows import Rows
from lossd.accumulator import HeadGradient
from lossd.v1 import compute_pb2, tensor_pb2


@dataclass(frozen=True)
class Result:
    """Arrays are of the kind of `hidden`, and on its device. docs/losses.md lists the names."""

    loss: Array
    """A float32 scalar."""
    grad_input: Array | None
    grad_weight: Array | None
    grad_bias: Array | None
    per_row: dict[str, Array]
    """Shaped like the rows of `hidden`; 0 in ignored rows, or -1 among token ids."""
    per_sequence: dict[str, Array]
    timings: dict[str, float]
    """A server's: queue_seconds (of which teacher_seconds), receive_seconds, compute_seconds."""
    metric_names: tuple[str, ...]
    sums: Array
    """[1 + metrics, 2]: the loss and the live rows, and then each metric's sum and count. An
    Engine leaves them on its device, so reading any of the next three waits for that."""

    @property
    def live_rows(self) -> int:
        return int(self.sums[0, 1])

    @property
    def totals(self) -> dict[str, tuple[float, float]]:
        """Each metric as (sum, count), which add up over calls."""
        return dict(zip(self.metric_names, map(tuple, self.sums[1:].tolist()), strict=True))

    @property
    def metrics(self) -> dict[str, float]:
        """Each metric's mean; 0 where nothing was counted."""
        return _summaries.means(self.totals)


def assemble(
    rows: Rows,
    summary: compute_pb2.Summary,
    series: Sequence[compute_pb2.Series],
    grad_input: Host | None,
    head_gradient: HeadGradient,
) -> Result:
    parts: dict[tuple[bool, str], list[Host]] = defaultdict(list)
    for part in series:
        dtype = np.int64 if part.dtype == tensor_pb2.D_TYPE_INT64 else np.float32
        parts[part.per_sequence, part.name].append(np.frombuffer(part.data, dtype))
    per_row, per_sequence = {}, {}
    for (of_sequences, name), values in parts.items():
        if of_sequences:
            per_sequence[name] = rows.kind.from_host(np.concatenate(values))
        else:
            per_row[name] = rows.restore(np.concatenate(values))
    timings, totals = summary.timings, _summaries.totals([summary])
    return Result(
        loss=rows.kind.from_host(_summaries.loss([summary])),
        grad_input=None if grad_input is None else rows.restore(grad_input),
        grad_weight=head_gradient.grad_weight,
        grad_bias=head_gradient.grad_bias,
        per_row=per_row,
        per_sequence=per_sequence,
        metric_names=tuple(totals),
        sums=np.array([(summary.loss, summary.live_rows), *totals.values()]),
        timings={field.name: getattr(timings, field.name) for field in timings.DESCRIPTOR.fields},
    )
