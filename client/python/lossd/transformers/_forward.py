"""The `forward` of a model whose loss is lossd's."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch

from lossd._base.checks import TOP_K
from lossd._models.head_call import Tensors
from lossd._models.own_loss import own_loss_of
from lossd._models.parts import unwrapped
from lossd._models.transform import head_shape
from lossd._models.without_logits import ProvedHead, WithoutLogits
from lossd.errors import InvalidArgument
from lossd.objectives import CrossEntropy
from lossd.torch.functional import loss_alone
from lossd.transformers._loss import TokenLoss
from lossd.transformers._steps import HeadGradient
from lossd.transformers._trainer import calling_trainer, join

_ATTRIBUTE = "_lossd_forward"  # accelerate and others wrap `forward` itself.
_FOR_THE_LOSS = ("labels", "shift_labels", "num_items_in_batch", "ignore_index", *TOP_K)


def applied_to(model: Any) -> "Forward | None":
    found: Forward | None = vars(unwrapped(model)).get(_ATTRIBUTE)
    return found


class Forward:
    """An object, and not a closure or a method, so that the model copies and pickles with it."""

    def __init__(self, model: Any, loss: TokenLoss) -> None:
        """Of an unwrapped model, which is left as it was if it is refused."""
        self.loss, self.head_gradient = loss, HeadGradient()
        self._model = model
        self._prove()
        self._earlier = vars(model).get("forward")
        parameters = inspect.signature(self._own).parameters
        self._names = [name for name, it in parameters.items() if it.kind < it.VAR_POSITIONAL]
        self._before_labels = self._names.index("labels") if "labels" in self._names else 1 << 30
        self._needs_logits = 0
        self._install()
        if model.base_model is not model:
            model.base_model.register_forward_pre_hook(self._refuse_bypass)

    def _prove(self) -> None:
        head = ProvedHead.of(self._model)
        self.head, self._own_loss = head, own_loss_of(self._model, head.transform)

    def _install(self) -> None:
        own = {"forward": self, _ATTRIBUTE: self, "_replicate_for_data_parallel": self._replicate}
        vars(self._model).update(own)

    def _replicate(self) -> Any:
        replica = type(self._model)._replicate_for_data_parallel(self._model)
        other = copy.copy(self)
        other._model = replica
        other._install()
        return replica

    @property
    def _own(self) -> Any:
        return self._earlier or type(self._model).forward.__get__(self._model)

    @property
    def __signature__(self) -> inspect.Signature:
        """`generate` checks its keywords by it, and a Trainer keeps the columns that it names."""
        own = inspect.signature(self._own)
        added = [
            inspect.Parameter(it, inspect.Parameter.KEYWORD_ONLY, default=None) for it in TOP_K
        ]
        kept = [*own.parameters.values(), *(added if self.loss.distils else ())]
        return own.replace(parameters=sorted(kept, key=lambda it: it.kind))

    @property
    def __func__(self) -> Callable[..., Any]:
        """As a method has. accelerate wraps and unwraps this, and binds it to the model again."""

        def forward(model: Any, /, *arguments: Any, **keywords: Any) -> Any:
            return vars(model)[_ATTRIBUTE](*arguments, **keywords)

        own = self.__signature__
        first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        vars(forward)["__signature__"] = own.replace(parameters=[first, *own.parameters.values()])
        return forward

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) <= self._before_labels and keywords.get("labels") is None:
            if self._model.training and torch.is_grad_enabled() and self.loss.distils:
                self._refuse_loss_from_logits()
            return self._own(*arguments, **keywords)
        inputs = dict(zip(self._names, arguments, strict=False)) | keywords
        skip_logits = inputs.pop("skip_logits", None)
        if inputs["labels"] is None:
            return self._own(**inputs)
        wants_logits = self._meet_caller() if skip_logits is None else not skip_logits
        if wants_logits and self.loss.objective == CrossEntropy():
            return self._with_own_loss(inputs)

        as_dict = inputs.get("return_dict")
        as_dict = self._model.config.return_dict if as_dict is None else as_dict
        inputs |= {} if as_dict else {"return_dict": True}
        stand_in, given = self._prepare(inputs)
        with stand_in:
            output = self._own(**given)
        logits = None
        if wants_logits:
            logits = self._own(
                **{n: it for n, it in inputs.items() if n not in _FOR_THE_LOSS}
            ).logits
        output = self._finish(output, stand_in.scored[0], logits)
        return output if as_dict else output.to_tuple()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _meet_caller(self) -> bool:
        """Whether it wants logits."""
        caller = calling_trainer()
        if caller is None or (caller.trains and join(caller.trainer, applied_to)):
            if torch.is_grad_enabled():
                self.head_gradient.close()  # That of a Trainer that was interrupted.
            return False
        return caller.wants_logits

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _prepare(self, inputs: dict[str, Any]) -> tuple[WithoutLogits, dict[str, Any]]:
        if head_shape(self._model) != self.head.shape:
            self._prove()
        loss, replaceable = self.loss, self._own_loss.replaceable
        given, targets = loss.prepare(inputs, self._own_loss.shifts)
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

    def _with_own_loss(self, inputs: dict[str, Any]) -> Any:
        self._needs_logits += 1
        try:
            return self._own(**inputs)
        finally:
            self._needs_logits -= 1

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _refuse_loss_from_logits(self) -> None:
        trainer = getattr(calling_trainer(), "trainer", None)
        if trainer is not None and (trainer.label_smoother or trainer.compute_loss_func):
            raise InvalidArgument(
                "label_smoothing_factor and compute_loss_func cannot be used to distil: the "
                "Trainer then withholds the labels, and makes a loss of its own"
            )

    def _refuse_bypass(self, *_: object) -> None:
        """A hook of the backbone. Another library may have replaced `forward` with a fused one."""
        if torch.compiler.is_compiling() or not torch.is_grad_enabled() or self._needs_logits:
            return
        frame = inspect.currentframe()
        frame = frame and frame.f_back
        while frame is not None and frame.f_globals.get("__name__", "").startswith("torch."):
            frame = frame.f_back
        given = {} if frame is None else frame.f_locals
        if given.get("self") is not self._model or given.get("labels") is None:
            return
        if not self.head.is_replaced_in(self._model):
            raise InvalidArgument(
                "another library computes this model's loss, and would go round lossd's. Under TRL "
                "use the trainers of lossd.trl; with Liger-Kernel, turn off its "
                "fused_linear_cross_entropy"
            )
