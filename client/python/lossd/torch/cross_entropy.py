"""The cross-entropy module."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import torch

from lossd.objectives import CrossEntropy
from lossd.routes import Route
from lossd.torch._module import Extras, LossModule, means

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass
class CrossEntropyOutput:
    """The loss and the other results that were asked for. The rest are None.

    With reduction "none", each has an entry for every row.
    """

    loss: torch.Tensor
    z_loss: torch.Tensor | None = None
    """The part of the loss that comes from lse_square_scale."""
    token_accuracy: torch.Tensor | None = None
    predicted_tokens: torch.Tensor | None = None
    """For each row; -1 in ignored ones."""


def row_accuracy(predicted: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """1 where a live row's prediction is its label, and 0 elsewhere."""
    return ((predicted == target.to(predicted).view_as(predicted)) & (predicted >= 0)).float()


class FusedLinearCrossEntropyLoss(LossModule):
    """Cross-entropy, with lse_square_scale times the squared log-sum-exp added.

    accum_dtype has no effect: sums are always float32.
    """

    def __init__(
        self,
        ce_weight: torch.Tensor | None = None,
        ignore_index: int = -100,
        lse_square_scale: float = 0.0,
        label_smoothing: float = 0.0,
        reduction: Literal["mean", "sum", "none"] = "mean",
        softcap: float | None = None,
        return_z_loss: bool = False,
        accum_dtype: torch.dtype | None = None,
        use_token_scaling: bool = False,
        return_token_accuracy: bool = False,
        return_predicted_tokens: bool = False,
        *,
        client: Route | None = None,
    ) -> None:
        super().__init__(client)
        self.ce_weight, self.ignore_index, self.softcap = ce_weight, ignore_index, softcap
        self.lse_square_scale, self.label_smoothing = lse_square_scale, label_smoothing
        self.reduction, self.use_token_scaling = reduction, use_token_scaling
        self.return_z_loss, self.return_token_accuracy = return_z_loss, return_token_accuracy
        self.return_predicted_tokens, self.accum_dtype = return_predicted_tokens, accum_dtype

    def forward(
        self,
        lin_weight: torch.Tensor,
        _input: torch.Tensor,
        target: torch.Tensor,
        bias: torch.Tensor | None = None,
        **extras: Unpack[Extras],
    ) -> torch.Tensor | CrossEntropyOutput:
        """The loss alone, unless one of the return_ options is set."""
        objective = CrossEntropy(
            label_smoothing=self.label_smoothing,
            z_loss=self.lse_square_scale,
            token_scaling=self.use_token_scaling,
            reduction=self.reduction,
        )
        arguments = {
            "hidden": _input,
            "weight": lin_weight,
            "bias": bias,
            "softcap": self.softcap,
            "labels": target,
            "ignore_index": self.ignore_index,
            "class_weights": self.ce_weight,
        }
        if not (self.return_z_loss or self.return_token_accuracy or self.return_predicted_tokens):
            return self._loss(objective, extras, **arguments)
        out = self._fused(objective, extras, **arguments)
        predicted = out.details.per_row["prediction"]
        if self.reduction == "none":
            z_loss, accuracy = out.details.per_row["z_loss"], row_accuracy(predicted, target)
        else:
            z_loss, accuracy = means(out, "z_loss", "accuracy")
        return CrossEntropyOutput(
            out.loss,
            z_loss if self.return_z_loss else None,
            accuracy if self.return_token_accuracy else None,
            predicted if self.return_predicted_tokens else None,
        )
