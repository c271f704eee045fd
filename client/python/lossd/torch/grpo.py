"""The module of the GRPO family."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from lossd.objectives import GRPO
from lossd.routes import Route
from lossd.torch._module import (
    Extras,
    LossModule,
    TeacherInput,
    TeacherWeight,
    means,
    reference,
)
from lossd.torch._sampled import MASKED, masked_labels, tokens_per_rank

if TYPE_CHECKING:
    from typing_extensions import Unpack

_COUNTED_OVER_RANKS = ("dapo", "cispo", "vespo")
_CLIPPING = ("epsilon_low", "epsilon_high", "delta")
_OPTIONS_OF_TYPE = {
    "dr_grpo": (*_CLIPPING, "max_completion_length"),
    "cispo": ("epsilon_high",),
    "sapo": ("sapo_temperature_pos", "sapo_temperature_neg"),
    "vespo": ("vespo_k_pos", "vespo_lambda_pos", "vespo_k_neg", "vespo_lambda_neg"),
}


class FusedLinearGRPOLoss(LossModule):
    """The GRPO family of policy losses. compiled and chunk_size have no effect.

    An option that loss_type has no use for is ignored. epsilon_high defaults to 0.2, and to 5 in
    cispo, where it is the cap itself.
    """

    def __init__(
        self,
        beta: float = 0.04,
        compiled: bool = True,
        use_ref_model: bool = True,
        chunk_size: int = 1,
        epsilon_low: float = 0.2,
        epsilon_high: float | None = None,
        loss_type: str = "dapo",
        max_completion_length: int | None = None,
        importance_sampling_level: str = "token",
        sapo_temperature_pos: float = 1.0,
        sapo_temperature_neg: float = 1.05,
        temperature: float = 1.0,
        delta: float | None = None,
        use_bias_correction_kl: bool = False,
        vespo_k_pos: float = 2.0,
        vespo_lambda_pos: float = 3.0,
        vespo_k_neg: float = 3.0,
        vespo_lambda_neg: float = 2.0,
        *,
        client: Route | None = None,
    ) -> None:
        super().__init__(client)
        self.loss_type, self.beta, self.temperature = loss_type, beta, temperature
        self.use_ref_model, self.use_bias_correction_kl = use_ref_model, use_bias_correction_kl
        self.epsilon_low, self.epsilon_high, self.delta = epsilon_low, epsilon_high, delta
        self.max_completion_length = max_completion_length
        self.importance_sampling_level = importance_sampling_level
        self.sapo_temperature_pos = sapo_temperature_pos
        self.sapo_temperature_neg = sapo_temperature_neg
        self.vespo_k_pos, self.vespo_lambda_pos = vespo_k_pos, vespo_lambda_pos
        self.vespo_k_neg, self.vespo_lambda_neg = vespo_k_neg, vespo_lambda_neg
        self.compiled, self.chunk_size = compiled, chunk_size

    def forward(
        self,
        _input: torch.Tensor,
        lin_weight: torch.Tensor,
        selected_token_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        advantages: torch.Tensor,
        bias: torch.Tensor | None = None,
        ref_per_token_logps: torch.Tensor | None = None,
        old_per_token_logps: torch.Tensor | None = None,
        ref_input: TeacherInput = None,
        ref_weight: TeacherWeight = None,
        ref_bias: torch.Tensor | None = None,
        vllm_is_ratio: torch.Tensor | None = None,
        num_items_in_batch: torch.Tensor | float | None = None,
        **extras: Unpack[Extras],
    ) -> tuple[torch.Tensor, tuple[torch.Tensor, ...]]:
        """(loss, (mean KL, share of tokens clipped)), without the KL if beta is 0.

        dapo, cispo and vespo divide by a rank's share of num_items_in_batch. Given neither that
        nor a denominator they count over all ranks, so every rank must make the call.

        `ref_per_token_logps` takes precedence over a reference model.
        """
        labels = masked_labels(selected_token_ids, attention_mask)
        denominator = None
        if self.loss_type in _COUNTED_OVER_RANKS and (
            num_items_in_batch is not None or extras.get("denominator") is None
        ):
            denominator = tokens_per_rank(attention_mask, num_items_in_batch)
        of_tokens = vllm_is_ratio is not None and vllm_is_ratio.shape == labels.shape
        out = self._fused(
            self._objective(),
            extras,
            hidden=_input,
            weight=lin_weight,
            bias=bias,
            labels=labels,
            ignore_index=MASKED,
            denominator=denominator,
            advantages=advantages,
            old_log_probs=old_per_token_logps,
            sampling_ratios=vllm_is_ratio if of_tokens else None,
            sequence_sampling_ratios=None if of_tokens else vllm_is_ratio,
            **reference(
                self.use_ref_model, extras, ref_input, ref_weight, ref_bias, ref_per_token_logps
            ),
        )
        names = ("kl", "clip_ratio") if self.beta != 0 else ("clip_ratio",)
        return out.loss, means(out, *names)

    def _objective(self) -> GRPO:
        names = _OPTIONS_OF_TYPE.get(self.loss_type, _CLIPPING)
        return GRPO(
            loss_type=self.loss_type,
            beta=self.beta,
            temperature=self.temperature,
            importance_sampling_level=self.importance_sampling_level,
            use_bias_correction_kl=self.use_bias_correction_kl,
            **{name: getattr(self, name) for name in names},
        )
