"""A loss's results, which either route gives as one array of float32 (kernels/engine/report.h).

All of this needs only shapes, so it also serves arrays that a compiler is tracing.
"""

import math
from collections.abc import Callable, Mapping

from lossd._base.arrays import Array
from lossd._base.checks import Shape
from lossd._base.spec import ReportNames
from lossd.result import Result

TOKEN_IDS = ("prediction", "teacher_prediction")


def count_sequences(rows: Shape, inputs: Mapping[str, Array]) -> int:
    offsets = inputs.get("sequence_offsets")
    count: int = rows[0] if offsets is None else offsets.shape[0] - 1
    return count


def series_start(names: ReportNames, rows: Shape, index: int) -> int:
    """Where that per-row series begins. The per-sequence ones follow the last."""
    return 2 + 2 * len(names.metrics) + index * math.prod(rows)


def report_size(names: ReportNames, rows: Shape, inputs: Mapping[str, Array]) -> int:
    end = series_start(names, rows, len(names.per_row))
    return end + len(names.per_sequence) * count_sequences(rows, inputs)


def unpack(
    report: Array, names: ReportNames, rows: Shape, to_integers: Callable[[Array], Array]
) -> Result:
    """Without gradients. It waits for nothing."""
    start, end = (series_start(names, rows, index) for index in (0, len(names.per_row)))
    of_rows = report[start:end].reshape(len(names.per_row), *rows)
    per_row = dict(zip(names.per_row, of_rows, strict=True))
    length = (report.shape[0] - end) // max(len(names.per_sequence), 1)
    of_sequences = report[end:].reshape(len(names.per_sequence), length)
    return Result(
        loss=report[0, ...],
        grad_input=None,
        grad_weight=None,
        grad_bias=None,
        per_row={
            name: to_integers(it) if name in TOKEN_IDS else it for name, it in per_row.items()
        },
        per_sequence={name: of_sequences[i] for i, name in enumerate(names.per_sequence)},
        timings={},
        metric_names=names.metrics,
        sums=report[:start].reshape(-1, 2),
    )
