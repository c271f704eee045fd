"""A fused loss on an Engine. torch.compile traces all of this."""

from typing import Any

import torch

from lossd import TeacherStates
from lossd._arrays import dtype_name
from lossd._inputs import SMALL_INPUTS, TOP_K
from lossd.arguments import check_call
from lossd.borrowed_head import BorrowedHead
from lossd.engine import Engine, _report, _spec
from lossd.engine._engine import ON_A_SERVER
from lossd.errors import InvalidArgument
from lossd.head import Head
from lossd.objectives import CrossEntropy
from lossd.result import Result
from lossd.torch import _compile
from lossd.torch._call import Call
from lossd.torch._fused_operators import fused_loss
from lossd.torch._heads import LocalHead
from lossd.torch._shards import gathered, whole
from lossd.torch.accumulation import HeadAccumulator


def _teacher(call: Call, dtype: torch.dtype | None) -> tuple[list[Any], dict[str, object]]:
    """Its tensors, in the operator's order, and its settings."""
    teacher, hidden = call.teacher, call.teacher_hidden
    if isinstance(teacher, Head) or isinstance(hidden, TeacherStates):
        raise InvalidArgument(ON_A_SERVER)
    if teacher is None or hidden is None:
        return [None] * 4, {}
    if isinstance(teacher, LocalHead):
        weight = gathered(teacher.weight, copy=False).detach()
        bias = None if teacher.bias is None else gathered(teacher.bias, copy=False).detach()
        teacher = BorrowedHead(weight.to(dtype), bias, teacher.logit_scale, teacher.softcap)
    if dtype is not None:  # A head from put_head keeps its dtype.
        hidden = hidden.to(teacher.weight.dtype)
    return [hidden.detach(), teacher.weight, teacher.bias, teacher.norm], teacher.settings(
        "teacher_"
    )


def run(engine: Engine, call: Call) -> tuple[torch.Tensor, torch.Tensor | None, Result]:
    """The loss or the per-row series, the entropy beside such a series, and the details."""
    hidden, head, arguments = call.hidden, call.head, call.arguments
    check_call(call.objective, arguments)
    named = {name: arguments.get(name) for name in (*SMALL_INPUTS, *TOP_K)}
    inputs = _compile.as_tensors(named | _spec.denominators(arguments.get("denominator")))
    dtype = call.dtype()
    teacher, of_teacher = _teacher(call, dtype)
    grad_input, grad_weight, grad_bias = call.wanted()
    ticket = None
    if grad_weight or grad_bias:
        ticket = HeadAccumulator.find_ticket(head.weight, head.bias)
    weight_dtype = head.weight.dtype if ticket is None else torch.float32
    with_entropy = call.per_row is not None and not isinstance(call.objective, CrossEntropy)
    settings = {
        **engine.settings(),
        **BorrowedHead(None, None, head.logit_scale, head.softcap).settings(),
        **of_teacher,
        **{name: arguments.get(name) for name in ("ignore_index", "cut_vocab", "precision")},
        "inputs": ",".join(inputs),
        "has_teacher": bool(of_teacher),
        "series": call.per_row,
        "with_entropy": with_entropy,
        "cast": dtype and dtype_name(dtype),
        "upstream": "number" if call.per_row is None else "per_row",
        "grad_input": dtype_name(hidden.dtype) if grad_input else None,
        "grad_weight": dtype_name(weight_dtype) if grad_weight else None,
        "grad_bias": grad_bias,
        "adds": ticket is not None,
    }
    spec = _compile.describe(call.objective, settings)
    value, entropy, report, _, _ = fused_loss(
        spec, hidden, whole(head.weight), whole(head.bias), *teacher, ticket, list(inputs.values())
    )
    names = _spec.ReportNames(*_compile.report_names(spec))
    details = _report.unpack(report, names, tuple(hidden.shape[:-1]), lambda ids: ids.long())
    return value, entropy if with_entropy else None, details
