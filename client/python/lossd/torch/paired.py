"""Modules on pairs of sequences: the first half of a batch is chosen, the second rejected.

compiled and chunk_size have no effect.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from lossd.errors import InvalidArgument
from lossd.objectives import CPO, DPO, ORPO, Objective, SimPO
from lossd.routes import Route
from lossd.torch._module import (
    Extras,
    LossModule,
    TeacherInput,
    TeacherWeight,
    means,
    reference,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack

LossAndMetrics = tuple[torch.Tensor, tuple[torch.Tensor, ...]]


class _PairedLoss(LossModule):
    _more_metrics: tuple[str, ...] = ()

    def __init__(
        self,
        ignore_index: int,
        beta: float,
        alpha: float,
        compute_nll_loss: bool,
        compiled: bool,
        chunk_size: int,
        client: Route | None,
    ) -> None:
        super().__init__(client)
        self.ignore_index, self.beta = ignore_index, beta
        self.alpha, self.compute_nll_loss = alpha, compute_nll_loss
        self.compiled, self.chunk_size = compiled, chunk_size

    def _nll_weight(self) -> float:
        if not self.compute_nll_loss and self.alpha not in (0, 1):
            raise InvalidArgument(f"alpha is {self.alpha}, but compute_nll_loss is False")
        return self.alpha if self.compute_nll_loss else 0.0

    def _paired(self, objective: Objective, extras: Extras, **arguments: Any) -> LossAndMetrics:
        out = self._fused(objective, extras, ignore_index=self.ignore_index, **arguments)
        series = out.details.per_sequence
        chosen_logit, rejected_logit, nll, *more = means(
            out, "chosen_logit", "rejected_logit", "nll_loss", *self._more_metrics
        )
        nll = nll if self.compute_nll_loss else torch.zeros_like(nll)
        log_probs, rewards = (series[name].tensor_split(2) for name in ("log_prob", "reward"))
        return out.loss, (*log_probs, chosen_logit, rejected_logit, nll, *rewards, *more)


class FusedLinearDPOLoss(_PairedLoss):
    """Direct preference optimization. The first half of a batch is chosen, the second rejected.

    The reference is ref_input and ref_weight, or one of the keywords reference_log_probs and
    reference_sequence_log_probs.
    """

    def __init__(
        self,
        ignore_index: int = -100,
        beta: float = 0.1,
        alpha: float = 1.0,
        compute_nll_loss: bool = False,
        compiled: bool = True,
        use_ref_model: bool = True,
        average_log_prob: bool = False,
        chunk_size: int = 1,
        loss_type: str = "sigmoid",
        label_smoothing: float = 0.0,
        discopop_tau: float = 0.05,
        *,
        client: Route | None = None,
    ) -> None:
        super().__init__(ignore_index, beta, alpha, compute_nll_loss, compiled, chunk_size, client)
        self.use_ref_model, self.average_log_prob = use_ref_model, average_log_prob
        self.loss_type, self.label_smoothing = loss_type, label_smoothing
        self.discopop_tau = discopop_tau

    def forward(
        self,
        lin_weight: torch.Tensor,
        _input: torch.Tensor,
        target: torch.Tensor,
        bias: torch.Tensor | None = None,
        ref_input: TeacherInput = None,
        ref_weight: TeacherWeight = None,
        ref_bias: torch.Tensor | None = None,
        **extras: Unpack[Extras],
    ) -> LossAndMetrics:
        """Returns (loss, metrics).

        The metrics are the chosen and the rejected log-probabilities, the mean chosen and rejected
        logit, the NLL before alpha, and the chosen and the rejected rewards.
        """
        objective = DPO(
            beta=self.beta,
            loss_type=self.loss_type,
            label_smoothing=self.label_smoothing if self.loss_type in ("robust", "exo_pair") else 0,
            discopop_tau=self.discopop_tau if self.loss_type == "discopop" else None,
            average_log_prob=self.average_log_prob,
            nll_weight=self._nll_weight(),
        )
        return self._paired(
            objective,
            extras,
            hidden=_input,
            weight=lin_weight,
            bias=bias,
            labels=target,
            **reference(self.use_ref_model, extras, ref_input, ref_weight, ref_bias),
        )


class FusedLinearORPOLoss(_PairedLoss):
    """Odds-ratio preference optimization."""

    _more_metrics = ("log_sigmoid_odds", "log_odds")

    def __init__(
        self,
        ignore_index: int = -100,
        beta: float = 0.1,
        compute_nll_loss: bool = True,
        compiled: bool = True,
        chunk_size: int = 1,
        *,
        client: Route | None = None,
    ) -> None:
        super().__init__(ignore_index, beta, 1.0, compute_nll_loss, compiled, chunk_size, client)

    def forward(
        self,
        lin_weight: torch.Tensor,
        _input: torch.Tensor,
        target: torch.Tensor,
        bias: torch.Tensor | None = None,
        nll_target: torch.Tensor | None = None,
        **extras: Unpack[Extras],
    ) -> LossAndMetrics:
        """Returns what FusedLinearDPOLoss does, with two more metrics.

        They are the means of log sigmoid(d) and of d, the difference in log odds.
        """
        if nll_target is not None and not self.compute_nll_loss:
            raise InvalidArgument("nll_target is given, but compute_nll_loss is False")
        return self._paired(
            ORPO(beta=self.beta, nll_weight=self._nll_weight()),
            extras,
            hidden=_input,
            weight=lin_weight,
            bias=bias,
            labels=target,
            nll_labels=nll_target,
        )


class FusedLinearSimPOLoss(_PairedLoss):
    """Simple preference optimization. The NLL term is on by default, unlike in lossd.SimPO."""

    def __init__(
        self,
        ignore_index: int = -100,
        beta: float = 0.1,
        alpha: float = 1.0,
        label_smoothing: float = 0.0,
        compute_nll_loss: bool = True,
        compiled: bool = True,
        gamma: float = 0.5,
        chunk_size: int = 1,
        *,
        client: Route | None = None,
    ) -> None:
        super().__init__(ignore_index, beta, alpha, compute_nll_loss, compiled, chunk_size, client)
        self.label_smoothing, self.gamma = label_smoothing, gamma

    def forward(
        self,
        lin_weight: torch.Tensor,
        _input: torch.Tensor,
        target: torch.Tensor,
        bias: torch.Tensor | None = None,
        **extras: Unpack[Extras],
    ) -> LossAndMetrics:
        """Returns what FusedLinearDPOLoss does."""
        objective = SimPO(
            beta=self.beta,
            gamma=self.gamma,
            label_smoothing=self.label_smoothing,
            nll_weight=self._nll_weight(),
        )
        return self._paired(
            objective, extras, hidden=_input, weight=lin_weight, bias=bias, labels=target
        )


class FusedLinearCPOLoss(_PairedLoss):
    """Contrastive preference optimization."""

    def __init__(
        self,
        ignore_index: int = -100,
        beta: float = 0.1,
        alpha: float = 1.0,
        label_smoothing: float = 0.0,
        compute_nll_loss: bool = True,
        compiled: bool = True,
        average_log_prob: bool = False,
        chunk_size: int = 1,
        *,
        client: Route | None = None,
    ) -> None:
        super().__init__(ignore_index, beta, alpha, compute_nll_loss, compiled, chunk_size, client)
        self.label_smoothing, self.average_log_prob = label_smoothing, average_log_prob

    def forward(
        self,
        lin_weight: torch.Tensor,
        _input: torch.Tensor,
        target: torch.Tensor,
        bias: torch.Tensor | None = None,
        **extras: Unpack[Extras],
    ) -> LossAndMetrics:
        """Returns what FusedLinearDPOLoss does."""
        objective = CPO(
            beta=self.beta,
            label_smoothing=self.label_smoothing,
            average_log_prob=self.average_log_prob,
            nll_weight=self._nll_weight(),
        )
        return self._paired(
            objective, extras, hidden=_input, weight=lin_weight, bias=bias, labels=target
        )
