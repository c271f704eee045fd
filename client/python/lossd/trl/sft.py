"""Supervised fine-tuning, and distillation on a fixed data set."""

from collections.abc import Callable, Iterator
from typing import Any

from trl.trainer import sft_trainer

from lossd import InvalidArgument, Objective
from lossd.routes import Route
from lossd.transformers._across import (
    check_teacher_arguments,
    find_paired,
    loaded_tokenizer,
    tokenizer_of_teacher,
)
from lossd.transformers._forward import applied_to
from lossd.transformers._loss import TokenLoss
from lossd.transformers._prompts import PROMPT_IDS, PromptCollator, TeacherPrompt, check_source
from lossd.transformers._steps import Lookahead
from lossd.transformers._teachers import AnyTeacher, choose_client
from lossd.trl._fused_head import Scoring
from lossd.trl._prompts import with_prompts
from lossd.trl._trainer import TrainerMixin, refuse_options


class SFTTrainer(TrainerMixin, sft_trainer.SFTTrainer):
    """trl.SFTTrainer, with these keywords of lossd.transformers.apply.

    `teacher`, `objective`, `client`, `cut_vocab` and `precision` default to what `apply` has given
    the model, if anything. `teacher_tokenizer` does so when `teacher` does.

    `teacher_prompt` is a column of the data, or a function of a sample, that gives what the teacher
    reads in place of the student's prompt: text, messages or token ids.

    With a teacher it distils on whatever TRL would train on, such as the assistant's turns. A
    teacher's top tokens must come from your own `data_collator`.
    """

    args: Any
    data_collator: Any
    _signature_columns: Any

    def __init__(
        self,
        model: Any,
        *arguments: Any,
        teacher: AnyTeacher | None = None,
        teacher_tokenizer: Any = None,
        teacher_prompt: str | Callable[[dict[str, Any]], Any] | None = None,
        objective: Objective | None = None,
        client: Route | None = None,
        cut_vocab: bool = False,
        precision: str | None = None,
        **keywords: Any,
    ) -> None:
        prompt = None
        if not isinstance(model, str) and (applied := applied_to(model)) is not None:
            own = applied.loss
            objective = objective or (own.objective if own.distils or teacher is None else None)
            if teacher is None and teacher_tokenizer is None:
                teacher_tokenizer = own.pair
            teacher, client = teacher or own.teacher, client or own.route
            cut_vocab, precision = cut_vocab or own.cut_vocab, precision or own.precision
            if own.prompt is not None and teacher_prompt is None:
                teacher_prompt, prompt = own.prompt.key, own.prompt
        check_source(teacher_prompt)
        self._teacher_prompt = teacher_prompt
        check_teacher_arguments(teacher, teacher_tokenizer)
        self._teacher_tokenizer = loaded_tokenizer(teacher_tokenizer)
        client = choose_client(client, teacher)
        super().__init__(client, precision, model, *arguments, **keywords)
        found, pair = None, None
        if teacher is not None:
            found, pair = find_paired(client, teacher, self._tokenizer, self._teacher_tokenizer)
        if teacher_prompt is not None:
            key, reader = self._prompt_column(), self._prompt_tokenizer()
            self.data_collator = PromptCollator(self.data_collator, key, reader)
            prompt = TeacherPrompt(key, reader)
        self._loss = TokenLoss(objective, found, client, precision, cut_vocab, prompt, pair)
        self._lookahead = Lookahead()
        if not self._loss.is_plain:
            reason = "TRL would make a loss of its own, in place of the objective"
            refuse_options(self.args, reason, "label_smoothing_factor")
            refuse_options(self, reason, "compute_loss_func")
            if self.args.loss_type == "dft":
                raise InvalidArgument(f"loss_type='dft' cannot be used: {reason}")

    def _prompt_tokenizer(self) -> Any:
        return tokenizer_of_teacher(self._teacher_tokenizer, self._tokenizer)

    def _prompt_column(self) -> str:
        """Where a sample has its teacher's prompt once it reaches the collator."""
        if not self._skip_prepare_dataset:
            return PROMPT_IDS
        if not isinstance(self._teacher_prompt, str):
            raise InvalidArgument("where TRL prepares no data, teacher_prompt must name a column")
        return self._teacher_prompt

    def _prepare_dataset(
        self, dataset: Any, processing_class: Any, args: Any, packing: bool, *others: Any
    ) -> Any:
        own = super()._prepare_dataset

        def prepare(data: Any) -> Any:
            return own(data, processing_class, args, packing, *others)

        if self._teacher_prompt is None:
            return prepare(dataset)
        return with_prompts(
            prepare, dataset, self._teacher_prompt, self._prompt_tokenizer(), packing
        )

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()  # type: ignore[no-untyped-call]
        if self._teacher_prompt is not None:
            self._signature_columns = [*{*self._signature_columns, self._prompt_column()}]

    def _scoring(self) -> Scoring:
        return Scoring(self._loss, summed=self.args.loss_type != "dft", share=self._share)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: Any
    ) -> Any:
        if self._loss.teacher is not None:
            epoch_iterator = self._lookahead.over(self, epoch_iterator, self._loss.start)
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    def compute_loss(self, model: Any, *arguments: Any, **keywords: Any) -> Any:
        with self._fused_heads(model):
            return super().compute_loss(model, *arguments, **keywords)  # type: ignore[no-untyped-call]
