"""The loss and the metrics of a batch, from the summaries of the calls that it took."""

from collections.abc import Sequence

import numpy as np

from lossd._arrays import Host
from lossd.v1 import compute_pb2

Totals = dict[str, tuple[float, float]]


def loss(summaries: Sequence[compute_pb2.Summary]) -> Host:
    """A float32 scalar, which is infinite if the sum is out of range."""
    with np.errstate(over="ignore"):
        return np.array(sum(summary.loss for summary in summaries)).astype(np.float32)


def totals(summaries: Sequence[compute_pb2.Summary]) -> Totals:
    """Each metric as (sum, count), in the order of their names."""
    added = {}
    for name in sorted(summaries[0].metrics):
        parts = [summary.metrics[name] for summary in summaries]
        added[name] = sum(part.sum for part in parts), sum(part.count for part in parts)
    return added


def means(totals: Totals) -> dict[str, float]:
    return {name: total / (count or 1) for name, (total, count) in totals.items()}
