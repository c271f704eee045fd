"""A fused loss on an Engine. torch.compile traces all of this."""

import dataclasses

import numpy as np
import torch

from lossd._base import report as _report
from lossd._base import spec as _spec
from lossd._base.arrays import Array, dtype_name
from lossd._base.torch_kind import TorchKind
from lossd.engine import Engine
from lossd.engine._teachers import teachers_of
from lossd.head import BorrowedHead
from lossd.objectives import CrossEntropy
from lossd.request import Request
from lossd.result import Result
from lossd.teacher import TeacherStates
from lossd.torch import _compile
from lossd.torch._call import Call, Outcome
from lossd.torch._fused_autograd import fused_loss
from lossd.torch._shards import gathered, whole
from lossd.torch.accumulation import HeadAccumulator


def _as_tensor(array: Array, copies: bool = False) -> torch.Tensor:
    """`copies` is for a numpy array that may change, which autograd would not notice."""
    if not isinstance(array, torch.Tensor):
        host = np.array(array) if copies else np.asarray(array)
        array = TorchKind(torch.device("cpu")).from_host(host)
    tensor: torch.Tensor = gathered(array).detach()
    return tensor


def _cast_teacher(
    call: Call, states: torch.Tensor, weight: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Both in the dtype that the teacher is projected in."""
    if (dtype := call.dtype()) is None:
        return states, weight
    own = dtype if call.casts_teacher else weight.dtype
    return states.to(own), weight.to(own)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _resolved(engine: Engine, call: Call) -> Request:
    """The teacher's spans are scored in the dtype that the loss will use."""
    request, teacher = call.request, call.request.teacher_head
    if isinstance(teacher, BorrowedHead):
        states, weight = _as_tensor(request.teacher_hidden), _as_tensor(teacher.weight)
        states, weight = _cast_teacher(call, states, weight)
        bias = None if teacher.bias is None else _as_tensor(teacher.bias)
        teacher = dataclasses.replace(teacher, weight=weight, bias=bias)
        request = dataclasses.replace(request, teacher_head=teacher, teacher_hidden=states)
    return request.resolved(engine)


def run(engine: Engine, call: Call) -> Outcome:
    request = call.request if call.request.alignment is None else _resolved(engine, call)
    call.check(request)
    head, dtype = call.head, call.dtype()
    hidden, objective = request.hidden, request.objective
    teachers = teachers_of(request, hidden)
    inputs = _compile.as_tensors(request.inputs() | teachers.inputs)
    of_teachers = {
        name: _as_tensor(array, name.endswith("hidden")) for name, array in teachers.arrays.items()
    }
    if dtype is not None and of_teachers and not isinstance(request.teacher_hidden, TeacherStates):
        of_teachers["teacher_hidden"], of_teachers["teacher_weight"] = _cast_teacher(
            call, of_teachers["teacher_hidden"], of_teachers["teacher_weight"]
        )
    frozen = of_teachers if head.base is None else of_teachers | {"base": _as_tensor(head.base)}
    grad_input, grad_weight, grad_bias = call.wanted()
    ticket = None
    if grad_weight or grad_bias:
        ticket = HeadAccumulator.find_ticket(head.weight, head.bias)
    weight_dtype = head.weight.dtype if ticket is None else torch.float32
    with_entropy = call.per_row is not None and not isinstance(objective, CrossEntropy)
    settings = {
        **engine.settings(),
        **head.settings(),
        **teachers.settings,
        **request.settings(),
        "inputs": ",".join(inputs),
        "frozen": ",".join(frozen),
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
    spec = _compile.describe(objective, settings)
    if torch.compiler.is_compiling():
        spec = _compile.with_layout(spec)
    value, entropy, report, _, _ = fused_loss(
        spec,
        hidden,
        whole(head.weight),
        whole(head.bias),
        list(frozen.values()),
        ticket,
        list(inputs.values()),
    )

    def details() -> Result:
        names = _spec.ReportNames(*_compile.report_names(spec))
        return _report.unpack(report, names, tuple(hidden.shape[:-1]), lambda ids: ids.long())

    return value, entropy if with_entropy else None, details
