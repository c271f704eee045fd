"""On-policy distillation from teachers by name."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from trl.trainer import distillation_trainer

from lossd import JSD, InvalidArgument, Result, TeacherStates
from lossd._models.head_call import Tensors
from lossd._models.own_loss import IGNORED, next_labels
from lossd._models.padding import padded_right
from lossd._models.parts import unwrapped
from lossd._models.without_logits import WithoutLogits
from lossd.routes import Route
from lossd.torch import fused_loss
from lossd.transformers._prompts import PROMPT_IDS, check_source, padded, sample_prompt
from lossd.transformers._teachers import AnyTeacher, check_teacher, choose_client, find_teacher
from lossd.trl._trainer import RemoteHead, refuse_options


def _padded_right(batch: dict[str, Any]) -> dict[str, Any]:
    """A model's inputs, with labels that only mark the tokens to be scored.

    A sampled token may lie beyond a vocabulary that is cut.
    """
    if "images" in batch or "num_images" in batch:  # TRL 1.21's key, and 1.20's.
        raise InvalidArgument("images cannot be used: a teacher by name reads only token ids")
    ids, mask = (
        torch.cat([batch[f"prompt_{part}"], batch[f"completion_{part}"]], 1)
        for part in ("ids", "mask")
    )
    live = (batch["completion_mask"] * batch.get("tool_mask", 1)).bool()
    labels = torch.cat([torch.full_like(batch["prompt_ids"], IGNORED), IGNORED * ~live], 1)
    return padded_right({"input_ids": ids, "attention_mask": mask, "labels": labels})


class DistillationTrainer(RemoteHead, distillation_trainer.DistillationTrainer):
    """trl.DistillationTrainer, which loads no teacher.

    Args:
        teacher_model: a teacher's name on the server or a lossd.Teacher; or a dict of them, from
            which each sample's `teacher_id` chooses.
        teacher_prompt: a column of the data, or a function of a sample, that gives what the teacher
            reads in place of the student's prompt: text, messages or token ids.
        client: by default a lossd.Teacher's, or else one of $LOSSD_ADDRESS. With a lossd.Engine,
            names are those of the server at $LOSSD_ADDRESS.
        cut_vocab: cuts vocabularies of different sizes to their shared prefix.
        precision: by default "exact"; or "fast" for GEMMs in 8 bits.
    """

    _signature_columns: Any

    def __init__(
        self,
        model: Any,
        teacher_model: AnyTeacher | Mapping[str, AnyTeacher],
        args: Any = None,
        *arguments: Any,
        teacher_prompt: str | Callable[[dict[str, Any]], Any] | None = None,
        client: Route | None = None,
        cut_vocab: bool = False,
        precision: str | None = None,
        **keywords: Any,
    ) -> None:
        given: Mapping[Any, AnyTeacher] = (
            teacher_model if isinstance(teacher_model, Mapping) else {None: teacher_model}
        )
        for teacher in given.values() or [teacher_model]:
            check_teacher("teacher_model", teacher)
        loading = ("teacher_model_init_kwargs", "teacher_model_revision")
        refuse_options(args, "the teacher's worker loads it", *loading)
        check_source(teacher_prompt)
        self._teacher_prompt = teacher_prompt
        client = choose_client(client, *given.values())
        super().__init__(client, precision, model, None, args, *arguments, **keywords)
        self.cut_vocab = cut_vocab
        self._multi_teacher = isinstance(teacher_model, Mapping)
        self.teacher_models = {
            key: find_teacher(client, teacher, self._tokenizer) for key, teacher in given.items()
        }

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()  # type: ignore[no-untyped-call]
        if isinstance(self._teacher_prompt, str):
            self._signature_columns = [*{*self._signature_columns, self._teacher_prompt}]

    def _keys(self, batch: dict[str, Any]) -> list[Any]:
        """Each sample's teacher."""
        return batch["teacher_id"] if self._multi_teacher else [None] * len(batch["prompt_ids"])

    def _states(self, batch: dict[str, Any], inputs: dict[str, Any]) -> TeacherStates:
        """Sets the teachers going."""
        teachers = [self.teacher_models[key] for key in self._keys(batch)]
        return TeacherStates.of(
            teachers,
            inputs["input_ids"],
            inputs["attention_mask"],
            scored=next_labels(inputs["labels"]) != IGNORED,
            prompts=batch.get(PROMPT_IDS),
        )

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        prompts = {}
        if (source := self._teacher_prompt) is not None:
            prompts[PROMPT_IDS] = padded(
                [sample_prompt(it, source, self._tokenizer) for it in inputs]
            )
        batch: dict[str, Any] = super()._generate_and_score_completions(inputs) | prompts
        self._states(batch, _padded_right(batch))  # All the micro-batches of a step.
        return batch

    def _compute_loss(
        self, unwrapped_student: Any, inputs: dict[str, Any], num_items_in_batch: Any
    ) -> tuple[torch.Tensor, ...]:
        """The loss, the summed entropy, the tokens, and each teacher's summed loss and tokens."""
        given = _padded_right(inputs)
        states, labels = self._states(inputs, given), next_labels(given.pop("labels"))
        results: list[Result] = []

        def score(student: dict[str, Any]) -> Tensors:
            loss, details = fused_loss(
                JSD(beta=self.beta, temperature=self.temperature),
                **student,
                teacher_hidden=states,
                labels=labels,
                denominator=num_items_in_batch,
                cut_vocab=self.cut_vocab,
                precision=self.lossd_precision,
                client=self.lossd_client,
            )
            results.append(details)
            return (loss,)

        model = unwrapped(unwrapped_student)
        with WithoutLogits(model, self._head_of(model), score) as head, self.accelerator.autocast():
            model.forward(**given, use_cache=False)  # TRL has been through its wrappers' hooks.

        (loss,), rows = head.scored, results[0].per_row
        tokens = (labels != IGNORED).sum(1).to(loss.device)
        keys = self._keys(inputs)
        taught_by = loss.new_tensor([[key == each for each in self.teacher_models] for key in keys])
        sums = torch.stack([rows["divergence"].sum(1), tokens.to(loss)])
        return loss, rows["entropy"].sum(), tokens.sum(), (sums.unsqueeze(-1) * taught_by).sum(1)
