"""The registered operators behind every fused loss in process.

The forward one leaves G, or what stands in for it, and the backward one forms the gradients once
the upstream gradient is known. So each is rounded once, and fp16 waits for its loss scale.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lossd._arrays import kind_of
from lossd._binding import core
from lossd.engine import _report, _spec
from lossd.engine._fused import Fetched, FusedLoss, Gradients, check
from lossd.torch._autograd import reaches_head, savable
from lossd.torch._device_sum import DeviceSum

ARRAYS = (
    *("hidden", "weight", "bias"),
    *("teacher_hidden", "teacher_weight", "teacher_bias", "teacher_norm"),
)
_TENSORS = f"Tensor hidden, Tensor weight, {', '.join(f'Tensor? {name}' for name in ARRAYS[2:])}"
_SAVED = f"str spec, {_TENSORS}, Tensor? saved, Tensor record, Tensor? upstream, Tensor? of_entropy"

Five = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]
Three = tuple[Tensor, Tensor, Tensor]


_library = torch.library.Library("lossd", "FRAGMENT")


def _define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Not by custom_op, whose wrappers take as long as the GPU does for a few hundred rows."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, torch.compiler.disable(kernel), "CompositeExplicitAutograd")
    torch.library.register_fake(f"lossd::{name}", fake, lib=_library)
    return getattr(torch.ops.lossd, name).default


def _named(tensors: Sequence[Tensor | None]) -> dict[str, Tensor]:
    return {name: it for name, it in zip(ARRAYS, tensors, strict=True) if it is not None}


def _wants_gradients(spec: str) -> bool:
    settings = _spec.read(spec)
    return "grad_input" in settings or "grad_weight" in settings or bool(settings["grad_bias"])


def _values(spec: str, report: Tensor, rows: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The loss or the series that the spec names, and the entropy if it asks for that."""
    settings = _spec.read(spec)
    if (series := settings.get("series")) is None:
        return report[0].clone(), report.new_empty(0)
    names = _spec.report_names(spec)

    def of(name: str) -> Tensor:
        index = names.per_row.index(name)
        start, end = (_report.series_start(names, rows, i) for i in (index, index + 1))
        return report[start:end].reshape(rows).clone()

    return of(series), of("entropy") if settings["with_entropy"] else report.new_empty(0)


def _forward(spec: str, *arguments: Any) -> Five:
    """_values, the report, and what the backward pass needs on the device and on the host.

    The ticket, a DeviceSum's, is only passed on to that.
    """
    *tensors, _, given = arguments
    arrays, inputs = _named(tensors), dict(zip(_spec.listed(spec, "inputs"), given, strict=True))
    check(arrays, inputs)
    hidden = arrays["hidden"]
    rows, fetched = tuple(hidden.shape[:-1]), Fetched.of(kind_of(hidden), inputs)
    call = FusedLoss(spec, arrays, fetched)
    size = _report.report_size(_spec.report_names(spec), rows, inputs)
    report = hidden.new_empty(size, dtype=torch.float32)
    saved = call.forward(report)
    if not _wants_gradients(spec):
        saved = saved.new_empty(0)
    record = torch.from_numpy(fetched.joined(call.schedule))
    return *_values(spec, report, rows), report, saved, record


def _fake_forward(spec: str, hidden: Tensor, *arguments: Any) -> Five:
    inputs = dict(zip(_spec.listed(spec, "inputs"), arguments[-1], strict=True))
    rows = tuple(hidden.shape[:-1])
    size = _report.report_size(_spec.report_names(spec), rows, inputs)
    report = hidden.new_empty(size, dtype=torch.float32)
    # It depends on how many rows are ignored.
    saved_bytes = torch.library.get_ctx().new_dynamic_size() if _wants_gradients(spec) else 0
    record_size = core.SCHEDULE_SIZE + sum(1 + each.numel() for each in inputs.values())
    return (
        *_values(spec, report, rows),
        report,
        hidden.new_empty(saved_bytes, dtype=torch.uint8),
        torch.empty(record_size, dtype=torch.float64, device="cpu"),
    )


def _gradients(
    spec: str, arguments: Sequence[Any], sums: Sequence[Any] = (None, None)
) -> Gradients:
    *tensors, saved, record, upstream, of_entropy = arguments
    host = record.numpy()
    fetched = Fetched.split(spec, host[core.SCHEDULE_SIZE :])
    if of_entropy is None:
        schedule = [int(number) for number in host[: core.SCHEDULE_SIZE]]
        call = FusedLoss(spec, _named(tensors), fetched, schedule)
        gradients = call.allocate_gradients(sums)
        call.backward(saved, upstream.float().contiguous())
        return gradients
    # Both gradients share each row of G, which must therefore be made again.
    call = FusedLoss(
        _spec.amended(spec, upstream=None, weighs_entropy=True), _named(tensors), fetched
    )
    gradients = call.allocate_gradients(sums)
    weights = (torch.zeros_like(of_entropy) if upstream is None else upstream, of_entropy)
    call.backward(call.forward(None, [each.float().contiguous() for each in weights]))
    return gradients


def _empty_gradients(spec: str, hidden: Tensor, weight: Tensor, *_: Any) -> Three:
    settings = _spec.read(spec)

    def like(name: str, shape: Sequence[int]) -> Tensor:
        dtype = settings.get(name)
        return (
            hidden.new_empty(shape, dtype=getattr(torch, dtype)) if dtype else hidden.new_empty(0)
        )

    bias = hidden.new_empty(weight.shape[:1], dtype=torch.float32)
    return (
        like("grad_input", hidden.shape),
        like("grad_weight", weight.shape),
        bias if settings["grad_bias"] else hidden.new_empty(0),
    )


def _backward(spec: str, *arguments: Any) -> Three:
    """grad_input, grad_weight and grad_bias. One that is not wanted is empty."""
    a, b, c = (
        arguments[0].new_empty(0) if it is None else it for it in _gradients(spec, arguments)
    )
    return a, b, c


def _accumulate(spec: str, *arguments: Any) -> tuple[Tensor, Tensor]:
    """grad_input, and the ticket's gradient. The head's are added to the ticket's DeviceSum."""
    *others, ticket = arguments
    settings = _spec.read(spec)
    wanted = ("grad_weight" in settings, bool(settings["grad_bias"]))
    with DeviceSum.of(ticket).adding(others[1], wanted) as sums:
        grad_input = _gradients(spec, others, sums).input
    return others[0].new_empty(0) if grad_input is None else grad_input, torch.zeros_like(ticket)


def _fake_accumulate(spec: str, *arguments: Any) -> tuple[Tensor, Tensor]:
    return _empty_gradients(spec, *arguments)[0], torch.zeros_like(arguments[-1])


fused_loss = _define(
    f"fused_loss(str spec, {_TENSORS}, Tensor? ticket, Tensor[] inputs) -> "
    "(Tensor, Tensor, Tensor, Tensor, Tensor)",
    _forward,
    _fake_forward,
)
fused_loss_backward = _define(
    f"fused_loss_backward({_SAVED}) -> (Tensor, Tensor, Tensor)", _backward, _empty_gradients
)
fused_loss_accumulate = _define(
    f"fused_loss_accumulate({_SAVED}, Tensor ticket) -> (Tensor, Tensor)",
    _accumulate,
    _fake_accumulate,
)


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, spec: str, *arguments: Any) -> Five:
        with torch._C._AutoDispatchBelowAutograd():
            output: Five = fused_loss(spec, *arguments)
        *tensors, ctx.ticket, _ = arguments
        ctx.spec = spec
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(output[2], output[4])
        if any(ctx.needs_input_grad):
            copied = (name.endswith("hidden") for name in ARRAYS)
            ctx.save_for_backward(*map(savable, tensors, copied), *output[3:])
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(
        ctx: Any, upstream: Tensor | None, of_entropy: Tensor | None, *_: None
    ) -> tuple[Any, ...]:
        *tensors, saved, record = ctx.saved_tensors
        spec, ticket = ctx.spec, ctx.ticket
        if not _spec.read(spec)["with_entropy"]:
            of_entropy = None
        if of_entropy is not None:
            saved = None
            ctx.maybe_clear_saved_tensors()  # So that two lots of G are not held at once.
        if ticket is not None and not reaches_head(ctx):
            spec, ticket = _spec.amended(spec, grad_weight=None, grad_bias=False, adds=False), None

        settings, gradients, of_ticket = _spec.read(spec), [None] * 3, None
        arguments = (spec, *tensors, saved, record, upstream, of_entropy)
        if upstream is not None or of_entropy is not None:
            if ticket is None:
                wanted = (
                    "grad_input" in settings,
                    "grad_weight" in settings,
                    settings["grad_bias"],
                )
                found = zip(fused_loss_backward(*arguments), wanted, tensors, strict=False)
                gradients = [it.to(like.dtype) if is_ else None for it, is_, like in found]
            else:
                grad_input, of_ticket = fused_loss_accumulate(*arguments, ticket)
                gradients[0] = grad_input if "grad_input" in settings else None
        return None, *gradients, *[None] * (len(ARRAYS) - 3), of_ticket, None


_library.impl("fused_loss", torch.compiler.disable(_Differentiated.apply), "Autograd")
