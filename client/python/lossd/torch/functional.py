"""Any objective as a differentiable function, and the per-token primitives."""

from typing import Any, NamedTuple

import torch

from lossd._base.checks import check_integers, check_rows
from lossd._base.torch_kind import check_allocated
from lossd.engine import Engine
from lossd.errors import InvalidArgument
from lossd.head import BorrowedHead, Head
from lossd.objectives import JSD, Divergence, LogProbs, Objective
from lossd.request import SET_BY_AUTODIFF, Request, check_keywords
from lossd.result import Result
from lossd.routes import Route, choose_route
from lossd.teacher import TeacherStates
from lossd.torch import _in_process, _served
from lossd.torch._call import Call, Outcome
from lossd.torch._compile import opaque_through_a_server
from lossd.torch._shards import is_sharded


class FusedOutput(NamedTuple):
    """The differentiable loss, and a lossd.Result with every metric and series."""

    loss: torch.Tensor
    """float32. The only differentiable part."""
    details: Result
    """The metrics and the per-row and per-sequence values."""


class TokenValues(NamedTuple):
    """Each token's `values` and `entropy`: float32, differentiable, and 0 in ignored rows.

    The backward pass of `values` reuses the forward pass's logits' gradient if the workspace can
    hold it. The backward pass of `entropy` always computes the logits again, and so does a compiled
    function that returns `entropy`.
    """

    values: torch.Tensor
    entropy: torch.Tensor
    """The student's entropy, at the temperature."""


def _head(
    weight: torch.Tensor, bias: torch.Tensor | None, logit_scale: float, softcap: float | None
) -> BorrowedHead:
    if not isinstance(weight, torch.Tensor):
        raise InvalidArgument(
            f"a head's weight must be a tensor, not a {type(weight).__name__}; "
            "for a layer, pass its .weight and its .bias"
        )
    if not torch.compiler.is_compiling() and not is_sharded(weight):
        check_allocated(weight)
    return BorrowedHead(weight, bias, logit_scale, softcap)


def _run(
    objective: Objective,
    per_row: str | None,
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    base_weight: torch.Tensor | None = None,
    teacher_hidden: torch.Tensor | TeacherStates | None = None,
    teacher_weight: torch.Tensor | Head | BorrowedHead | None = None,
    teacher_bias: torch.Tensor | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    client: Route | None = None,
    **inputs: Any,
) -> Outcome:
    """Where the keywords of every entry point become a Request."""
    check_keywords(inputs)
    for name in inputs:
        if name in SET_BY_AUTODIFF:
            raise InvalidArgument(f"lossd.torch sets {name} itself; pass it only to Client.compute")
    teacher: Head | BorrowedHead | None
    if teacher_weight is not None and not isinstance(teacher_weight, Head | BorrowedHead):
        teacher = _head(teacher_weight, teacher_bias, teacher_logit_scale, teacher_softcap)
    elif teacher_bias is not None or teacher_logit_scale != 1 or teacher_softcap is not None:
        raise InvalidArgument(
            "a teacher's or reference's bias, scale or softcap needs its weight as a tensor; "
            "a lossd.Head and a teacher by name have their own"
        )
    else:
        teacher = teacher_weight
    if per_row is not None and ("row_weights" in inputs or "entropy_weights" in inputs):
        raise InvalidArgument("per-token values take no weights; multiply the result instead")
    head = _head(weight, bias, logit_scale, softcap)
    if base_weight is not None:
        if _head(base_weight, None, 1, None).weight.requires_grad and torch.is_grad_enabled():
            raise InvalidArgument("base_weight gets no gradient, but requires one; detach it")
        head = BorrowedHead(weight, bias, logit_scale, softcap, base=base_weight)
    if not isinstance(hidden, torch.Tensor):
        raise InvalidArgument(f"hidden is a {type(hidden).__name__}, but must be a tensor")
    request = Request(
        objective,
        hidden=hidden,
        head=head,
        teacher_hidden=teacher_hidden,
        teacher_head=teacher,
        **inputs,
    )
    call = Call(request, head, isinstance(teacher_weight, torch.Tensor), per_row)
    route = choose_route(client, teacher_hidden, teacher)
    return _in_process.run(route, call) if isinstance(route, Engine) else _served.run(route, call)


@opaque_through_a_server
def fused_loss(
    objective: Objective,
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    **arguments: Any,
) -> FusedOutput:
    """The objective on softcap(logit_scale * (hidden weight^T + bias)).

    Keywords: logit_scale, softcap; teacher_hidden, teacher_weight, teacher_bias,
    teacher_logit_scale, teacher_softcap; client; and the inputs of Client.compute, such as labels
    and denominator. With CrossEntropy(reduction="none") the loss has one entry for each row.

    With base_weight, the head's weight is those columns, frozen, and then `weight`'s: a low-rank
    adapter. `hidden` has all the columns, and only the adapter gets a gradient. A server gets the
    base once. In process, each call makes one copy of the two side by side.

    teacher_hidden may be a lossd.TeacherStates, with no teacher_weight, and teacher_weight a
    lossd.Head. The default client is then theirs, or else $LOSSD_ADDRESS's, or else a lossd.Engine.
    """
    loss, _, details = _run(objective, _series_of(objective), hidden, weight, bias, **arguments)
    return FusedOutput(loss, details())


def loss_alone(objective: Objective, **arguments: Any) -> torch.Tensor:
    """fused_loss, without the time that its details take."""
    return _run(objective, _series_of(objective), **arguments)[0]


def _series_of(objective: Objective) -> str | None:
    return "loss" if getattr(objective, "reduction", None) == "none" else None


@opaque_through_a_server
def token_values(
    objective: Objective, series: str, *head: Any, **arguments: Any
) -> tuple[TokenValues, Result]:
    """A per-row series whose sum is the objective's loss. `head` is hidden, weight and bias."""
    values, entropy, details = _run(objective, series, *head, **arguments)
    assert entropy is not None
    return TokenValues(values, entropy), details()


@opaque_through_a_server
def token_logprobs(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    labels: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    temperature: float = 1.0,
    **arguments: Any,
) -> TokenValues:
    """Each label's log-probability. Other keywords are those of fused_loss."""
    objective = LogProbs(temperature=temperature)
    return token_values(objective, "log_prob", hidden, weight, bias, labels=labels, **arguments)[0]


@opaque_through_a_server
def token_divergence(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    teacher_hidden: torch.Tensor | TeacherStates | None = None,
    teacher_weight: torch.Tensor | Head | BorrowedHead | None = None,
    divergence: Divergence | None = None,
    **arguments: Any,
) -> TokenValues:
    """Each token's divergence from the teacher; by default lossd.JSD().

    Other keywords are those of fused_loss, such as bias, labels to leave rows out, and
    teacher_top_ids with teacher_top_log_probs in place of the teacher's states.
    """
    return token_values(
        divergence or JSD(),
        "loss",
        hidden,
        weight,
        teacher_hidden=teacher_hidden,
        teacher_weight=teacher_weight,
        denominator=1,
        **arguments,
    )[0]


@opaque_through_a_server
def teacher_logprobs(
    states: TeacherStates,
    labels: torch.Tensor,
    *,
    temperature: float = 1.0,
    ignore_index: int = -100,
    client: Route | None = None,
) -> torch.Tensor:
    """Each label's log-probability under a teacher by name: float32, and 0 in ignored rows."""
    check_integers("labels", labels)
    check_rows("teacher_hidden", states.shape, tuple(labels.shape), has_width=True)
    route, objective = choose_route(client, states), LogProbs(temperature=temperature)
    log_probs = torch.zeros(labels.shape, dtype=torch.float32, device=labels.device)
    for part, rows in states.by_teacher():
        own = labels.long().where(
            labels.new_tensor(rows, dtype=torch.bool).view(labels.shape), ignore_index
        )
        log_probs += route.score_teacher(objective, part, own, ignore_index).per_row["log_prob"]
    return log_probs
