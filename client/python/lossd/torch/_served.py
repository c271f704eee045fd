"""A fused loss on a server, as an autograd function."""

import copy
import dataclasses
from typing import Any

import torch

from lossd._base.arrays import adopted
from lossd._base.checks import SMALL_INPUTS, TOP_K, check_base
from lossd._served.call import OpenCall
from lossd.client import Client
from lossd.errors import InvalidArgument
from lossd.head import BorrowedHead, Head
from lossd.objectives import Denominators
from lossd.request import Request
from lossd.result import Result
from lossd.torch._autograd import first_order, heeding_interrupts, reaches_head, savable
from lossd.torch._call import Call, Outcome
from lossd.torch._server_sum import ServerSum, head_to_upload
from lossd.torch._shards import averaged, is_sharded
from lossd.torch.accumulation import HeadAccumulator

Gradients = tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]


def _for_server(client: Client, call: Call) -> tuple[Request, ServerSum | None]:
    """The request under the current autocast, and the sum that takes the head's gradient."""
    request, head, dtype, wanted = call.request, call.head, call.dtype(), call.wanted()
    teacher = request.teacher_head
    uploads = [head_to_upload("student", head, dtype)]
    if head.base is not None:
        check_base(head.base, head.weight)
        (base,) = client.versions.current([head_to_upload("base", BorrowedHead(head.base), dtype)])
        uploads[0] = uploads[0]._replace(base=base, dtype=base.info.dtype)
    if call.casts_teacher and isinstance(teacher, BorrowedHead):
        uploads.append(head_to_upload("teacher", teacher, dtype))
    elif isinstance(teacher, BorrowedHead):
        raise InvalidArgument("teacher_head must be what Client.put_head returned")
    student, *others = client.versions.current(uploads)
    changes: dict[str, Any] = {"head": student, "teacher_head": next(iter(others), teacher)}
    changes |= dict(zip(("grad_input", "grad_weight", "grad_bias"), wanted, strict=True))
    if (
        isinstance(teacher, Head) and dtype is not None
    ):  # One that is there already keeps its dtype.
        changes["hidden"] = request.hidden.to(dtype)
        changes["teacher_hidden"] = adopted(request.teacher_hidden, teacher.info.dtype)
    else:
        changes["dtype"] = dtype
    if (dtype or request.hidden.dtype) == torch.float16:
        changes["grad_input_dtype"] = torch.float32  # It would underflow before its scaling.
    summed = None
    if wanted[1] or wanted[2]:
        summed = HeadAccumulator.find(head, student.info.dtype, client)
        changes |= {
            "accumulator": summed and summed.accumulator,
            "grad_weight_dtype": head.weight.dtype,
        }
    return dataclasses.replace(request, **changes), summed


def _as_it_is_now(value: Any) -> Any:
    if isinstance(value, Denominators):
        return Denominators(**{name: _as_it_is_now(it) for name, it in vars(value).items()})
    return value.detach().clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)


class _ServedLoss(torch.autograd.Function):
    """Returns (loss, None) or (a per-row series, the entropy). `results` gets the details."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        client: Client,
        request: Request,
        summed: ServerSum | None,
        per_row: str | None,
        results: list[Result],
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        opened = client.forward(request)
        results.append(result := opened.result)
        ctx.client, ctx.opened, ctx.summed = client, opened, summed
        ctx.sharded = [each if is_sharded(each) else None for each in (weight, bias)]
        ctx.set_materialize_grads(False)
        if any(ctx.needs_input_grad):
            # Hidden states are left to autograd, which may move them and notices a change.
            teacher, names = request.teacher_hidden, (*SMALL_INPUTS, *TOP_K, "denominator")
            kept = {name: _as_it_is_now(getattr(request, name)) for name in names}
            if isinstance(teacher, torch.Tensor):
                kept["teacher_hidden"], teacher = (), savable(teacher.detach())
            else:
                kept["teacher_hidden"], teacher = copy.copy(teacher), None
            ctx.request = dataclasses.replace(request, hidden=(), **kept)
            ctx.live = None if per_row is None else result.per_row["prediction"] >= 0
            ctx.save_for_backward(savable(hidden), teacher, result.grad_input)
        # Copies, or the context would hold its own outputs and never be freed.
        if per_row is None:
            return result.loss.clone(), None
        return result.per_row[per_row].clone(), result.per_row["entropy"].clone()

    @staticmethod
    @first_order
    @heeding_interrupts()
    def backward(
        ctx: Any, upstream: torch.Tensor | None, of_entropy: torch.Tensor | None
    ) -> tuple[torch.Tensor | None, ...]:
        hidden, teacher_hidden, grad_input = ctx.saved_tensors
        opened: OpenCall | None = ctx.opened
        ctx.opened = None
        adds = ctx.summed is not None and reaches_head(ctx)
        as_planned = adds or ctx.summed is None
        if opened is not None and as_planned and upstream is not None and of_entropy is None:
            gradients = _from_open_call(opened, grad_input, upstream, ctx.live)
        else:
            if opened is not None:
                opened.close()
            request = dataclasses.replace(ctx.request, hidden=hidden)
            if teacher_hidden is not None:
                request.teacher_hidden = teacher_hidden
            if not as_planned:
                request.accumulator, request.grad_weight, request.grad_bias = None, False, False
            gradients = _from_new_call(ctx, request, upstream, of_entropy)
        if adds:
            ctx.summed.added()
        grad_input, *of_head = gradients
        if grad_input is not None:
            grad_input = grad_input.to(hidden.dtype)
        return grad_input, *map(averaged, of_head, ctx.sharded), *[None] * 5


def _from_open_call(
    opened: OpenCall,
    grad_input: torch.Tensor | None,
    upstream: torch.Tensor,
    live: torch.Tensor | None,
) -> Gradients:
    """`live` marks the rows that are not ignored, if there is a value for each."""
    if live is not None:
        # An ignored row's upstream gradient may be anything, even NaN.
        factor = upstream.where(live, 0).unsqueeze(-1)
        return None if grad_input is None else grad_input * factor, *opened.backward(1.0, upstream)
    scale = upstream.item()
    if grad_input is not None and scale != 1:
        grad_input = grad_input * scale
    return grad_input, *opened.backward(scale)


def _from_new_call(
    ctx: Any, request: Request, upstream: torch.Tensor | None, of_entropy: torch.Tensor | None
) -> Gradients:
    """Projects again: for a gradient through the entropy, or for a second backward pass."""
    if of_entropy is not None:
        request.row_weights = torch.zeros_like(of_entropy) if upstream is None else upstream
        request.entropy_weights = of_entropy
    elif upstream is None:
        return None, None, None
    elif ctx.live is not None:
        request.row_weights = upstream
    else:
        request.upstream_scale = upstream.item()
    result = ctx.client.compute(request)
    return result.grad_input, result.grad_weight, result.grad_bias


def run(client: Client, call: Call) -> Outcome:
    request, summed = _for_server(client, call)
    request = request.resolved(client)
    call.check(request)
    results: list[Result] = []
    tensors = (request.hidden, call.head.weight, call.head.bias)
    value, entropy = _ServedLoss.apply(  # type: ignore[no-untyped-call]
        *tensors, client, request, summed, call.per_row, results
    )
    return value, entropy, lambda: results[0]
