"""Runs a model's own `forward`, in which its head gives a loss and no logits."""

import contextlib
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from lossd._models.head_call import Score, Tensors, call_head
from lossd._models.linear import check_trainable_head
from lossd._models.parts import module_name, output_layer, replaced, without_runtime
from lossd._models.stand_in import is_runtime_hook
from lossd._models.transform import Transform, head_shape, transform_of
from lossd.errors import InvalidArgument

_locks: weakref.WeakKeyDictionary[Any, threading.RLock] = weakref.WeakKeyDictionary()


def lock_of(model: Any) -> threading.RLock:
    """Held while its head is replaced."""
    return _locks.setdefault(model, threading.RLock())


def _premises(model: Any) -> list[object]:
    """What a proof rests on, and a user may change afterwards."""
    layer = without_runtime(output_layer(model))
    owners = (model, model.config, model.config.get_text_config())
    return [
        head_shape(model),
        vars(model).get("_loss_function"),
        [key for key, hook in layer._forward_hooks.items() if not is_runtime_hook(hook)],
        *({n: it for n, it in vars(each).items() if isinstance(it, float)} for each in owners),
    ]


@dataclass(frozen=True)
class ProvedHead:
    path: str
    """The head's name in the model."""
    shape: tuple[int, int]
    transform: Transform
    """From the head's input on."""
    premises: list[object]

    @staticmethod
    def of(model: Any) -> "ProvedHead":
        """Of an unwrapped model. Refuses by name one whose logits lossd cannot form."""
        transform = transform_of(model, from_head=True)
        check_trainable_head(model)
        path = module_name(model, output_layer(model))
        return ProvedHead(path, head_shape(model), transform, _premises(model))

    def holds_for(self, model: Any) -> bool:
        return self.premises == _premises(model)


class WithoutLogits:
    """Stands where the model's head is, for the length of a block and for this thread.

    In place of logits the model gets one row of zeros for each sequence. `scored` holds what
    `score` has returned. With `as_loss`, the model's loss_function returns the first of those.
    """

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __init__(self, model: Any, head: ProvedHead, score: Score, as_loss: bool = False) -> None:
        self.scored: Tensors = ()
        self._model, self._head, self._score, self._as_loss = model, head, score, as_loss
        self._layer: Any = None
        self._thread = threading.get_ident()
        self._undo = contextlib.ExitStack()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __enter__(self) -> "WithoutLogits":
        model = self._model
        with contextlib.ExitStack() as stack:
            stack.enter_context(lock_of(model))
            check_trainable_head(model)  # PEFT may have wrapped it since.
            parent, _, name = self._head.path.rpartition(".")
            siblings = model.get_submodule(parent)._modules
            self._layer = siblings[name]
            stack.enter_context(replaced(siblings, **{name: self}))
            if self._as_loss:
                loss = lambda *_, **__: self.scored[0].clone()  # noqa: E731
                stack.enter_context(replaced(vars(model), _loss_function=loss))
            self._undo = stack.pop_all()
        return self

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __exit__(self, kind: object, *_: object) -> None:
        self._undo.close()
        if kind is None and not self.scored:
            raise InvalidArgument(
                f"{type(self._model).__name__} did not call its head: another library has "
                "replaced its forward with one that goes round lossd's loss"
            )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, hidden: torch.Tensor) -> Any:
        if threading.get_ident() != self._thread:
            return self._layer(hidden)
        logits = hidden.new_zeros(len(hidden), 1, self._head.shape[0])
        self.scored = call_head(self._layer, hidden, logits, self._head.transform, self._score)
        return logits
