"""DPO and KTO."""

import dataclasses
from typing import Any

from trl.trainer import dpo_trainer, kto_trainer

from lossd import Teacher
from lossd._models.padding import padded_right
from lossd.routes import Route
from lossd.transformers._teachers import choose_client
from lossd.trl._fused_head import Scoring
from lossd.trl._reference import NamedReference
from lossd.trl._trainer import TrainerMixin


def _padded_right(inputs: dict[str, Any]) -> dict[str, Any]:
    """As TRL's own collators give them, and the user's may not."""
    return padded_right(padded_right(dict(inputs)), "KL_")


class _PreferenceTrainer(TrainerMixin):
    ref_model: Any

    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        args: Any = None,
        *arguments: Any,
        client: Route | None = None,
        precision: str | None = None,
        **keywords: Any,
    ) -> None:
        client = choose_client(client, ref_model)
        named = None
        if isinstance(ref_model, str | Teacher):
            ref_model = named = NamedReference.of(self, client, ref_model, args)
        super().__init__(client, precision, model, ref_model, args, *arguments, **keywords)
        self._reference = None if named is None else named.teacher
        if named is not None:
            self.ref_model = named  # Without what accelerate has wrapped it in.

    def _scoring(self) -> Scoring:
        with_squares = getattr(self.args, "use_weighting", False)
        return dataclasses.replace(super()._scoring(), with_squares=with_squares)

    def compute_ref_log_probs(self, model: Any, inputs: dict[str, Any]) -> Any:
        with self._fused_heads(model):
            return super().compute_ref_log_probs(model, _padded_right(inputs))

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], *arguments: Any, **keywords: Any
    ) -> Any:
        inputs = _padded_right(inputs)
        if self._reference is not None and not self.precompute_ref_logps:
            for prefix in ("KL_", ""):  # These prefetch: the teacher runs while the policy does.
                if f"{prefix}input_ids" in inputs:
                    self._reference(inputs[f"{prefix}input_ids"], inputs[f"{prefix}attention_mask"])
        with self._fused_heads(model):
            return super().compute_loss(model, inputs, *arguments, **keywords)


class DPOTrainer(_PreferenceTrainer, dpo_trainer.DPOTrainer):
    """trl.DPOTrainer, with two more keywords: `client` and `precision`.

    `ref_model` may also be a teacher's name or a lossd.Teacher, and then no reference is loaded.
    """


class KTOTrainer(_PreferenceTrainer, kto_trainer.KTOTrainer):
    """trl.KTOTrainer, with two more keywords: `client` and `precision`.

    `ref_model` may also be a teacher's name or a lossd.Teacher, and then no reference is loaded.
    """
