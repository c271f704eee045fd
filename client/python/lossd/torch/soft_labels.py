"""The fused KL divergence from probabilities that are given whole.

They are as large as the logits, so the engine's projections would save nothing here. PyTorch
projects a few rows at a time, into float32, and lossd's operator scores them.
"""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from lossd import distribution
from lossd._base.checks import check_head, check_integers, check_rows
from lossd.engine import Engine
from lossd.errors import InvalidArgument
from lossd.routes import Route, choose_route
from lossd.torch._autograd import with_gradients
from lossd.torch._module import LossModule
from lossd.torch._shards import operand_dtype, whole

_CHUNK_LOGITS, _LEAST_CHUNK_ROWS = 1 << 27, 256
_GRAD_SCALE = 2.0**10  # Keeps the logits' gradient from underflowing in float16.
_MM_HAS_OUT_DTYPE = "dtype" in torch.ops.aten.mm.overloads()  # On CUDA, from PyTorch 2.8.

LossAndGradients = tuple[Tensor, Tensor, Tensor]


def _product(a: Tensor, b: Tensor) -> Tensor:
    return a @ b if a.dtype == torch.float32 else torch.mm(a, b, out_dtype=torch.float32)


def _summed_loss(
    route: Route,
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    live: Tensor,
    temperature: float,
    eps: float,
    wanted: list[bool],
) -> LossAndGradients:
    """The rows' summed loss and its gradients, in float32. One that is not wanted is empty."""
    if not (hidden.is_cuda and _MM_HAS_OUT_DTYPE):
        hidden, weight = hidden.float(), weight.float()
    hidden, labels = hidden.where(live[:, None], 0), live.long().cpu()
    loss = hidden.new_zeros((), dtype=torch.float32)
    grad_input, grad_weight = (
        loss.new_zeros(like.shape if is_ else 0)
        for like, is_ in zip((hidden, weight), wanted, strict=True)
    )
    objective = distribution.KL(logits=True, eps=eps, reduction="sum")
    asked: dict[str, Any] = {"grad_dtype": weight.dtype, "upstream_scale": _GRAD_SCALE}
    mean_row = weight.mean(0, dtype=torch.float32)
    step = max(_CHUNK_LOGITS // len(weight), _LEAST_CHUNK_ROWS)
    with torch.autocast(hidden.device.type, enabled=False):
        for rows in (slice(first, first + step) for first in range(0, len(hidden), step)):
            scored: Any = route.compute_distribution(
                objective,
                _product(hidden[rows], weight.T).div_(temperature),
                target[rows],
                labels=labels[rows],
                ignore_index=0,
                **(asked if any(wanted) else {"grad": False}),
            )
            loss += scored.loss
            if wanted[0]:
                # Each row's gradient adds up to 0, but for its rounding. What the weight's rows
                # have in common would multiply that.
                residue = scored.grad.sum(1, keepdim=True, dtype=torch.float32)
                grad_input[rows] = _product(scored.grad, weight) - residue * mean_row
            if wanted[1]:
                grad_weight += _product(scored.grad.T, hidden[rows])
    return (
        loss,
        grad_input.div_(_GRAD_SCALE * temperature),
        grad_weight.div_(_GRAD_SCALE * temperature),
    )


@torch.library.custom_op("lossd::soft_label_loss", mutates_args=())
def _in_process(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    live: Tensor,
    temperature: float,
    eps: float,
    wanted: list[bool],
) -> LossAndGradients:
    return _summed_loss(Engine(), hidden, weight, target, live, temperature, eps, wanted)


@_in_process.register_fake
def _(hidden: Tensor, weight: Tensor, *others: Any) -> LossAndGradients:
    shapes = ((), hidden.shape if others[-1][0] else 0, weight.shape if others[-1][1] else 0)
    a, b, c = (hidden.new_empty(shape, dtype=torch.float32) for shape in shapes)
    return a, b, c


class FusedLinearKLDivLoss(LossModule):
    """KL(target || softmax(student_input student_weight^T / temperature)).

    "batchmean" divides by the live rows, and "mean" by the vocabulary too. accum_dtype has no
    effect: sums are always float32.

    PyTorch projects a few rows at a time, so a server is sent their logits.
    """

    def __init__(
        self,
        reduction: Literal["batchmean", "mean", "sum"] = "batchmean",
        ignore_index: int = -100,
        temperature: float = 1.0,
        eps: float = 1e-10,
        accum_dtype: torch.dtype | None = None,
        *,
        client: Route | None = None,
    ) -> None:
        super().__init__(client)
        self.reduction, self.ignore_index, self.temperature = reduction, ignore_index, temperature
        self.eps, self.accum_dtype = eps, accum_dtype

    def forward(
        self,
        student_input: Tensor,
        student_weight: Tensor,
        target: Tensor,
        shift_labels: Tensor | None = None,
    ) -> Tensor:
        """`target` is [rows..., vocab] probabilities. The labels only leave rows out."""
        self._check(student_input, student_weight, target, shift_labels)
        device, dtype = student_input.device, operand_dtype(student_input, student_weight)
        tensors = (student_input.flatten(0, -2), whole(student_weight))
        live = torch.ones(len(tensors[0]), dtype=torch.bool, device=device)
        if shift_labels is not None:
            live = shift_labels.flatten().to(device) != self.ignore_index
        wanted = [torch.is_grad_enabled() and each.requires_grad for each in tensors]
        hidden, weight = (each.detach().to(dtype) for each in tensors)
        options = (float(self.temperature), float(self.eps), wanted)
        arguments = (hidden, weight, target.detach().flatten(0, -2), live, *options)
        route = choose_route(self.client)
        loss, *gradients = (
            _in_process(*arguments)
            if isinstance(route, Engine)
            else _summed_loss(route, *arguments)
        )
        known = zip(tensors, gradients, wanted, strict=True)
        loss = with_gradients(loss, *[(tensor, it) for tensor, it, is_ in known if is_])
        if self.reduction == "sum":
            return loss
        return loss / (live.sum().clamp(min=1) * (len(weight) if self.reduction == "mean" else 1))

    def _check(self, hidden: Tensor, weight: Tensor, target: Tensor, labels: Tensor | None) -> None:
        if self.reduction not in ("batchmean", "mean", "sum"):
            raise InvalidArgument(
                f"reduction is {self.reduction!r}, but must be one of: batchmean, mean, sum"
            )
        if not 0 < self.temperature < math.inf:
            raise InvalidArgument(f"temperature is {self.temperature}, but must be above 0")
        check_head(weight, None)
        rows = tuple(hidden.shape[:-1])
        if not rows or (target.shape[-1], hidden.shape[-1]) != weight.shape:
            raise InvalidArgument(
                f"student_input has shape {tuple(hidden.shape)} and target {tuple(target.shape)}, "
                f"but the weight, as [vocab, hidden], {tuple(weight.shape)}"
            )
        check_rows("target", target.shape, rows, has_width=True)
        if labels is not None:
            check_integers("labels", labels)
            check_rows("shift_labels", labels.shape, rows)
