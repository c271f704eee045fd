"""What a call returns."""

from collections.abc import Mapping
from dataclasses import dataclass

from lossd._base.kind import Array


def means(totals: Mapping[str, tuple[float, float]]) -> dict[str, float]:
    return {name: total / (count or 1) for name, (total, count) in totals.items()}


@dataclass(frozen=True)
class Result:
    """What `compute` returns. docs/losses.md lists the names of each loss's results.

    Its arrays are of the same library as `hidden`, and on its device.
    """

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
        return means(self.totals)
