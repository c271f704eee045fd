"""A fused loss on an Engine. torch.compile traces all of this."""

from typing import Any

import numpy as np
import torch

from lossd import TeacherStates
from lossd._arrays import Array, dtype_name
from lossd._inputs import SMALL_INPUTS, TOP_K
from lossd._torch_arrays import TorchKind
from lossd.arguments import check_call
from lossd.borrowed_head import BorrowedHead
from lossd.engine import Engine, _report, _spec
from lossd.engine._engine import ON_A_SERVER
from lossd.errors import InvalidArgument
from lossd.head import Head
from lossd.objectives import CrossEntropy
from lossd.result import Result
from lossd.torch import _compile
from lossd.torch._call import Call, Outcome
from lossd.torch._fused_autograd import fused_loss
from lossd.torch._heads import LocalHead
from lossd.torch._shards import gathered, whole
from lossd.torch.accumulation import HeadAccumulator


def _as_tensor(array: Array | None) -> torch.Tensor | None:
    if array is None or isinstance(array, torch.Tensor):
        return array if array is None else array.detach()
    tensor: torch.Tensor = TorchKind(torch.device("cpu")).from_host(np.asarray(array))
    return tensor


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
        weight = weight if dtype is None else weight.to(dtype)
        tensors: list[Any] = [weight, bias, None]
        teacher = BorrowedHead(None, None, teacher.logit_scale, teacher.softcap)
    else:
        tensors = [_as_tensor(each) for each in (teacher.weight, teacher.bias, teacher.norm)]
    if dtype is not None:  # A head from put_head keeps its dtype.
        hidden = hidden.to(tensors[0].dtype)
    return [hidden.detach(), *tensors], teacher.settings("teacher_")


def run(engine: Engine, call: Call) -> Outcome:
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
    if ticket is not None and torch.compiler.is_compiling():
        settings["site"] = _compile.new_site()
    spec = _compile.describe(call.objective, settings)
    value, entropy, report, _, _ = fused_loss(
        spec, hidden, whole(head.weight), whole(head.bias), *teacher, ticket, list(inputs.values())
    )

    def details() -> Result:
        names = _spec.ReportNames(*_compile.report_names(spec))
        return _report.unpack(report, names, tuple(hidden.shape[:-1]), lambda ids: ids.long())

    return value, entropy if with_entropy else None, details
