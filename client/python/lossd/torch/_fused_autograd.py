"""Autograd over the fused operators.

An eager call on plain tensors skips the dispatcher, and keeps its plan for the backward pass. On
256 rows each of those saves a tenth of the time.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lossd._base import spec as _spec
from lossd.torch import _fused_operators as operators
from lossd.torch._autograd import first_order, reaches_head, savable

_PLAIN_TYPES = {Tensor, torch.nn.Parameter, type(None)}


def _addresses(tensors: Sequence[Tensor | None]) -> list[Any]:
    return [it if it is None else (it.data_ptr(), it.stride()) for it in tensors]


def _needs_dispatcher(tensors: Sequence[Tensor | None]) -> bool:
    """Whether a mode, a tracer or a subclass must see the operator."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or not _PLAIN_TYPES.issuperset(map(type, tensors))
        or any(it is not None and it.is_meta for it in tensors)
    )


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, directly: bool, spec: str, *arguments: Any) -> operators.Outputs:
        *own, frozen, ctx.ticket, _ = arguments
        tensors = [*own, *frozen]
        ctx.spec, ctx.plan, ctx.borrowed = spec, None, None
        if directly:
            output, call, ctx.borrowed = operators.forward(
                _spec.amended(spec, lends=True), *arguments
            )
            if call.release_arrays():
                ctx.plan = call, _addresses(tensors)
        else:
            with torch._C._AutoDispatchBelowAutograd():
                output = operators.fused_loss(spec, *arguments)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(output[2], output[4])
        if any(ctx.needs_input_grad):
            copied = (
                name.endswith("hidden")
                for name in ("hidden", "weight", "bias", *_spec.listed(spec, "frozen"))
            )
            ctx.save_for_backward(*map(savable, tensors, copied), *output[3:])
        return output

    @staticmethod
    @first_order
    def backward(
        ctx: Any, upstream: Tensor | None, of_entropy: Tensor | None, *_: None
    ) -> tuple[Any, ...]:
        *tensors, saved, record = ctx.saved_tensors
        spec, ticket, plan, borrowed = ctx.spec, ctx.ticket, ctx.plan, ctx.borrowed
        ctx.plan = ctx.borrowed = None
        if not _spec.read(spec)["with_entropy"]:
            of_entropy = None
        if of_entropy is not None:
            saved = borrowed = None
            ctx.maybe_clear_saved_tensors()  # So that two copies of G are not held at once.
        if ticket is not None and not reaches_head(ctx):
            spec = _spec.amended(spec, grad_weight=None, grad_bias=False, adds=False)
            ticket = plan = None

        backward, accumulate = operators.fused_loss_backward, operators.fused_loss_accumulate
        # Offloading and FSDP move tensors between the passes.
        if (plan or borrowed) and not _needs_dispatcher([*tensors, upstream]):
            call = plan[0] if plan and plan[1] == _addresses(tensors) else None
            backward = functools.partial(operators.backward, call=call, borrowed=borrowed)
            accumulate = functools.partial(operators.accumulate, call=call)
        wanted, gradients, of_ticket = operators.wanted(spec), [None] * 3, None
        arguments = (spec, *tensors[:3], tensors[3:], saved, record, upstream, of_entropy)
        if upstream is not None or of_entropy is not None:
            if ticket is None:
                found = zip(backward(*arguments), wanted, tensors, strict=False)
                gradients = [it.to(like.dtype) if is_ else None for it, is_, like in found]
            else:
                grad_input, of_ticket = accumulate(*arguments, ticket)
                gradients[0] = grad_input if wanted[0] else None
        return None, None, *gradients, None, of_ticket, None


_apply = torch.compiler.disable(_FusedLoss.apply)
operators.library.impl("fused_loss", functools.partial(_apply, False), "Autograd")


def fused_loss(spec: str, *arguments: Any) -> operators.Outputs:
    """The operator of that name."""
    *own, frozen, _, inputs = arguments
    if torch.compiler.is_compiling() or _needs_dispatcher([*own, *frozen, *inputs]):
        output: operators.Outputs = operators.fused_loss(spec, *arguments)
    else:
        output = _apply(True, spec, *arguments)
    return output
