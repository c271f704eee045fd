"""A reference model that is a teacher on the server."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedConfig
from trl.trainer.utils import FusedCausalLMOutput

from lossd import Teacher
from lossd.routes import Route
from lossd.torch import teacher_logprobs
from lossd.transformers._teachers import find_teacher, refuse_images
from lossd.trl._trainer import refuse_options


class NamedReference(torch.nn.Module):
    """Has no weights, and answers a trainer as a model with TRL's fused head would."""

    def __init__(self, find: Callable[[], Teacher], route: Route, temperature: float) -> None:
        super().__init__()
        self.config = PreTrainedConfig()
        self.unused = torch.nn.Parameter(torch.zeros(1), False)  # DeepSpeed asks for its dtype.
        self._find, self._route, self._temperature = find, route, temperature

    @staticmethod
    def of(
        trainer: Any, route: Route, teacher: str | Teacher, args: Any, temperature: float = 1.0
    ) -> "NamedReference":
        """For a trainer under construction, which has no tokenizer yet."""
        refuse_options(args, "a reference by name never changes", "sync_ref_model")

        def find() -> Teacher:
            return find_teacher(route, teacher, trainer._tokenizer)

        return NamedReference(find, route, temperature)

    @functools.cached_property
    def teacher(self) -> Teacher:
        return self._find()

    def get_extra_state(self) -> torch.Tensor:
        """TRL names its cache of precomputed log-probabilities after the model's state."""
        return torch.tensor(list(self.teacher.info.version))

    # Not forward(), which TRL and accelerate replace.
    def __call__(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        labels: torch.Tensor,
        **others: Any,
    ) -> FusedCausalLMOutput:
        refuse_images(others)
        states = self.teacher(input_ids, attention_mask, prefetch=False)
        log_probs = teacher_logprobs(
            states[:, :-1], labels[:, 1:], temperature=self._temperature, client=self._route
        )
        return FusedCausalLMOutput(log_probs=log_probs)
