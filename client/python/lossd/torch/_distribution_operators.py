"""The registered operators behind the losses on full distributions, in process.

The backward one reads the inputs again. That moves no more bytes than scaling a saved gradient
would, holds none, and rounds once.
"""

from typing import Any

import torch
from torch import Tensor

from lossd._base import spec as _spec
from lossd._base.arrays import dtype_name, kind_of
from lossd._base.checks import check_distributions
from lossd._base.host_inputs import HostInputs
from lossd.engine._distribution import score
from lossd.torch._autograd import first_order, savable

Outputs = tuple[Tensor, Tensor, Tensor, Tensor]
"""The loss or its terms, each row's z-loss and prediction, and the small inputs on the host."""


def _is_unreduced(spec: str) -> bool:
    return bool(_spec.read(spec)["loss.reduction"] == "none")


def _has_elements(spec: str) -> bool:
    """Whether it gives a term for each token of the vocabulary."""
    settings = _spec.read(spec)
    of_logits = settings["loss"] == "cross_entropy" or settings.get("loss.logits")
    return _is_unreduced(spec) and not of_logits


@torch.library.custom_op("lossd::distribution_loss", mutates_args=())
def distribution_loss(
    spec: str, student: Tensor, teacher: Tensor | None, inputs: list[Tensor]
) -> Outputs:
    named = dict(zip(_spec.listed(spec, "inputs"), inputs, strict=True))
    check_distributions(student, teacher, named.get("labels"))
    fetched, unreduced = HostInputs.of(kind_of(student), named), _is_unreduced(spec)
    scored = score(spec, student, teacher, fetched, elements=_has_elements(spec))
    loss, z_loss, predicted = (scored.per_row[name] for name in ("loss", "z_loss", "prediction"))
    dense: Any = {"copy": True, "memory_format": torch.contiguous_format}
    terms = loss.to(**dense) if unreduced and scored.elements is None else scored.elements
    return (
        scored.loss if terms is None else terms,
        z_loss.to(**dense),
        predicted.to(torch.int64, **dense),
        torch.from_numpy(fetched.joined()),
    )


@distribution_loss.register_fake
def _(spec: str, student: Tensor, teacher: Tensor | None, inputs: list[Tensor]) -> Outputs:
    rows = student.shape[:-1]
    shape = student.shape if _has_elements(spec) else rows if _is_unreduced(spec) else ()
    return (
        student.new_empty(shape, dtype=torch.float32),
        student.new_empty(rows, dtype=torch.float32),
        student.new_empty(rows, dtype=torch.int64),
        torch.empty(sum(1 + each.numel() for each in inputs), dtype=torch.float64, device="cpu"),
    )


@torch.library.custom_op("lossd::distribution_loss_backward", mutates_args=())
def distribution_loss_backward(
    spec: str, student: Tensor, teacher: Tensor | None, record: Tensor, upstream: Tensor
) -> Tensor:
    fetched, dtype = HostInputs.split(spec, record.numpy()), dtype_name(student.dtype)
    grad = score(spec, student, teacher, fetched, grad_dtype=dtype, upstream=upstream.float()).grad
    assert isinstance(grad, Tensor)
    return grad


@distribution_loss_backward.register_fake
def _(
    spec: str, student: Tensor, teacher: Tensor | None, record: Tensor, upstream: Tensor
) -> Tensor:
    return student.new_empty(student.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Outputs) -> None:
    ctx.spec, student, teacher, given = inputs
    ctx.no_gradients = [None] * len(given)
    ctx.mark_non_differentiable(output[1], output[3])
    ctx.save_for_backward(student, savable(teacher), output[3])


@first_order
def _backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Any, ...]:
    student, teacher, record = ctx.saved_tensors
    grad = distribution_loss_backward(ctx.spec, student, teacher, record, upstream)
    return None, grad, None, ctx.no_gradients


distribution_loss.register_autograd(_backward, setup_context=_save)
