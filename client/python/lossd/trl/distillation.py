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
from lossd.transformers._across import (
    find_paired,
    loaded_tokenizer,
    start_across,
    tokenizer_of_teacher,
)
from lossd.transformers._prompts import PROMPT_IDS, check_source, padded, sample_prompt
from lossd.transformers._teachers import AnyTeacher, check_teacher, choose_client
from lossd.trl._trainer import TrainerMixin, refuse_options


def _padded_right(batch: dict[str, Any]) -> dict[str, Any]:
    """A model's inputs, with the tokens to be scored as labels."""
    if "images" in batch or "num_images" in batch:  # TRL 1.21's key, and 1.20's.
        raise InvalidArgument("images cannot be used: a teacher by name reads only token ids")
    ids, mask = (
        torch.cat([batch[f"prompt_{part}"], batch[f"completion_{part}"]], 1)
        for part in ("ids", "mask")
    )
    live = (batch["completion_mask"] * batch.get("tool_mask", 1)).bool()
    labels = ids.where(torch.cat([torch.zeros_like(batch["prompt_ids"]).bool(), live], 1), IGNORED)
    return padded_right({"input_ids": ids, "attention_mask": mask, "labels": labels})


def _each_tokenizer(teacher_tokenizer: Any, keys: list[Any]) -> dict[Any, Any]:
    """The loaded argument for each teacher."""
    if not isinstance(teacher_tokenizer, Mapping):
        return dict.fromkeys(keys, loaded_tokenizer(teacher_tokenizer))
    for key in teacher_tokenizer:
        if key not in keys:
            raise InvalidArgument(
                f"teacher_tokenizer has the key {key!r}, but teacher_model has not"
            )
    return {key: loaded_tokenizer(teacher_tokenizer.get(key)) for key in keys}


class DistillationTrainer(TrainerMixin, distillation_trainer.DistillationTrainer):
    """trl.DistillationTrainer, which loads no teacher.

    Args:
        teacher_model: a teacher's name on the server or a lossd.Teacher; or a dict of them, from
            which each sample's `teacher_id` chooses.
        teacher_tokenizer: as in lossd.transformers.apply; or a dict of those by `teacher_id`, which
            may leave out the teachers that have the student's. Each teacher with another tokenizer
            takes its own call of the loss.
        teacher_prompt: a column of the data, or a function of a sample, that gives what the teacher
            reads in place of the student's prompt: text, messages or token ids.
        client: by default a lossd.Teacher's, or else one of $LOSSD_ADDRESS. With a lossd.Engine,
            names are those of the server at $LOSSD_ADDRESS.
        cut_vocab: cuts vocabularies of different sizes to their shared prefix. Across tokenizers
            nothing is cut.
        precision: by default "exact"; or "fast" for GEMMs in 8 bits.
    """

    _signature_columns: Any

    def __init__(
        self,
        model: Any,
        teacher_model: AnyTeacher | Mapping[str, AnyTeacher],
        args: Any = None,
        *arguments: Any,
        teacher_tokenizer: Any = None,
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
        self._teacher_tokenizers = _each_tokenizer(teacher_tokenizer, list(given))
        client = choose_client(client, *given.values())
        super().__init__(client, precision, model, None, args, *arguments, **keywords)
        self.cut_vocab = cut_vocab
        self._multi_teacher = isinstance(teacher_model, Mapping)
        found = {
            key: find_paired(client, teacher, self._tokenizer, self._teacher_tokenizers[key])
            for key, teacher in given.items()
        }
        self.teacher_models = {key: teacher for key, (teacher, _) in found.items()}
        self._pairs = {key: pair for key, (_, pair) in found.items() if pair is not None}

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()  # type: ignore[no-untyped-call]
        if isinstance(self._teacher_prompt, str):
            self._signature_columns = [*{*self._signature_columns, self._teacher_prompt}]

    def _keys(self, batch: dict[str, Any]) -> list[Any]:
        """Each sample's teacher."""
        return batch["teacher_id"] if self._multi_teacher else [None] * len(batch["prompt_ids"])

    def _start(self, batch: dict[str, Any], inputs: dict[str, Any]) -> list[dict[str, Any]]:
        """Sets the teachers going, and returns their keywords for each call of fused_loss.

        The teachers with the student's tokenizer share a call. A call ignores the others' samples,
        and is made even if it has none of its own, so that all ranks make the same calls.
        """
        keys, prompts, calls = self._keys(batch), batch.get(PROMPT_IDS), []
        ids, mask = inputs["input_ids"], inputs["attention_mask"]
        labels = next_labels(inputs["labels"])

        def samples_of(*teachers: Any) -> torch.Tensor:
            return torch.tensor([[key in teachers] for key in keys], device=labels.device)

        if alike := [key for key in self.teacher_models if key not in self._pairs]:
            teachers = [self.teacher_models[key if key in alike else alike[0]] for key in keys]
            scored = (labels != IGNORED) & samples_of(*alike)
            states = TeacherStates.of(teachers, ids, mask, scored=scored, prompts=prompts)
            # These labels only mark rows: a sampled token may lie beyond a vocabulary that is cut.
            marks = IGNORED * ~scored
            calls.append({"teacher_hidden": states, "labels": marks, "cut_vocab": self.cut_vocab})
        for key, pair in self._pairs.items():
            own = labels.where(samples_of(key), IGNORED)
            across = start_across(self.teacher_models[key], pair, inputs, own, prompts)
            calls.append(across | {"labels": own})
        return calls

    def _prompt(self, sample: dict[str, Any], source: str | Callable[[Any], Any]) -> list[int]:
        """In its teacher's tokens. TRL refuses a `teacher_id` that is unknown."""
        key = sample.get("teacher_id") if self._multi_teacher else None
        tokenizer = tokenizer_of_teacher(self._teacher_tokenizers.get(key), self._tokenizer)
        return sample_prompt(sample, source, tokenizer)

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        prompts = {}
        if (source := self._teacher_prompt) is not None:
            prompts[PROMPT_IDS] = padded([self._prompt(it, source) for it in inputs])
        batch: dict[str, Any] = super()._generate_and_score_completions(inputs) | prompts
        self._start(batch, _padded_right(batch))  # All the micro-batches of a step.
        return batch

    def _compute_loss(
        self, unwrapped_student: Any, inputs: dict[str, Any], num_items_in_batch: Any
    ) -> tuple[torch.Tensor, ...]:
        """The loss, the summed entropy, the tokens, and each teacher's summed loss and tokens."""
        given = _padded_right(inputs)
        calls = self._start(inputs, given)
        self._share.count(calls, unwrapped_student.training)
        tokens = (next_labels(given.pop("labels")) != IGNORED).sum(1)
        count = tokens.sum().clamp(min=1) if num_items_in_batch is None else num_items_in_batch
        results: list[Result] = []

        def score(student: dict[str, Any]) -> Tensors:
            outputs = [
                fused_loss(
                    JSD(beta=self.beta, temperature=self.temperature),
                    **student,
                    **call,
                    denominator=count,
                    precision=self.lossd_precision,
                    client=self.lossd_client,
                )
                for call in calls
            ]
            results.extend(it.details for it in outputs)
            return (torch.stack([it.loss for it in outputs]).sum(),)

        model = unwrapped(unwrapped_student)
        with WithoutLogits(model, self._head_of(model), score) as head, self.accelerator.autocast():
            model.forward(**given, use_cache=False)  # TRL has been through its wrappers' hooks.

        (loss,) = head.scored
        divergence, entropy = (
            torch.stack([it.per_row[name].sum(1) for it in results]).sum(0)
            for name in ("divergence", "entropy")
        )
        keys, tokens = self._keys(inputs), tokens.to(loss.device)
        taught_by = loss.new_tensor([[key == each for each in self.teacher_models] for key in keys])
        sums = torch.stack([divergence, tokens.to(loss)])
        return loss, entropy.sum(), tokens.sum(), (sums.unsqueeze(-1) * taught_by).sum(1)
