"""Modules that distil a teacher into a student."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

import torch

from lossd.errors import InvalidArgument
from lossd.objectives import JSD, Cosine
from lossd.routes import Route
from lossd.torch._module import Extras, LossModule, TeacherInput, TeacherWeight, means

if TYPE_CHECKING:
    from typing_extensions import Unpack


class FusedLinearJSD(LossModule):
    """The mean generalized Jensen-Shannon divergence. jsd_beta weights the teacher.

    Labels only say which rows count. accum_dtype has no effect: sums are always float32.
    """

    def __init__(
        self,
        jsd_beta: float = 0.5,
        ignore_index: int = -100,
        temperature: float = 1.0,
        accum_dtype: torch.dtype | None = None,
        *,
        client: Route | None = None,
    ) -> None:
        super().__init__(client)
        self.jsd_beta, self.temperature = jsd_beta, temperature
        self.ignore_index, self.accum_dtype = ignore_index, accum_dtype

    def forward(
        self,
        student_input: torch.Tensor,
        student_weight: torch.Tensor,
        teacher_input: TeacherInput,
        teacher_weight: TeacherWeight,
        shift_labels: torch.Tensor | None,
        **extras: Unpack[Extras],
    ) -> torch.Tensor:
        """Returns the loss. The labels may be None."""
        return self._loss(
            JSD(beta=self.jsd_beta, temperature=self.temperature),
            extras,
            hidden=student_input,
            weight=student_weight,
            teacher_hidden=teacher_input,
            teacher_weight=teacher_weight,
            labels=shift_labels,
            ignore_index=self.ignore_index,
        )


class _SoftAndHardLoss(LossModule):
    _objective: ClassVar[type[JSD | Cosine]]

    def __init__(
        self,
        weight_hard_loss: float = 0.5,
        weight_soft_loss: float = 0.5,
        beta: float = 0.5,
        ignore_index: int = -100,
        temperature: float = 1.0,
        compiled: bool = True,
        chunk_size: int = 1024,
        return_soft_hard_loss: bool = False,
        *,
        client: Route | None = None,
    ) -> None:
        super().__init__(client)
        self.weight_hard_loss, self.weight_soft_loss = weight_hard_loss, weight_soft_loss
        self.beta, self.temperature, self.ignore_index = beta, temperature, ignore_index
        self.compiled, self.chunk_size = compiled, chunk_size
        self.return_soft_hard_loss = return_soft_hard_loss

    def forward(
        self,
        student_input: torch.Tensor,
        student_weight: torch.Tensor,
        teacher_input: TeacherInput,
        teacher_weight: TeacherWeight,
        true_labels: torch.Tensor | None,
        student_bias: torch.Tensor | None = None,
        teacher_bias: torch.Tensor | None = None,
        **extras: Unpack[Extras],
    ) -> torch.Tensor | tuple[torch.Tensor, ...]:
        """Returns the loss, or with `return_soft_hard_loss` the tuple (loss, soft, hard)."""
        if self.return_soft_hard_loss and true_labels is None:
            raise InvalidArgument("return_soft_hard_loss needs true_labels")
        objective = self._objective(
            beta=self.beta,
            temperature=self.temperature,
            soft_weight=self.weight_soft_loss,
            hard_weight=self.weight_hard_loss,
        )
        out = self._fused(
            objective,
            extras,
            hidden=student_input,
            weight=student_weight,
            bias=student_bias,
            teacher_hidden=teacher_input,
            teacher_weight=teacher_weight,
            teacher_bias=teacher_bias,
            labels=true_labels,
            ignore_index=self.ignore_index,
        )
        if not self.return_soft_hard_loss:
            return out.loss
        return out.loss, *means(out, "soft_loss", "hard_loss")


class FusedLinearJSDLoss(_SoftAndHardLoss):
    """weight_soft_loss * JSD + weight_hard_loss * cross-entropy. beta weights the teacher.

    compiled and chunk_size have no effect.
    """

    _objective = JSD


class FusedLinearCosineSimilarityLoss(_SoftAndHardLoss):
    """weight_soft_loss * beta * (1 - the logits' cosine) + weight_hard_loss * cross-entropy.

    compiled and chunk_size have no effect.
    """

    _objective = Cosine
