"""A loss on full distributions, on arrays of any kind."""

import math
from typing import NamedTuple

import numpy as np

from lossd import _core
from lossd._base import spec as _spec
from lossd._base.arrays import Array, float_dtype, kind_of, to_hosts
from lossd._base.host_inputs import HostInputs
from lossd.distribution import CrossEntropy, Request, Result


class Scored(NamedTuple):
    """Arrays are on the device, and nothing has waited for them."""

    loss: Array
    per_row: dict[str, Array]
    """With cross-entropy's series, which are 0 or -1 for another loss."""
    grad: Array | None
    elements: Array | None


def score(
    spec: str,
    student: Array,
    teacher: Array | None,
    inputs: HostInputs,
    *,
    grad_dtype: str | None = None,
    upstream: Array | None = None,
    elements: bool = False,
) -> Scored:
    """`upstream` is float32: a number or, without a reduction, one for each row or element."""
    kind, shape = kind_of(student), tuple(student.shape)
    rows = math.prod(shape[:-1])
    grad = None if grad_dtype is None else kind.empty(shape, grad_dtype)
    terms = kind.empty(shape, "float32") if elements else None
    arrays = {}
    for name, array in dict(student=student, teacher=teacher, grad=grad, elements=terms).items():
        if array is not None:
            float_dtype(name, array.dtype)
            arrays[name] = kind_of(array).as_rows(array)
    if upstream is not None:
        flat = (
            upstream.reshape(rows, *upstream.shape[len(shape) - 1 :]) if upstream.ndim else upstream
        )
        arrays["upstream"] = kind.dense(flat)
    per_row, totals = kind.empty((rows, 3), "float32"), kind.empty((6,), "float64")
    scratch = kind.empty((8 * len(inputs.values) + 512,), "uint8")
    exported = {name: kind_of(array).export(array) for name, array in arrays.items()}
    memory = [kind.export(array) for array in (scratch, per_row, totals)]
    _core.distribution_loss(spec, exported, *inputs, memory[0], memory[1], memory[2], kind.stream())

    # These are the fields of RowLoss and of LossTotals.
    as_integers = per_row.view(kind.empty((0,), "int32").dtype)
    series = {"loss": per_row[:, 0], "z_loss": per_row[:, 1], "prediction": as_integers[:, 2]}
    series = {name: values.reshape(shape[:-1]) for name, values in series.items()}
    return Scored(kind.cast(totals[0, ...], "float32"), series, grad, terms)


def compute(request: Request) -> Result:
    kind, scale = kind_of(request.student), request.upstream_scale
    fetched = HostInputs.of(kind, request.inputs)
    scored = score(
        _spec.describe(request.objective, request.settings()),
        request.student,
        request.teacher,
        fetched,
        grad_dtype=request.grad_dtype,
        upstream=None if scale is None else kind.from_host(np.array(scale, np.float32)),
        elements=request.elements,
    )

    per_row, totals = {"loss": scored.per_row["loss"]}, {}
    live_rows = math.prod(request.student.shape[:-1])
    if "labels" in request.inputs:
        labels = fetched.values[: fetched.sizes[0]]
        live = labels != request.ignore_index
        live_rows = int(live.sum())
    if isinstance(request.objective, CrossEntropy):
        per_row = scored.per_row | {"prediction": kind.cast(scored.per_row["prediction"], "int64")}
        predicted, z_loss = to_hosts(kind, [per_row["prediction"], per_row["z_loss"]])
        totals["accuracy"] = (float((live & (predicted == labels)).sum()), float(live_rows))
        totals["z_loss"] = (float(z_loss.sum(dtype=np.float64)), float(live_rows))
    return Result(scored.loss, scored.grad, scored.elements, per_row, totals, live_rows)
