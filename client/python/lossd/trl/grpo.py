"""GRPO."""

import dataclasses
import functools
from typing import Any

import torch
from trl.trainer import grpo_trainer

from lossd import InvalidArgument, Teacher
from lossd._models.padding import padded_right, put_back
from lossd._models.parts import replaced
from lossd.routes import Route
from lossd.transformers._teachers import choose_client
from lossd.trl._fused_head import Scoring
from lossd.trl._reference import NamedReference
from lossd.trl._trainer import TrainerMixin


def _score(model: Any, **inputs: Any) -> Any:
    """model(**inputs), with each sequence read from position 0, as it was when it was sampled."""
    mask, outputs = inputs["attention_mask"], model(**padded_right(inputs))
    length = mask.shape[1] - 1  # A learned prompt's tokens come before these.
    for name in ("log_probs", "entropy"):
        if (values := getattr(outputs, name)) is not None:
            setattr(outputs, name, put_back(values[:, -length:], mask, length))
    return outputs


class GRPOTrainer(TrainerMixin, grpo_trainer.GRPOTrainer):
    """trl.GRPOTrainer, with three more keywords: `client`, `precision` and `ref_model`.

    `ref_model` is a teacher's name or a lossd.Teacher. With it no reference is loaded.

    It is for a `beta` other than 0, and starts on all of a generation's completions at once.
    """

    args: Any
    ref_model: Any

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        *arguments: Any,
        ref_model: str | Teacher | None = None,
        client: Route | None = None,
        precision: str | None = None,
        **keywords: Any,
    ) -> None:
        client = choose_client(client, ref_model)
        arguments = (client, precision, model, reward_funcs, args, *arguments)
        self._reference: Teacher | None = None
        if ref_model is None:
            super().__init__(*arguments, **keywords)
        else:
            named = self._named_reference(client, ref_model, args)
            with replaced(vars(args), beta=0.0):  # At any other value TRL loads a reference.
                super().__init__(*arguments, **keywords)
            self.beta = args.beta
            self.ref_model, self._reference = named, named.teacher
        if self.loss_type == "cispo" and getattr(self.args, "epsilon_high", None) is None:
            self.epsilon_high = 5.0  # TRL's 0.2 would cap even the tokens that are on policy.
        if self.use_vllm and getattr(self.vllm_generation, "return_sampling_mask", False):
            raise InvalidArgument(
                "vllm_importance_sampling_correction cannot be used with top_k, top_p, min_p or "
                "structured outputs: lossd normalizes over the whole vocabulary"
            )

    def _scoring(self) -> Scoring:
        own = {"temperature": self.temperature, "in_float32": self.args.cast_lm_head_to_fp32}
        return dataclasses.replace(super()._scoring(), **own)

    def _named_reference(
        self, client: Route, ref_model: str | Teacher, args: Any
    ) -> NamedReference:
        if not isinstance(ref_model, str | Teacher):
            raise InvalidArgument(
                f"ref_model is a {type(ref_model).__name__}, but must be a teacher's name or a "
                "lossd.Teacher; without it TRL loads the reference"
            )
        if args is None or args.beta == 0:
            raise InvalidArgument("ref_model is given, but beta is 0, which uses no reference")
        return NamedReference.of(self, client, ref_model, args, temperature=args.temperature)

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        *arguments: Any,
        **keywords: Any,
    ) -> Any:
        if self._reference is not None and not torch.is_grad_enabled():
            # New completions, which TRL scores a few at a time. This prefetches all of them.
            self._reference(input_ids, attention_mask)
        with self._fused_heads(model):
            return super()._get_per_token_logps_and_entropies(
                functools.partial(_score, model), input_ids, attention_mask, *arguments, **keywords
            )
