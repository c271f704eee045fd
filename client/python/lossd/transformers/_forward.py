"""The `forward` of a model whose loss is lossd's."""

import inspect
from typing import Any

import torch

from lossd._base.checks import TOP_K
from lossd._models.head_call import Tensors
from lossd._models.own_loss import own_loss_of
from lossd._models.without_logits import ProvedHead, WithoutLogits, lock_of
from lossd.errors import InvalidArgument
from lossd.torch.functional import loss_alone
from lossd.transformers._loss import TokenLoss
from lossd.transformers._placement import PlacedForward, instances_forward, placed_in
from lossd.transformers._share import ScoredShare
from lossd.transformers._steps import HeadGradient
from lossd.transformers._trainer import Caller, calling_trainer, join, log_share

_FOR_THE_LOSS = ("labels", "shift_labels", "num_items_in_batch", "ignore_index", *TOP_K)


def applied_to(model: Any) -> "Forward | None":
    found: Forward | None = placed_in(model)
    return found


class Forward(PlacedForward):
    def __init__(self, model: Any, loss: TokenLoss) -> None:
        """Of an unwrapped model, which is left as it was if it is refused."""
        self._prove(model)
        self.head_gradient = HeadGradient()
        self._replicas_caller: Caller | None = None
        self.use(loss)
        super().__init__(model)
        parameters = inspect.signature(self.own).parameters
        self._names = [name for name, it in parameters.items() if it.kind < it.VAR_POSITIONAL]
        self._before_labels = self._names.index("labels") if "labels" in self._names else 1 << 30

    def use(self, loss: TokenLoss) -> None:
        self.head_gradient.close()
        self.loss, self.is_as_its_own = loss, loss.is_plain
        self.added_keywords, self.share = loss.keywords, ScoredShare()

    def start(self, batch: Any) -> None:
        self.loss.start(batch, self._own_loss.shifts)

    def replica(self) -> "Forward":
        other = super().replica()
        other._replicas_caller = self._meet_caller()
        return other

    def run(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if len(arguments) <= self._before_labels and keywords.get("labels") is None:
            if self._model.training and torch.is_grad_enabled() and not self.is_as_its_own:
                self._refuse_loss_from_logits()
            return self.call_own(*arguments, **keywords)
        inputs = dict(zip(self._names, arguments, strict=False)) | keywords
        skip_logits = inputs.pop("skip_logits", None)
        if inputs["labels"] is None:
            return self.call_own(**inputs)
        wants_logits = self._caller_wants_logits() if skip_logits is None else not skip_logits
        if wants_logits and self.is_as_its_own:
            return self.call_own(**inputs)

        as_dict = inputs.get("return_dict")
        as_dict = self._model.config.return_dict if as_dict is None else as_dict
        inputs |= {} if as_dict else {"return_dict": True}
        stand_in, given = self._prepare(inputs)
        with stand_in:
            output = self.call_own(**given)
        self._refuse_moved_outputs(output, inputs, given)
        logits = None
        if wants_logits:
            withheld = (*_FOR_THE_LOSS, *self.added_keywords)
            kept = {name: it for name, it in inputs.items() if name not in withheld}
            logits = self.call_own(**kept).logits
        output = self._finish(output, stand_in.scored[0], logits)
        return output if as_dict else output.to_tuple()

    def _prove(self, model: Any) -> None:
        head = ProvedHead.of(model)
        self._own_loss = own_loss_of(model, head.transform, instances_forward(model))
        self.head = head

    def _meet_caller(self) -> Caller | None:
        if self._replicas_caller is not None:
            return self._replicas_caller
        caller = calling_trainer()
        if caller is not None and self.loss.pair is not None:
            log_share(caller.trainer, applied_to)
        is_new = caller is None or (caller.trains and join(caller.trainer, applied_to))
        if is_new and torch.is_grad_enabled():
            self.head_gradient.close()  # That of a Trainer that was interrupted.
        return caller

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _caller_wants_logits(self) -> bool:
        caller = self._meet_caller()
        return caller is not None and caller.wants_logits

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _prepare(self, inputs: dict[str, Any]) -> tuple[WithoutLogits, dict[str, Any]]:
        with lock_of(self._model):
            if not self.head.holds_for(self._model):
                self._prove(self._model)
        loss, replaceable = self.loss, self._own_loss.replaceable
        given, targets = loss.prepare(inputs, self._own_loss.shifts)
        self.share.count([targets], self._model.training)
        targets["denominator"] = inputs.get("num_items_in_batch")

        def score(student: dict[str, Any]) -> Tensors:
            return (loss_alone(loss.objective, **student, **targets),)

        if not replaceable:
            given = {name: it for name, it in given.items() if name not in _FOR_THE_LOSS}
        if "skip_logits" in self._names:  # Liger-Kernel's forward, which then calls the head.
            given["skip_logits"] = False
        return WithoutLogits(self._model, self.head, score, as_loss=replaceable), given

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _finish(self, output: Any, loss: torch.Tensor, logits: torch.Tensor | None) -> Any:
        if self._own_loss.replaceable:
            loss = output.loss
        elif getattr(output, "aux_loss", None) is not None:
            raise InvalidArgument(
                f"lossd cannot tell how {type(self._model).__name__} adds its auxiliary loss"
            )
        return type(output)(**{**output, "loss": loss, "logits": logits})

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _refuse_moved_outputs(self, output: Any, *inputs: dict[str, Any]) -> None:
        asked: Any
        asked, given = (it.get("attention_mask") for it in inputs)
        for name in ("hidden_states", "attentions"):
            if output.get(name) and given is not asked and not asked.equal(given):
                raise InvalidArgument(
                    f"with a teacher, output_{name} needs a batch that is padded on the right"
                )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _refuse_loss_from_logits(self) -> None:
        trainer = getattr(self._replicas_caller or calling_trainer(), "trainer", None)
        if trainer is not None and (trainer.label_smoother or trainer.compute_loss_func):
            raise InvalidArgument(
                "label_smoothing_factor and compute_loss_func cannot be used with a teacher or an "
                "objective: the Trainer then withholds the labels, and makes a loss of its own"
            )
