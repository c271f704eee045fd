"""Takes the place of one model's `forward`, among the other libraries that do so too."""

import copy
import inspect
import operator
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from lossd._models.parts import forward_place, is_class_forward, unwrapped
from lossd.errors import InvalidArgument

_Placed = TypeVar("_Placed", bound="PlacedForward")

_ATTRIBUTE = "_lossd_forward"  # Others wrap `forward` itself.
# Where accelerate keeps what its autocast has wrapped, to put it back later.
_UNDER_AUTOCAST = "_original_forward"


def placed_in(model: Any) -> Any:
    return vars(unwrapped(model)).get(_ATTRIBUTE)


def instances_forward(model: Any) -> Any:
    """The one that a PlacedForward calls, or would call, unless it is that of the model's class."""
    placed = placed_in(model)
    found = vars(model).get(forward_place(model)) if placed is None else placed.own
    return None if is_class_forward(model, found) else found


class _Wrapper:
    """A method around a PlacedForward, in a model's state. A copy of the model keeps the method.

    A pickle has only a method's name, and would load the `forward` of the model's class.
    """

    def __init__(self, method: types.MethodType, placed: "PlacedForward") -> None:
        self._method, self._placed = method, placed

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._method(*arguments, **keywords)

    def __deepcopy__(self, memo: dict[int, Any]) -> types.MethodType:
        return copy.deepcopy(self._method, memo)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self._placed,), 0)


class PlacedForward:
    """An object, and not a closure or a method, so that the model copies and pickles with it."""

    added_keywords: tuple[str, ...]
    is_as_its_own: bool
    """Whether the model would compute the same without it."""

    def __init__(self, model: Any) -> None:
        own = vars(model)
        self._model, self._running = model, 0
        place = forward_place(model)
        self._earlier, self._without_autocast = own.get(place), None
        if place == "forward" and _UNDER_AUTOCAST in own:
            self._without_autocast, own[_UNDER_AUTOCAST] = own[_UNDER_AUTOCAST], self
        self._install(place)
        if model.base_model is not model:
            model.base_model.register_forward_pre_hook(self._on_backbone)

    def run(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        raise NotImplementedError

    def replica(self: _Placed) -> _Placed:
        """nn.DataParallel calls this on its caller's thread, and the result on another."""
        return copy.copy(self)

    @property
    def own(self) -> Any:
        """The `forward` that the model would have without this."""
        self._follow_unwrapping()
        return self._earlier or type(self._model).forward.__get__(self._model)

    def call_own(self, /, *arguments: Any, **keywords: Any) -> Any:
        """Calls `own` without binding a method, which PyTorch 2.11 cannot compile."""
        self._follow_unwrapping()
        if self._earlier is not None:
            return self._earlier(*arguments, **keywords)
        return type(self._model).forward(self._model, *arguments, **keywords)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        self._running += 1
        try:
            return self.run(arguments, keywords)
        finally:
            self._running -= 1

    def __getstate__(self) -> dict[str, Any]:
        self._follow_unwrapping()
        return vars(self) | {"_running": 0}

    @property
    def __signature__(self) -> inspect.Signature:
        """`generate` checks its keywords by it, and a Trainer keeps the columns that it names."""
        own, kind = inspect.signature(self.own), inspect.Parameter.KEYWORD_ONLY
        added = (inspect.Parameter(it, kind, default=None) for it in self.added_keywords)
        kept = [*own.parameters.values(), *added]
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

    def _install(self, place: str) -> None:
        own = {place: self, _ATTRIBUTE: self, "_replicate_for_data_parallel": self._replicate}
        vars(self._model).update(own, __getstate__=self._models_state)

    def _models_state(self) -> dict[str, Any]:
        kind: Any = type(self._model)
        state: dict[str, Any] = kind.__getstate__(self._model)
        if isinstance(state.get("forward"), types.MethodType):
            return state | {"forward": _Wrapper(state["forward"], self)}
        return state

    def _follow_unwrapping(self) -> None:
        if self._without_autocast is not None and _UNDER_AUTOCAST not in vars(self._model):
            self._earlier, self._without_autocast = self._without_autocast, None

    def _replicate(self) -> Any:
        other = self.replica()
        other._model = type(self._model)._replicate_for_data_parallel(self._model)
        if getattr(other._earlier, "__self__", None) is self._model:
            other._earlier = other._earlier.__func__.__get__(other._model)
        other._install("forward")
        return other._model

    def _on_backbone(self, *_: object) -> None:
        # The check breaks a compiled graph, so it is made there only if the result is at stake.
        if not self._running and not (self.is_as_its_own and torch.compiler.is_compiling()):
            self._refuse_bypass()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _refuse_bypass(self) -> None:
        """Another library may have replaced `forward` with one that makes the loss itself."""
        frame = inspect.currentframe()
        while frame is not None:
            given = frame.f_locals if "labels" in frame.f_code.co_varnames else {}
            if given.get("self") is self._model and given.get("labels") is not None:
                raise InvalidArgument(
                    "another library computes this model's loss, and would go round lossd's. Under "
                    "TRL use the trainers of lossd.trl; with Liger-Kernel, turn off its "
                    "fused_linear_cross_entropy"
                )
            frame = frame.f_back
