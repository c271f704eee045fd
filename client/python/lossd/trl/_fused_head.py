"""One model's `forward`, answering TRL's fused_lm_head=True from lossd.

TRL computes its losses and metrics from that answer. The model runs its own `forward`, whose scale
and softcap count, where TRL would read a config.
"""

from dataclasses import dataclass
from typing import Any

import torch
from trl.trainer.utils import FusedCausalLMOutput

from lossd._models.head_call import Tensors
from lossd._models.own_loss import IGNORED
from lossd._models.without_logits import ProvedHead, WithoutLogits
from lossd.errors import InvalidArgument
from lossd.objectives import LogProbs
from lossd.result import Result
from lossd.torch.functional import fused_loss, token_values
from lossd.transformers._loss import TokenLoss
from lossd.transformers._share import ScoredShare

_FOR_THE_LOSS = ("labels", "shift_labels", "num_items_in_batch", "router_aux_loss_coef")


@dataclass(frozen=True)
class Scoring:
    """What a trainer wants of its models' heads."""

    loss: TokenLoss
    temperature: float = 1.0
    in_float32: bool = False
    with_squares: bool = False
    """log_sum_sq_probs, which costs a second projection."""
    summed: bool = False
    """Only the sum of log_probs is used, so they are one number: minus the loss's. Its gradient is
    then formed with one projection, however many rows there are."""
    share: ScoredShare | None = None


def _auxiliary_loss(config: Any, output: Any, mask: torch.Tensor | None) -> torch.Tensor:
    """The model's own, or Mixtral's for one that routes and has none."""
    loss: Any = getattr(output, "aux_loss", None)
    if not isinstance(loss, torch.Tensor) and (routed := getattr(output, "router_logits", None)):
        from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

        experts = routed[0].shape[-1]
        loss = load_balancing_loss_func(routed, experts, config.num_experts_per_tok, mask)
    return loss if isinstance(loss, torch.Tensor) else output.logits.new_zeros(())


class FusedHead:
    def __init__(self, model: Any, head: ProvedHead, scoring: Scoring) -> None:
        self._model, self._head, self._scoring = model, head, scoring
        self._own = model.forward

    def __call__(self, *arguments: Any, fused_lm_head: bool = False, **inputs: Any) -> Any:
        if not fused_lm_head:
            return self._own(*arguments, **inputs)
        inputs |= dict(zip(("input_ids",), arguments, strict=False))
        stand_in, given, labels, details = self._prepare(inputs)
        with stand_in:
            output = self._own(**given)
        return self._answer(inputs | given, labels, stand_in.scored, details[0], output)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _prepare(
        self, inputs: dict[str, Any]
    ) -> tuple[WithoutLogits, dict[str, Any], torch.Tensor, list[Result]]:
        for name in ("support_ids", "score_ids"):
            if inputs.pop(name, None) is not None:
                raise InvalidArgument(f"lossd scores labels over the whole vocabulary: no {name}")
        given, targets = self._scoring.loss.prepare(inputs)
        if self._scoring.share is not None:
            self._scoring.share.count([targets], self._model.training)
        details: list[Result] = []

        def score(student: dict[str, Any]) -> Tensors:
            if not self._scoring.in_float32:
                return self._score(student | targets, details)
            student |= {name: student[name].float() for name in ("hidden", "weight")}
            with torch.autocast(student["hidden"].device.type, enabled=False):
                return self._score(student | targets, details)

        given = {name: it for name, it in given.items() if name not in _FOR_THE_LOSS}
        stand_in = WithoutLogits(self._model, self._head, score)
        return stand_in, given | {"use_cache": False}, targets["labels"], details

    def _score(self, arguments: dict[str, Any], details: list[Result]) -> Tensors:
        """log_probs, entropy and perhaps log_sum_sq_probs."""
        scoring = self._scoring
        objective = LogProbs(temperature=scoring.temperature)
        if scoring.summed:
            if scoring.loss.is_plain:
                loss, result = fused_loss(objective, **arguments)
            else:
                loss, result = fused_loss(scoring.loss.objective, **arguments, denominator=1)
            details.append(result)
            return loss if scoring.loss.is_plain else -loss, result.per_row["entropy"]
        (log_probs, entropy), result = token_values(objective, "log_prob", **arguments)
        details.append(result)
        if not scoring.with_squares:
            return log_probs, entropy
        # At half the temperature a token's probability is p^2 / sum(p^2).
        with torch.no_grad():
            sharper = LogProbs(temperature=scoring.temperature / 2)
            arguments["precision"] = None
            halved = fused_loss(sharper, **arguments).details
            return log_probs, entropy, 2 * log_probs - halved.per_row["log_prob"]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _answer(
        self,
        inputs: dict[str, Any],
        labels: torch.Tensor,
        scored: Tensors,
        details: Result,
        output: Any,
    ) -> FusedCausalLMOutput:
        labels, rows = labels.to(scored[0].device), details.per_row
        fields = dict(zip(("log_probs", "entropy", "log_sum_sq_probs"), scored, strict=False))
        fields |= {"is_top1": rows["prediction"] == labels, "label_mask": labels != IGNORED}
        if "mean_logit" in rows:
            fields["mean_logits"] = rows["mean_logit"] / self._scoring.temperature
        if inputs.get("shift_labels") is None:  # The last position has no label.
            fields = {name: it[:, :-1] if it.ndim else it for name, it in fields.items()}

        count = inputs.get("num_items_in_batch")
        loss = -scored[0].sum() / (
            fields["label_mask"].sum().clamp(min=1) if count is None else count
        )
        config = self._model.config.get_text_config()
        if inputs.get("output_router_logits", getattr(config, "output_router_logits", False)):
            fields["aux_loss"] = _auxiliary_loss(config, output, inputs.get("attention_mask"))
            own = getattr(config, "router_aux_loss_coef", 0.0)
            factor = inputs.get("router_aux_loss_coef")
            loss = loss + (own if factor is None else factor) * fields["aux_loss"]
        given: dict[str, Any] = fields
        return FusedCausalLMOutput(loss=loss, **given)
