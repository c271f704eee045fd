"""A fused loss on a server, as an autograd function."""

from typing import Any

import torch

from lossd import TeacherStates
from lossd.accumulator import HeadGradient
from lossd.client import Client
from lossd.head import Head
from lossd.operation import OpenCall
from lossd.result import Result
from lossd.torch._autograd import reaches_head, savable
from lossd.torch._call import Call, Outcome
from lossd.torch._heads import LocalHead
from lossd.torch._shards import averaged, is_sharded
from lossd.torch.accumulation import HeadAccumulator

Gradients = tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]


def _client_arguments(client: Client, call: Call) -> dict[str, Any]:
    """The arguments of Client.forward but the hidden states, under the current autocast."""
    head, dtype, wanted = call.head, call.dtype(), call.wanted()
    arguments = call.arguments | {
        "head": head.on_server(client, "student", dtype),
        "dtype": dtype,
        "grad_input": wanted[0],
        "grad_weight": wanted[1],
        "grad_bias": wanted[2],
    }
    if isinstance(call.teacher, LocalHead):
        arguments["teacher_head"] = call.teacher.on_server(client, "teacher", dtype)
    elif call.teacher is not None:
        arguments |= {"teacher_head": call.teacher, "dtype": None}  # run() does the casts.
    if (dtype or call.hidden.dtype) == torch.float16:
        arguments["grad_input_dtype"] = torch.float32  # It would underflow before its scaling.
    if wanted[1] or wanted[2]:
        arguments["accumulator"] = HeadAccumulator.find(head.weight, head.bias, client)
        arguments["grad_weight_dtype"] = head.weight.dtype
    return arguments


class FusedLoss(torch.autograd.Function):
    """Returns (loss, None) or (a per-row series, the entropy). `results` gets the details."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        teacher_hidden: torch.Tensor | None,
        client: Client,
        call: Call,
        arguments: dict[str, Any],
        results: list[Result],
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        opened = client.forward(call.objective, **_with_states(arguments, hidden, teacher_hidden))
        results.append(result := opened.result)
        ctx.client, ctx.objective, ctx.arguments = client, call.objective, arguments
        ctx.opened, ctx.per_row = opened, call.per_row is not None
        ctx.sharded = [each if is_sharded(each) else None for each in (weight, bias)]
        ctx.set_materialize_grads(False)
        if any(ctx.needs_input_grad):
            ctx.save_for_backward(savable(hidden), savable(teacher_hidden), result.grad_input)
        # Copies, or the context would hold its own outputs and never be freed.
        if call.per_row is None:
            return result.loss.clone(), None
        return result.per_row[call.per_row].clone(), result.per_row["entropy"].clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(
        ctx: Any, upstream: torch.Tensor | None, of_entropy: torch.Tensor | None
    ) -> tuple[torch.Tensor | None, ...]:
        hidden, teacher_hidden, grad_input = ctx.saved_tensors
        opened: OpenCall | None = ctx.opened
        ctx.opened = None
        arguments = _with_states(ctx.arguments, hidden, teacher_hidden)
        if arguments.get("accumulator") is not None and not reaches_head(ctx):
            arguments |= {"accumulator": None, "grad_weight": False, "grad_bias": False}
            if opened is not None:
                opened.close()
            opened = None
        if opened is not None and upstream is not None and of_entropy is None:
            gradients = _from_open_call(opened, grad_input, upstream, ctx.per_row)
        else:
            if opened is not None:
                opened.close()
            gradients = _from_new_call(ctx, arguments, upstream, of_entropy)
        grad_input, *of_head = gradients
        if grad_input is not None:
            grad_input = grad_input.to(hidden.dtype)
        return grad_input, *map(averaged, of_head, ctx.sharded), *[None] * 5


def _with_states(
    arguments: dict[str, Any], hidden: torch.Tensor, teacher_hidden: torch.Tensor | None
) -> dict[str, Any]:
    """Tensors are kept apart so that autograd can save them. A TeacherStates is an argument."""
    return {"hidden": hidden, "teacher_hidden": teacher_hidden} | arguments


def _from_open_call(
    opened: OpenCall, grad_input: torch.Tensor | None, upstream: torch.Tensor, per_row: bool
) -> Gradients:
    factor: float | torch.Tensor
    if per_row:
        # An ignored row's upstream gradient may be anything, even NaN.
        live = opened.result.per_row["prediction"] >= 0
        factor = upstream.where(live, 0).unsqueeze(-1)
    else:
        factor = upstream.item()
    if grad_input is not None and (per_row or factor != 1):
        grad_input = grad_input * factor
    head: HeadGradient = (
        opened.backward(factor) if isinstance(factor, float) else opened.backward(1.0, upstream)
    )
    return grad_input, *head


def _from_new_call(
    ctx: Any,
    arguments: dict[str, Any],
    upstream: torch.Tensor | None,
    of_entropy: torch.Tensor | None,
) -> Gradients:
    """Projects again: for a gradient through the entropy, or for a second backward pass."""
    if upstream is None and of_entropy is None:
        return None, None, None
    if not ctx.per_row:
        arguments["upstream_scale"] = upstream
    elif of_entropy is None:
        arguments["row_weights"] = upstream
    else:
        arguments["row_weights"] = torch.zeros_like(of_entropy) if upstream is None else upstream
        arguments["entropy_weights"] = of_entropy
    result = ctx.client.compute(ctx.objective, **arguments)
    return result.grad_input, result.grad_weight, result.grad_bias


def run(client: Client, call: Call) -> Outcome:
    hidden, teacher_hidden = call.hidden, call.teacher_hidden
    arguments = _client_arguments(client, call)
    if isinstance(teacher_hidden, TeacherStates):
        arguments["teacher_hidden"], teacher_hidden = teacher_hidden, None
    elif teacher_hidden is not None:
        teacher_hidden = teacher_hidden.detach()
        if isinstance(call.teacher, Head) and (dtype := call.dtype()) is not None:
            # A head that is on the server already keeps its dtype.
            hidden = hidden.to(dtype)
            teacher_hidden = teacher_hidden.to(getattr(torch, call.teacher.info.dtype))
    results: list[Result] = []
    value, entropy = FusedLoss.apply(  # type: ignore[no-untyped-call]
        hidden, call.head.weight, call.head.bias, teacher_hidden, client, call, arguments, results
    )
    return value, entropy, lambda: results[0]
