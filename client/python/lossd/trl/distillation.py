"""On-policy distillation from teachers by name."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from trl.trainer import distillation_trainer

from lossd import JSD, InvalidArgument, Teacher, TeacherStates
from lossd._models.linear import linear_layer
from lossd.routes import Route
from lossd.torch import fused_loss
from lossd.trl._padding import padded_right, put_back
from lossd.trl._trainer import (
    RemoteHead,
    choose_client,
    find_teacher,
    refuse_images,
    refuse_options,
)

_IGNORED = -100
# What the student's backbone would get besides tokens.
_MULTIMODAL = [
    name
    for name, parameter in inspect.signature(
        distillation_trainer.DistillationTrainer._get_last_hidden_state
    ).parameters.items()
    if parameter.default is None
]


def _tokens(batch: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """input_ids and attention_mask."""
    ids, mask = (
        torch.cat([batch[f"prompt_{part}"], batch[f"completion_{part}"]], 1)
        for part in ("ids", "mask")
    )
    return ids, mask


class DistillationTrainer(RemoteHead, distillation_trainer.DistillationTrainer):
    """trl.DistillationTrainer, which loads no teacher.

    Args:
        teacher_model: a teacher's name on the server or a lossd.Teacher; or a dict of them, from
            which each sample's `teacher_id` chooses.
        client: by default a lossd.Teacher's, or else one of $LOSSD_ADDRESS. With a lossd.Engine,
            names are those of the server at $LOSSD_ADDRESS.
        cut_vocab: cuts vocabularies of different sizes to their shared prefix.
        precision: by default "exact"; or "fast" for gradients partly in fp8.
    """

    def __init__(
        self,
        model: Any,
        teacher_model: str | Teacher | Mapping[str, str | Teacher],
        args: Any = None,
        *arguments: Any,
        client: Route | None = None,
        cut_vocab: bool = False,
        precision: str | None = None,
        **keywords: Any,
    ) -> None:
        given: Mapping[Any, str | Teacher] = (
            teacher_model if isinstance(teacher_model, Mapping) else {None: teacher_model}
        )
        for teacher in given.values() or [teacher_model]:
            if not isinstance(teacher, str | Teacher):
                raise InvalidArgument(
                    f"teacher_model is or holds a {type(teacher).__name__}, but a teacher must be "
                    "a name or a lossd.Teacher; serve a model with `lossd teacher`"
                )
        loading = ("teacher_model_init_kwargs", "teacher_model_revision")
        refuse_options(args, "the teacher's worker loads it", *loading)
        client = choose_client(client, *given.values())
        super().__init__(client, precision, model, None, args, *arguments, **keywords)
        self.cut_vocab = cut_vocab
        self._multi_teacher = isinstance(teacher_model, Mapping)
        self.teacher_models = {
            key: find_teacher(client, teacher, self._tokenizer) for key, teacher in given.items()
        }

    def _states(self, batch: dict[str, Any]) -> TeacherStates:
        """Sets the teachers going."""
        refuse_images({name: batch.get(name) for name in _MULTIMODAL})
        keys = batch.get("teacher_id", [None] * len(batch["prompt_ids"]))
        return TeacherStates.of([self.teacher_models[key] for key in keys], *_tokens(batch))

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        batch: dict[str, Any] = super()._generate_and_score_completions(inputs)
        self._states(batch)  # All the micro-batches of a step.
        return batch

    def _compute_loss(
        self, unwrapped_student: Any, inputs: dict[str, Any], num_items_in_batch: Any
    ) -> tuple[torch.Tensor, ...]:
        """The loss, the summed entropy, the tokens, and each teacher's summed loss and tokens."""
        completions = inputs["completion_ids"]
        length = completions.shape[1]
        live = (inputs["completion_mask"] * inputs.get("tool_mask", 1)).bool()
        states = self._states(inputs)[:, -length - 1 : -1]
        ids, mask = _tokens(inputs)
        batch = {name: inputs[name] for name in _MULTIMODAL if name in inputs}
        batch = padded_right(batch | {"input_ids": ids, "attention_mask": mask})
        hidden = self._get_last_hidden_state(
            unwrapped_student, logits_to_keep=ids.shape[1], **batch
        )
        head = linear_layer(unwrapped_student)
        transform = self._transform_of(unwrapped_student)
        with self.accelerator.autocast():
            loss, details = fused_loss(
                JSD(beta=self.beta, temperature=self.temperature),
                put_back(hidden, mask, length),
                *transform.apply(head.weight, head.bias),
                logit_scale=transform.logit_scale,
                softcap=transform.softcap,
                teacher_hidden=states,
                # They only mark rows, and a sampled token may lie beyond a vocabulary that is cut.
                labels=torch.where(live, 0, _IGNORED),
                denominator=num_items_in_batch,
                cut_vocab=self.cut_vocab,
                precision=self.lossd_precision,
                client=self.lossd_client,
            )

        keys = inputs.get("teacher_id", [None] * len(live))
        taught_by = loss.new_tensor([[key == each for each in self.teacher_models] for key in keys])
        sums = torch.stack([details.per_row["divergence"].sum(1), live.sum(1).to(loss)])
        of_teachers = (sums.unsqueeze(-1) * taught_by).sum(1)
        return loss, details.per_row["entropy"].sum(), live.sum(), of_teachers
