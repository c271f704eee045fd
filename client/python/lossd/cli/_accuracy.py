"""Compares a server's JSD and its gradients with numpy's in float64."""

import uuid
from typing import Any, NamedTuple

import numpy as np

import lossd
from lossd._base.arrays import NUMPY_DTYPES, Host

_ROWS, _VOCAB, _HIDDEN, _TEACHER_HIDDEN = 67, 2003, 64, 96


class Errors(NamedTuple):
    """Relative norms."""

    loss: float
    grad_input: float
    grad_weight: float


def bounds(dtype: str) -> Errors:
    """Those that docs/losses.md promises."""
    gradient = 1e-4 if dtype == "float32" else 4e-3
    return Errors(1e-3, gradient, gradient)


def scratch_name() -> str:
    return f"doctor/{uuid.uuid4().hex}"


def _log_softmax(logits: Host) -> Any:
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def _jsd(x: Host, w: Host, teacher_x: Host, teacher_w: Host) -> tuple[Any, Any, Any]:
    log_q, log_p = _log_softmax(x @ w.T), _log_softmax(teacher_x @ teacher_w.T)
    log_m = np.logaddexp(log_q, log_p) - np.log(2)
    student, teacher = (np.exp(log) * (log - log_m) / (2 * len(x)) for log in (log_q, log_p))
    by_logits = student - np.exp(log_q) * student.sum(1, keepdims=True)
    return (student + teacher).sum(), by_logits @ w, by_logits.T @ x


def measure_errors(client: lossd.Client, dtype: str) -> Errors:
    rng = np.random.default_rng(0)
    x, w, teacher_x, teacher_w = arrays = [
        rng.normal(0, deviation, (rows, hidden)).astype(NUMPY_DTYPES[dtype])
        for hidden in (_HIDDEN, _TEACHER_HIDDEN)
        for rows, deviation in ((_ROWS, 1), (_VOCAB, 3 / hidden**0.5))
    ]
    with (
        client.put_head(scratch_name(), w) as head,
        client.put_head(scratch_name(), teacher_w) as teacher_head,
    ):
        result = client.compute(
            lossd.JSD(beta=0.5),
            hidden=x,
            head=head,
            teacher_hidden=teacher_x,
            teacher_head=teacher_head,
            grad_weight=True,
            grad_input_dtype="float32",
            grad_weight_dtype="float32",
        )
    exact = _jsd(*(array.astype(np.float64) for array in arrays))
    pairs = zip((result.loss, result.grad_input, result.grad_weight), exact, strict=True)
    return Errors(*(float(np.linalg.norm(a - b) / np.linalg.norm(b)) for a, b in pairs))
