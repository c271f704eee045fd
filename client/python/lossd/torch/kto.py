"""The KTO module."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from lossd.errors import InvalidArgument
from lossd.head import BorrowedHead, Head
from lossd.objectives import KTO
from lossd.routes import Route
from lossd.teacher import TeacherStates
from lossd.torch._module import (
    Extras,
    LossModule,
    TeacherInput,
    TeacherWeight,
    reference,
    totals,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack


class FusedLinearKTOLoss(LossModule):
    """Kahneman-Tversky optimization. compiled and chunk_size have no effect."""

    def __init__(
        self,
        ignore_index: int = -100,
        beta: float = 0.1,
        compiled: bool = True,
        use_ref_model: bool = False,
        average_log_prob: bool = False,
        chunk_size: int = 1,
        *,
        desirable_weight: float = 1.0,
        undesirable_weight: float = 1.0,
        client: Route | None = None,
    ) -> None:
        super().__init__(client)
        self.ignore_index, self.beta = ignore_index, beta
        self.use_ref_model, self.average_log_prob = use_ref_model, average_log_prob
        self.desirable_weight, self.undesirable_weight = desirable_weight, undesirable_weight
        self.compiled, self.chunk_size = compiled, chunk_size

    def forward(
        self,
        _input: torch.Tensor,
        lin_weight: torch.Tensor,
        target: torch.Tensor,
        bias: torch.Tensor | None = None,
        preference_labels: torch.Tensor | None = None,
        ref_input: TeacherInput = None,
        ref_weight: TeacherWeight = None,
        ref_bias: torch.Tensor | None = None,
        kl: torch.Tensor | float | None = None,
        **extras: Unpack[Extras],
    ) -> tuple[torch.Tensor, tuple[torch.Tensor, ...]]:
        """(loss, sums). kl is one number, or one for each sequence.

        The sums are of log-probabilities, logits and rewards, each over the desirable sequences
        and then over the others.
        """
        if preference_labels is None:
            raise InvalidArgument("preference_labels is required: True for a desirable sequence")
        objective = KTO(
            beta=self.beta,
            desirable_weight=self.desirable_weight,
            undesirable_weight=self.undesirable_weight,
            average_log_prob=self.average_log_prob,
        )
        out = self._fused(
            objective,
            extras,
            hidden=_input,
            weight=lin_weight,
            bias=bias,
            labels=target,
            ignore_index=self.ignore_index,
            desirable=preference_labels,
            kl_baseline=kl,
            **reference(self.use_ref_model, extras, ref_input, ref_weight, ref_bias),
        )
        log_probs, logits, rewards = (
            totals(out, f"desirable_{name}", f"undesirable_{name}")
            for name in ("log_prob", "logit", "reward")
        )
        # The metric adds up each row's mean logit.
        vocab = min([len(lin_weight), *_vocabularies(ref_input, ref_weight)])
        return out.loss, (*log_probs, vocab * logits[0], vocab * logits[1], *rewards)


def _vocabularies(states: TeacherInput, weight: TeacherWeight) -> list[int]:
    if isinstance(states, TeacherStates):
        return [teacher.info.head.vocab for teacher in states.teachers]
    if isinstance(weight, Head):
        return [weight.info.vocab]
    if isinstance(weight, BorrowedHead):
        return [len(weight.weight)]
    return [] if weight is None else [len(weight)]
