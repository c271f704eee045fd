"""Supervised fine-tuning, and distillation on a fixed data set."""

from collections.abc import Iterator
from typing import Any

from trl.trainer import sft_trainer

from lossd import InvalidArgument, Objective, Teacher
from lossd.routes import Route
from lossd.transformers._forward import applied_to
from lossd.transformers._loss import TokenLoss
from lossd.transformers._steps import Lookahead
from lossd.transformers._teachers import check_teacher, choose_client, find_teacher
from lossd.trl._fused_head import Scoring
from lossd.trl._trainer import RemoteHead, refuse_options


class SFTTrainer(RemoteHead, sft_trainer.SFTTrainer):
    """trl.SFTTrainer, with these keywords of lossd.transformers.apply.

    `teacher`, `objective`, `client`, `cut_vocab` and `precision` default to what `apply` has given
    the model, if anything.
    """

    args: Any

    def __init__(
        self,
        model: Any,
        *arguments: Any,
        teacher: str | Teacher | None = None,
        objective: Objective | None = None,
        client: Route | None = None,
        cut_vocab: bool = False,
        precision: str | None = None,
        **keywords: Any,
    ) -> None:
        if not isinstance(model, str) and (applied := applied_to(model)) is not None:
            own = applied.loss
            objective = objective or (own.objective if own.distils or teacher is None else None)
            teacher, client = teacher or own.teacher, client or own.route
            cut_vocab, precision = cut_vocab or own.cut_vocab, precision or own.precision
        if teacher is not None:
            check_teacher("teacher", teacher)
        client = choose_client(client, teacher)
        super().__init__(client, precision, model, *arguments, **keywords)
        found = None if teacher is None else find_teacher(client, teacher, self._tokenizer)
        self._loss = TokenLoss(objective, found, client, precision, cut_vocab)
        self._lookahead = Lookahead()
        if not self._loss.is_plain:
            reason = "TRL would make a loss of its own, in place of the objective"
            refuse_options(self.args, reason, "label_smoothing_factor")
            refuse_options(self, reason, "compute_loss_func")
            if self.args.loss_type == "dft":
                raise InvalidArgument(f"loss_type='dft' cannot be used: {reason}")

    def _scoring(self) -> Scoring:
        return Scoring(self._loss, summed=self.args.loss_type != "dft")

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: Any
    ) -> Any:
        if self._loss.teacher is not None:
            epoch_iterator = self._lookahead.over(self, epoch_iterator, self._loss.start)
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    def compute_loss(self, model: Any, *arguments: Any, **keywords: Any) -> Any:
        with self._fused_heads(model):
            return super().compute_loss(model, *arguments, **keywords)  # type: ignore[no-untyped-call]
