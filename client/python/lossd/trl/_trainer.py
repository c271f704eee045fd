"""What the trainers have in common: a client, and the head's gradient once for each step."""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from lossd import Client, InvalidArgument
from lossd._models.parts import replaced, unwrapped
from lossd._models.without_logits import ProvedHead
from lossd.routes import Route
from lossd.transformers._loss import TokenLoss
from lossd.transformers._share import ScoredShare
from lossd.transformers._steps import HeadGradient
from lossd.trl._fused_head import FusedHead, Scoring

if TYPE_CHECKING:
    Base = Any
else:
    Base = object


def refuse_options(args: Any, reason: str, *names: str) -> None:
    for name in names:
        if getattr(args, name, None):
            raise InvalidArgument(f"{name} cannot be used: {reason}")


class TrainerMixin(Base):  # type: ignore[misc]
    """Comes before a TRL trainer among a class's bases."""

    def __init__(
        self, client: Route, precision: str | None, *arguments: Any, **keywords: Any
    ) -> None:
        self.lossd_client, self.lossd_precision = client, precision
        self._head_gradient, self._share = HeadGradient(), ScoredShare()
        self._heads: weakref.WeakKeyDictionary[torch.nn.Module, ProvedHead]
        self._heads = weakref.WeakKeyDictionary()
        if isinstance(client, Client):
            client.server_info()  # Fails now if there is none, and not after the model has loaded.
        super().__init__(*arguments, **keywords)
        for model in self._models():
            self._head_of(model)

    def _models(self, *others: Any) -> set[Any]:
        """Those that the trainer runs itself, unwrapped."""
        given = (self.model, getattr(self, "ref_model", None), *others)
        return {it for it in map(unwrapped, given) if hasattr(it, "base_model")}

    def _head_of(self, model: Any) -> ProvedHead:
        """Refuses a model whose logits lossd cannot form."""
        model = unwrapped(model)
        if model not in self._heads or not self._heads[model].holds_for(model):
            self._heads[model] = ProvedHead.of(model)
        return self._heads[model]

    def _scoring(self) -> Scoring:
        return Scoring(TokenLoss(None, None, self.lossd_client, self.lossd_precision, False))

    @contextlib.contextmanager
    def _fused_heads(self, model: Any) -> Iterator[None]:
        """Within the block, lossd computes the fused heads of this trainer's models."""
        with contextlib.ExitStack() as stack:
            for each in self._models(model):
                scoring = self._scoring()
                if each is not unwrapped(self.model):
                    scoring = dataclasses.replace(scoring, with_squares=False)
                forward = FusedHead(each, self._head_of(each), scoring)
                stack.enter_context(replaced(vars(each), forward=forward))
            yield

    def _inner_training_loop(self, *arguments: Any, **keywords: Any) -> Any:
        with contextlib.closing(self._head_gradient):
            return super()._inner_training_loop(*arguments, **keywords)

    def log(self, logs: dict[str, float], *arguments: Any, **keywords: Any) -> None:
        self._share.add_to(logs)
        super().log(logs, *arguments, **keywords)

    def training_step(self, model: torch.nn.Module, *arguments: Any, **keywords: Any) -> Any:
        with self._head_gradient.training_step(self, self._head_of(model).transform):
            return super().training_step(model, *arguments, **keywords)
