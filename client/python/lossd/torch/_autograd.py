"""The autograd function behind every loss of lossd.torch."""

from dataclasses import dataclass
from typing import Any

import torch

from lossd import TeacherStates
from lossd.accumulator import HeadGradient
from lossd.client import Client
from lossd.errors import InvalidArgument
from lossd.head import Head
from lossd.objectives import Objective
from lossd.operation import OpenCall
from lossd.result import Result
from lossd.torch._heads import LocalHead
from lossd.torch._shards import averaged, is_sharded
from lossd.torch.accumulation import HeadAccumulator

Gradients = tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]


@dataclass
class Call:
    """All of a loss's arguments but the differentiable tensors, and then its result."""

    client: Client
    objective: Objective
    head: LocalHead
    teacher: LocalHead | Head | None
    arguments: dict[str, Any]
    per_row: str | None
    """The series that is returned, with the entropy, in place of the loss."""
    result: Result | None = None

    def dtype(self, hidden: torch.Tensor) -> torch.dtype | None:
        """What weights and hidden states are cast to, if anything."""
        device = hidden.device.type
        if torch.is_autocast_enabled(device):
            return torch.get_autocast_dtype(device)
        # FSDP2's mixed precision keeps float32 shards, and casts them only when it gathers them.
        return hidden.dtype if is_sharded(self.head.weight) else None

    def client_arguments(self, hidden: torch.Tensor) -> dict[str, Any]:
        """The arguments of Client.forward but the hidden states, under the current autocast."""
        head, dtype = self.head, self.dtype(hidden)
        wanted = [
            torch.is_grad_enabled() and tensor is not None and tensor.requires_grad
            for tensor in (hidden, head.weight, head.bias)
        ]
        arguments = self.arguments | {
            "head": head.on_server(self.client, "student", dtype),
            "dtype": dtype,
            "grad_input": wanted[0],
            "grad_weight": wanted[1],
            "grad_bias": wanted[2],
        }
        if isinstance(self.teacher, LocalHead):
            arguments["teacher_head"] = self.teacher.on_server(self.client, "teacher", dtype)
        elif self.teacher is not None:
            # apply() has done the casts.
            arguments |= {"teacher_head": self.teacher, "dtype": None}
        if (dtype or hidden.dtype) == torch.float16:
            arguments["grad_input_dtype"] = torch.float32  # It would underflow before its scaling.
        if wanted[1] or wanted[2]:
            arguments["accumulator"] = HeadAccumulator.find(head.weight, head.bias, self.client)
            arguments["grad_weight_dtype"] = head.weight.dtype
        return arguments


class FusedLoss(torch.autograd.Function):
    """Returns (loss, None), or (a per-row series, the entropy)."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        teacher_hidden: torch.Tensor | None,
        call: Call,
        arguments: dict[str, Any],
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        opened = call.client.forward(
            call.objective, **_with_states(arguments, hidden, teacher_hidden)
        )
        call.result = result = opened.result
        ctx.client, ctx.objective, ctx.arguments = call.client, call.objective, arguments
        ctx.opened, ctx.per_row = opened, call.per_row is not None
        ctx.sharded = [each if is_sharded(each) else None for each in (weight, bias)]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, teacher_hidden, result.grad_input)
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
        if arguments.get("accumulator") is not None and not _reaches_head(ctx):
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
        return grad_input, *map(averaged, of_head, ctx.sharded), None, None, None


def _with_states(
    arguments: dict[str, Any], hidden: torch.Tensor, teacher_hidden: torch.Tensor | None
) -> dict[str, Any]:
    """Tensors are kept apart so that autograd can save them. A TeacherStates is an argument."""
    return {"hidden": hidden, "teacher_hidden": teacher_hidden} | arguments


def _reaches_head(ctx: Any) -> bool:
    """False in a pass like autograd.grad(loss, hidden), which must not add to an accumulator."""
    nodes = [node for node, _ in ctx.next_functions[1:] if node is not None]
    return any(torch._C._will_engine_execute_node(node) for node in nodes)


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


def apply(
    call: Call, hidden: torch.Tensor, teacher_hidden: torch.Tensor | TeacherStates | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    if isinstance(teacher_hidden, TeacherStates):
        if call.teacher is not None:
            raise InvalidArgument("a teacher by name has its own head; pass None as its weight")
        call.arguments["teacher_hidden"], teacher_hidden = teacher_hidden, None
    elif (teacher_hidden is None) != (call.teacher is None):
        raise InvalidArgument("a teacher's or reference's hidden states and weight go together")
    if teacher_hidden is not None:
        teacher_hidden = teacher_hidden.detach()
        if isinstance(call.teacher, Head) and (dtype := call.dtype(hidden)) is not None:
            # A head that is on the server already keeps its dtype.
            hidden = hidden.to(dtype)
            teacher_hidden = teacher_hidden.to(getattr(torch, call.teacher.info.dtype))
    outputs: tuple[torch.Tensor, torch.Tensor | None] = FusedLoss.apply(  # type: ignore[no-untyped-call]
        hidden,
        call.head.weight,
        call.head.bias,
        teacher_hidden,
        call,
        call.client_arguments(hidden),
    )
    return outputs
