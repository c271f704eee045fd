"""Any objective as a differentiable function, and the per-token primitives."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from lossd import JSD, BorrowedHead, Denominators, Head, InvalidArgument, LogProbs, Objective
from lossd._base.checks import check_rows_stand_alone
from lossd.jax import _vjp
from lossd.jax._call import GRADIENTS, Call
from lossd.jax.states import TracedStates
from lossd.objectives import Divergence
from lossd.request import KEYWORDS, SET_BY_AUTODIFF, check_objective
from lossd.routes import Route, choose_route
from lossd.teacher import TeacherStates

_HEAD_OPTIONS = ("logit_scale", "softcap", "teacher_logit_scale", "teacher_softcap")
_NOT_TRACED = (*_HEAD_OPTIONS, "cut_vocab", "ignore_index", "precision")
_KEYWORDS = {
    *(set(KEYWORDS) - SET_BY_AUTODIFF - {"alignment"}),
    *("weight", "bias", "teacher_weight", "teacher_bias", *_HEAD_OPTIONS),
}


class Details(NamedTuple):
    """The `metrics`, `per_row` and `per_sequence` that were asked for. None is differentiable."""

    metrics: dict[str, jax.Array]
    per_row: dict[str, jax.Array]
    per_sequence: dict[str, jax.Array]


class FusedOutput(NamedTuple):
    """The `loss` and its `details`, in the form that jax.grad(..., has_aux=True) expects."""

    loss: jax.Array
    """float32."""
    details: Details


class TokenValues(NamedTuple):
    """Each token's `values` and `entropy`: float32, differentiable, and 0 in ignored rows."""

    values: jax.Array
    entropy: jax.Array


def _prepare(
    objective: Objective,
    arguments: dict[str, Any],
    client: Route | None = None,
    **names: Sequence[str],
) -> tuple[Call, dict[str, Any], dict[str, Any]]:
    """The call, the arrays that it can differentiate, and its other arrays."""
    check_objective(objective)
    for name in arguments.keys() - _KEYWORDS:
        raise InvalidArgument(f"lossd.jax has no argument {name}")
    given = {name: value for name, value in arguments.items() if value is not None}
    options = {name: given.pop(name) for name in _NOT_TRACED if name in given}
    for name, value in options.items():
        if isinstance(value, jax.core.Tracer):
            raise InvalidArgument(f"{name} is traced, but must be a Python number")

    states = given.get("teacher_hidden")
    teachers = states.teachers if isinstance(states, TracedStates | TeacherStates) else ()
    route = choose_route(client, *teachers, given.get("weight"), given.get("teacher_weight"))
    if isinstance(states, TeacherStates):
        options["teacher_hidden"] = given.pop("teacher_hidden")
    for prefix in ("", "teacher_"):
        if isinstance(given.get(f"{prefix}weight"), Head | BorrowedHead):
            options[f"{prefix}head"] = given.pop(f"{prefix}weight")
        for name in (f"{prefix}bias", f"{prefix}logit_scale", f"{prefix}softcap"):
            if name in given | options and f"{prefix}weight" not in given:
                raise InvalidArgument(
                    f"{name} needs {prefix}weight as an array; a lossd.Head and a teacher by name "
                    "have their own"
                )
    if isinstance(denominators := given.get("denominator"), Denominators):
        given["denominator"] = vars(denominators)

    arrays = {
        name: jax.tree.map(jnp.asarray, value)
        if isinstance(value, dict | TracedStates)
        else jnp.asarray(value)
        for name, value in given.items()
    }
    leaves = {name: arrays.pop(name) for name in GRADIENTS if name in arrays}
    asked = {
        kind: (each,) if isinstance(each, str) else tuple(each) for kind, each in names.items()
    }
    asked = dict.fromkeys(Details._fields, ()) | asked
    call = Call(route, objective, options, asked)
    return call, leaves, jax.lax.stop_gradient(arrays)


def _token_values(series: str, call: Call, leaves: dict[str, Any], others: dict[str, Any]) -> Any:
    if others.keys() & {"row_weights", "entropy_weights"}:
        raise InvalidArgument("per-token values take no weights; multiply the result instead")
    check_rows_stand_alone(others.get("span_weights"))
    return _vjp.rows(call, series, leaves, others)


def fused_loss(
    objective: Objective,
    hidden: jax.Array,
    weight: jax.Array | Head | BorrowedHead,
    bias: jax.Array | None = None,
    *,
    metrics: Sequence[str] = (),
    per_row: Sequence[str] = (),
    per_sequence: Sequence[str] = (),
    client: Route | None = None,
    **arguments: Any,
) -> FusedOutput:
    """The objective on softcap(logit_scale * (hidden weight^T + bias)).

    It is differentiable by hidden, weight and bias. On a server, a frozen head is cheapest as a
    lossd.Head.
    `metrics`, `per_row` and `per_sequence` name the details to return. Other keywords are those of
    lossd.torch.fused_loss, except `alignment`. With CrossEntropy(reduction="none") the loss has one
    entry for each row.
    """
    arguments |= {"hidden": hidden, "weight": weight, "bias": bias}
    prepared = _prepare(
        objective, arguments, client, metrics=metrics, per_row=per_row, per_sequence=per_sequence
    )
    if getattr(objective, "reduction", None) == "none":
        loss, _, details = _token_values("loss", *prepared)
    else:
        loss, details = _vjp.loss(*prepared)
    return FusedOutput(loss, Details(**details))


def token_logprobs(
    hidden: jax.Array,
    weight: jax.Array | Head | BorrowedHead,
    labels: jax.Array,
    bias: jax.Array | None = None,
    *,
    temperature: float = 1.0,
    client: Route | None = None,
    **arguments: Any,
) -> TokenValues:
    """Each label's log-probability. Other keywords are those of fused_loss."""
    arguments |= {"hidden": hidden, "weight": weight, "bias": bias, "labels": labels}
    prepared = _prepare(LogProbs(temperature=temperature), arguments, client)
    return TokenValues(*_token_values("log_prob", *prepared)[:2])


def token_divergence(
    hidden: jax.Array,
    weight: jax.Array | Head | BorrowedHead,
    teacher_hidden: jax.Array | TracedStates | TeacherStates | None = None,
    teacher_weight: jax.Array | Head | BorrowedHead | None = None,
    divergence: Divergence | None = None,
    *,
    client: Route | None = None,
    **arguments: Any,
) -> TokenValues:
    """Each token's divergence from the teacher; by default lossd.JSD().

    Other keywords are those of fused_loss, such as labels to leave rows out, and bias.
    """
    if "denominator" in arguments:
        raise InvalidArgument("per-token values take no denominator; divide the result instead")
    arguments |= {"hidden": hidden, "weight": weight, "denominator": 1}
    arguments |= {"teacher_hidden": teacher_hidden, "teacher_weight": teacher_weight}
    prepared = _prepare(divergence or JSD(), arguments, client)
    return TokenValues(*_token_values("loss", *prepared)[:2])
