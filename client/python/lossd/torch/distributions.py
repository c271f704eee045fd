"""The modules for losses on full [rows..., vocab] tensors.

Such tensors cost far more to send to a server than to score. Where they come from a linear head,
the FusedLinear modules never form them.
"""

from typing import Any, Literal, NamedTuple, TypeAlias

import torch

from lossd import distribution
from lossd.client import Client
from lossd.distribution import Reduction
from lossd.engine import Engine
from lossd.errors import InvalidArgument
from lossd.routes import Route, choose_route
from lossd.torch import _compile
from lossd.torch._autograd import with_gradients
from lossd.torch._distribution_operators import distribution_loss
from lossd.torch._module import LossModule
from lossd.torch.cross_entropy import CrossEntropyOutput, row_accuracy

_Objective: TypeAlias = (
    distribution.JSD | distribution.KL | distribution.TVD | distribution.CrossEntropy
)


class _Scored(NamedTuple):
    value: torch.Tensor
    """The differentiable loss or its terms, in float32."""
    z_loss: Any
    """This and the next are each row's, for cross-entropy."""
    prediction: Any


def _on_server(
    client: Client,
    objective: _Objective,
    student: torch.Tensor,
    teacher: torch.Tensor | None,
    arguments: dict[str, Any],
) -> _Scored:
    wanted = torch.is_grad_enabled() and student.requires_grad
    unreduced = objective.reduction == "none"
    if wanted and student.dtype == torch.float16:
        arguments["grad_dtype"] = torch.float32  # It would underflow before its scaling.
    result = client.compute_distribution(
        objective,
        student,
        teacher,
        grad=wanted,
        elements=unreduced and teacher is not None and not getattr(objective, "logits", False),
        **arguments,
    )
    value: torch.Tensor = result.loss
    if unreduced:
        value = result.per_row["loss"] if result.elements is None else result.elements
    if wanted:
        value = with_gradients(value, (student, result.grad))
    return _Scored(value, result.per_row.get("z_loss"), result.per_row.get("prediction"))


class _DistributionLoss(LossModule):
    def _call(
        self,
        objective: _Objective,
        student: torch.Tensor,
        teacher: torch.Tensor | None,
        **arguments: Any,
    ) -> _Scored:
        for name, given in (
            ("input", student),
            ("target", student if teacher is None else teacher),
        ):
            if not isinstance(given, torch.Tensor):
                raise InvalidArgument(
                    f"the {name} is a {type(given).__name__}, but must be a tensor"
                )
        route = choose_route(self.client)
        if not isinstance(route, Engine):
            return _on_server(route, objective, student, teacher, arguments)
        inputs = _compile.as_tensors(
            {name: arguments.get(name) for name in ("labels", "class_weights")}
        )
        settings = {"inputs": ",".join(inputs), "ignore_index": arguments.get("ignore_index")}
        teacher = None if teacher is None else teacher.detach()
        spec = _compile.describe(objective, settings)
        return _Scored(*distribution_loss(spec, student, teacher, list(inputs.values()))[:3])


class JSD(_DistributionLoss):
    """Generalized Jensen-Shannon divergence, averaged over live rows. beta weights the teacher."""

    def __init__(
        self, beta: float = 0.5, ignore_index: int = -100, *, client: Route | None = None
    ) -> None:
        super().__init__(client)
        self.beta, self.ignore_index = beta, ignore_index

    def forward(
        self, log_q: torch.Tensor, log_p: torch.Tensor, shift_labels: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Takes the student's and the teacher's log-probabilities. The loss has log_q's dtype."""
        objective = distribution.JSD(beta=self.beta)
        scored = self._call(
            objective, log_q, log_p, labels=shift_labels, ignore_index=self.ignore_index
        )
        return scored.value.to(log_q.dtype)


class KLDIVLoss(_DistributionLoss):
    """KL(target || prediction), with torch.nn.KLDivLoss's arguments after eps.

    As there, the default "mean" divides by rows times vocabulary, and "batchmean" by rows.
    """

    def __init__(
        self,
        eps: float = 1e-10,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: Reduction = "mean",
        log_target: bool = False,
        *,
        client: Route | None = None,
    ) -> None:
        super().__init__(client)
        self.eps, self.log_target = eps, log_target
        self.reduction: Any = torch.nn.KLDivLoss(size_average, reduce, reduction).reduction

    def forward(self, y_pred: torch.Tensor, y_true: torch.Tensor) -> torch.Tensor:
        """y_pred is log-probabilities; y_true is probabilities, unless log_target is set."""
        eps = None if self.log_target else self.eps  # There is no logarithm to guard.
        objective = distribution.KL(log_target=self.log_target, eps=eps, reduction=self.reduction)
        return self._call(objective, y_pred, y_true).value


class TVDLoss(_DistributionLoss):
    """Total variation distance."""

    def __init__(
        self,
        reduction: Reduction = "batchmean",
        ignore_index: int = -100,
        *,
        client: Route | None = None,
    ) -> None:
        super().__init__(client)
        self.reduction, self.ignore_index = reduction, ignore_index

    def forward(
        self, p: torch.Tensor, q: torch.Tensor, shift_labels: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Takes two tensors of probabilities. Only p gets a gradient."""
        objective = distribution.TVD(reduction=self.reduction)
        return self._call(
            objective, p, q, labels=shift_labels, ignore_index=self.ignore_index
        ).value


class FusedCETVDLoss(_DistributionLoss):
    """Cross-entropy and total variation distance, both of logits and both for each row."""

    def __init__(self, ignore_index: int = -100, *, client: Route | None = None) -> None:
        super().__init__(client)
        self.ignore_index = ignore_index

    def forward(
        self, student_logits: torch.Tensor, teacher_logits: torch.Tensor, target: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns each row's cross-entropy and distance, in float32, and 0 in ignored rows."""
        rows = {"labels": target, "ignore_index": self.ignore_index}
        hard = distribution.CrossEntropy(reduction="none")
        soft = distribution.TVD(logits=True, reduction="none")
        return (
            self._call(hard, student_logits, None, **rows).value,
            self._call(soft, student_logits, teacher_logits, **rows).value,
        )


class CrossEntropyLoss(_DistributionLoss):
    """Cross-entropy of logits, with lse_square_scale times the squared log-sum-exp added.

    in_place has no effect: the logits are never overwritten.
    """

    def __init__(
        self,
        weight: torch.Tensor | None = None,
        ignore_index: int = -100,
        lse_square_scale: float = 0.0,
        label_smoothing: float = 0.0,
        reduction: Literal["mean", "sum", "none"] = "mean",
        softcap: float | None = None,
        return_z_loss: bool = False,
        return_token_accuracy: bool = False,
        return_predicted_tokens: bool = False,
        loss_dtype: torch.dtype | None = None,
        in_place: bool = False,
        *,
        client: Route | None = None,
    ) -> None:
        super().__init__(client)
        if loss_dtype not in (None, torch.float32):
            raise InvalidArgument(f"loss_dtype is {loss_dtype}, but must be None or torch.float32")
        self.weight, self.ignore_index, self.softcap = weight, ignore_index, softcap
        self.lse_square_scale, self.label_smoothing = lse_square_scale, label_smoothing
        self.reduction, self.loss_dtype, self.in_place = reduction, loss_dtype, in_place
        self.return_z_loss, self.return_token_accuracy = return_z_loss, return_token_accuracy
        self.return_predicted_tokens = return_predicted_tokens

    def forward(
        self, _input: torch.Tensor, target: torch.Tensor
    ) -> torch.Tensor | CrossEntropyOutput:
        """The loss alone, unless a return_ option is set; in loss_dtype, or else the input's."""
        objective = distribution.CrossEntropy(
            label_smoothing=self.label_smoothing,
            z_loss=self.lse_square_scale,
            softcap=self.softcap,
            reduction=self.reduction,
        )
        loss, z_loss, predicted = self._call(
            objective,
            _input,
            None,
            labels=target,
            ignore_index=self.ignore_index,
            class_weights=self.weight,
        )
        dtype = self.loss_dtype or _input.dtype
        if not (self.return_z_loss or self.return_token_accuracy or self.return_predicted_tokens):
            return loss.to(dtype)
        accuracy = row_accuracy(predicted, target)
        if self.reduction != "none":
            rows = (predicted >= 0).sum().clamp(min=1)
            z_loss = z_loss.sum() / (rows if self.reduction == "mean" else 1)
            accuracy = accuracy.sum() / rows
        return CrossEntropyOutput(
            loss.to(dtype),
            z_loss.to(dtype) if self.return_z_loss else None,
            accuracy if self.return_token_accuracy else None,
            predicted if self.return_predicted_tokens else None,
        )
