"""The registered operators behind every fused loss in process.

The forward one leaves G, or what stands in for it, and the backward one forms the gradients once
the upstream gradient is known. So each is rounded once, and fp16 waits for its loss scale.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lossd import _core
from lossd._base import report as _report
from lossd._base import spec as _spec
from lossd._base.arrays import kind_of
from lossd._base.host_inputs import HostInputs
from lossd.engine._fused import FusedLoss, Gradients, check
from lossd.torch._device_sum import DeviceSum

_TENSORS = "Tensor hidden, Tensor weight, Tensor? bias, Tensor[] frozen"
_SAVED = f"str spec, {_TENSORS}, Tensor? saved, Tensor record, Tensor? upstream, Tensor? of_entropy"

Outputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]
"""The loss or a per-row series; the entropy; the report; and for the backward pass, `saved` on the
device and `record` on the host, which holds the schedule and the small inputs."""

GradientTensors = tuple[Tensor, Tensor, Tensor]
"""grad_input, grad_weight and grad_bias. One that is not wanted is empty."""

library = torch.library.Library("lossd", "FRAGMENT")


def _define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Not by custom_op, whose wrappers take as long as the GPU does for a few hundred rows."""
    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(name, torch.compiler.disable(kernel), "CompositeExplicitAutograd")
    torch.library.register_fake(f"lossd::{name}", fake, lib=library)
    return getattr(torch.ops.lossd, name).default


def _named(spec: str, tensors: Sequence[Any]) -> dict[str, Tensor]:
    hidden, weight, bias, frozen = tensors
    own = {"hidden": hidden, "weight": weight} | ({} if bias is None else {"bias": bias})
    return own | dict(zip(_spec.listed(spec, "frozen"), frozen, strict=True))


def wanted(spec: str) -> tuple[bool, bool, bool]:
    """Which of grad_input, grad_weight and grad_bias."""
    settings = _spec.read(spec)
    return "grad_input" in settings, "grad_weight" in settings, bool(settings["grad_bias"])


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


def forward(spec: str, *arguments: Any) -> tuple[Outputs, FusedLoss, Gradients | None]:
    """The operator's outputs, the call that made them, and the gradients if it has borrowed them.

    Among the arguments, a DeviceSum's ticket is only for the backward pass.
    """
    *tensors, _, given = arguments
    arrays = _named(spec, tensors)
    inputs = dict(zip(_spec.listed(spec, "inputs"), given, strict=True))
    check(arrays, inputs)
    hidden = arrays["hidden"]
    rows, fetched = tuple(hidden.shape[:-1]), HostInputs.of(kind_of(hidden), inputs)
    call = FusedLoss(spec, arrays, fetched)
    size = _report.report_size(_spec.report_names(spec), rows, inputs)
    report = hidden.new_empty(size, dtype=torch.float32)
    borrowed = call.allocate_gradients() if call.borrows else None
    saved = call.forward(report)
    if not any(wanted(spec)):
        saved = saved.new_empty(0)
    record = torch.from_numpy(fetched.joined(call.schedule))
    return (*_values(spec, report, rows), report, saved, record), call, borrowed


def _fake_forward(spec: str, hidden: Tensor, *arguments: Any) -> Outputs:
    inputs = dict(zip(_spec.listed(spec, "inputs"), arguments[-1], strict=True))
    rows = tuple(hidden.shape[:-1])
    size = _report.report_size(_spec.report_names(spec), rows, inputs)
    report = hidden.new_empty(size, dtype=torch.float32)
    # It depends on how many rows are ignored.
    saved_bytes = torch.library.get_ctx().new_dynamic_size() if any(wanted(spec)) else 0
    record_size = _core.SCHEDULE_SIZE + sum(1 + each.numel() for each in inputs.values())
    return (
        *_values(spec, report, rows),
        report,
        hidden.new_empty(saved_bytes, dtype=torch.uint8),
        torch.empty(record_size, dtype=torch.float64, device="cpu"),
    )


def _read_record(spec: str, record: Tensor) -> tuple[list[int], HostInputs]:
    host = record.numpy()
    schedule = [int(number) for number in host[: _core.SCHEDULE_SIZE]]
    return schedule, HostInputs.split(spec, host[_core.SCHEDULE_SIZE :])


def _gradients(
    spec: str,
    arguments: Sequence[Any],
    sums: Sequence[Any],
    call: FusedLoss | None,
    borrowed: Gradients | None = None,
) -> Gradients:
    """`call` and `borrowed` are as `forward` returned them, or None if they were not kept."""
    *tensors, saved, record, upstream, of_entropy = arguments
    if of_entropy is None:
        if call is None:
            schedule, fetched = _read_record(spec, record)
            call = FusedLoss(spec, _named(spec, tensors), fetched, schedule)
        gradients = call.set_gradients(borrowed) if borrowed else call.allocate_gradients(sums)
        if call.borrows and not borrowed:
            saved = call.forward(None)
        call.backward(saved, upstream.float().contiguous())
        return gradients
    # Both gradients share each row of G, which must therefore be made again.
    again = _spec.amended(spec, upstream=None, weighs_entropy=True, lends=True)
    call = FusedLoss(again, _named(spec, tensors), _read_record(spec, record)[1])
    gradients = call.allocate_gradients(sums)
    weights = (torch.zeros_like(of_entropy) if upstream is None else upstream, of_entropy)
    call.backward(call.forward(None, [each.float().contiguous() for each in weights]))
    return gradients


def _empty_gradients(spec: str, hidden: Tensor, weight: Tensor, *_: Any) -> GradientTensors:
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


def backward(
    spec: str, *arguments: Any, call: FusedLoss | None = None, borrowed: Gradients | None = None
) -> GradientTensors:
    gradients = _gradients(spec, arguments, (None, None), call, borrowed)
    a, b, c = (arguments[0].new_empty(0) if it is None else it for it in gradients)
    return a, b, c


def accumulate(spec: str, *arguments: Any, call: FusedLoss | None = None) -> tuple[Tensor, Tensor]:
    """grad_input, and the ticket's gradient. The head's are added to the ticket's DeviceSum."""
    *others, ticket = arguments
    with DeviceSum.of(ticket).adding(others[1], wanted(spec)[1:]) as sums:
        grad_input = _gradients(spec, others, sums, call).input
    return others[0].new_empty(0) if grad_input is None else grad_input, torch.zeros_like(ticket)


def _fake_accumulate(spec: str, *arguments: Any) -> tuple[Tensor, Tensor]:
    return _empty_gradients(spec, *arguments)[0], torch.zeros_like(arguments[-1])


fused_loss = _define(
    f"fused_loss(str spec, {_TENSORS}, Tensor? ticket, Tensor[] inputs) -> "
    "(Tensor, Tensor, Tensor, Tensor, Tensor)",
    lambda *arguments: forward(*arguments)[0],
    _fake_forward,
)
fused_loss_backward = _define(
    f"fused_loss_backward({_SAVED}) -> (Tensor, Tensor, Tensor)", backward, _empty_gradients
)
fused_loss_accumulate = _define(
    f"fused_loss_accumulate({_SAVED}, Tensor ticket) -> (Tensor, Tensor)",
    accumulate,
    _fake_accumulate,
)
