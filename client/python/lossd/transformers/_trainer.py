"""Finds the Trainer that is calling a model, and joins its steps.

A Trainer tells its model nothing of itself, so it is looked for among the callers. Only that one
object is changed.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import transformers

from lossd._models.without_logits import ProvedHead
from lossd.client import Client
from lossd.transformers._loss import TokenLoss
from lossd.transformers._share import ScoredShare
from lossd.transformers._steps import HeadGradient, Lookahead


class Applied(Protocol):
    """What `apply` has given a model."""

    loss: TokenLoss
    head: ProvedHead
    head_gradient: HeadGradient
    share: ScoredShare

    def start(self, batch: Any) -> None:
        """Sets the teacher going on a batch that is to come."""


class Caller(NamedTuple):
    trainer: Any
    trains: bool
    wants_logits: bool
    """For compute_metrics or for predict()."""


def calling_trainer() -> Caller | None:
    kind = getattr(sys.modules.get("transformers.trainer"), "Trainer", ())
    frame = inspect.currentframe()
    while frame is not None:
        # A callback runs in the last of these, between two steps.
        if frame.f_code.co_name in ("training_step", "prediction_step", "_inner_training_loop"):
            given = frame.f_locals
            if isinstance(given.get("self"), kind):
                trains = frame.f_code.co_name == "training_step"
                return Caller(given["self"], trains, not given.get("prediction_loss_only", True))
        frame = frame.f_back
    return None


class _StepHooks(transformers.TrainerCallback):
    def __init__(self, trainer: Any, applied_to: Callable[[Any], Applied | None]) -> None:
        self._trainer, self._applied_to, self._lookahead = trainer, applied_to, Lookahead()
        self._training_step, self._get_batches = trainer.training_step, trainer.get_batch_samples
        trainer.training_step, trainer.get_batch_samples = self.training_step, self.get_batches

    def training_step(self, *arguments: Any, **keywords: Any) -> Any:
        applied = self._applied_to(self._trainer.model)
        # In process a sum would only cost memory.
        if applied is None or not isinstance(applied.loss.route, Client):
            return self._training_step(*arguments, **keywords)
        with applied.head_gradient.training_step(self._trainer, applied.head.transform):
            return self._training_step(*arguments, **keywords)

    def get_batches(self, epoch: Iterator[Any], *arguments: Any, **keywords: Any) -> Any:
        applied = self._applied_to(self._trainer.model)
        if applied is not None and applied.loss.teacher is not None:
            epoch = self._lookahead.over(self._trainer, epoch, applied.start)
        return self._get_batches(epoch, *arguments, **keywords)

    def on_train_end(self, *_: object, **__: object) -> None:
        self._lookahead = Lookahead()
        if (applied := self._applied_to(self._trainer.model)) is not None:
            applied.head_gradient.close()

    on_train_begin = on_train_end


class _LogWithShare:
    def __init__(self, trainer: Any, applied_to: Callable[[Any], Applied | None]) -> None:
        self._trainer, self._applied_to, self._log = trainer, applied_to, trainer.log

    def __call__(self, logs: dict[str, float], *arguments: Any, **keywords: Any) -> Any:
        if (applied := self._applied_to(self._trainer.model)) is not None:
            applied.share.add_to(logs)
        return self._log(logs, *arguments, **keywords)


def log_share(trainer: Any, applied_to: Callable[[Any], Applied | None]) -> None:
    """From now on its logs have the share of rows that were scored across tokenizers."""
    if not isinstance(trainer.log, _LogWithShare):
        trainer.log = _LogWithShare(trainer, applied_to)


def join(trainer: Any, applied_to: Callable[[Any], Applied | None]) -> bool:
    """From its next micro-batch on. False if it has been joined already."""
    if any(isinstance(each, _StepHooks) for each in trainer.callback_handler.callbacks):
        return False
    trainer.add_callback(_StepHooks(trainer, applied_to))
    return True
