"""What the trainers have in common: a client, and the head's gradient once for each step."""

import contextlib
import weakref
from typing import TYPE_CHECKING, Any

import torch

from lossd import Client, InvalidArgument, Teacher, tokenizer_fingerprint
from lossd._models import parts
from lossd._models.linear import linear_layer
from lossd._models.transform import Transform, transform_of
from lossd.client import default_client
from lossd.routes import Route, choose_route, uses_a_server
from lossd.torch import HeadAccumulator
from lossd.trl._fused_head import fused_heads_on

if TYPE_CHECKING:
    Base = Any
else:
    Base = object


def choose_client(client: Route | None, *teachers: object) -> Route:
    """As choose_route, for teachers that may also be names, which are a server's."""
    named = any(isinstance(each, str) for each in teachers)
    if client is None and named and not uses_a_server(None, teachers):
        return default_client()
    return choose_route(client, *teachers)


def find_teacher(route: Route, teacher: str | Teacher, tokenizer: Any) -> Teacher:
    """Refuses one with another tokenizer. A lossd.Teacher that has none is taken on trust."""
    if isinstance(teacher, str):
        return route.teacher(teacher, tokenizer)
    if teacher.info.tokenizer not in (b"", tokenizer_fingerprint(tokenizer)):
        raise InvalidArgument(
            f"the teacher {teacher.info.name!r} has another tokenizer than the trainer, so equal "
            "ids may not be equal tokens; give the trainer the teacher's"
        )
    return teacher


def refuse_options(args: Any, reason: str, *names: str) -> None:
    for name in names:
        if getattr(args, name, None):
            raise InvalidArgument(f"{name} cannot be used: {reason}")


def refuse_images(inputs: dict[str, Any]) -> None:
    """Refuses every tensor among these, unless it is all zeros, as the token types of text are."""
    for name, value in inputs.items():
        if isinstance(value, torch.Tensor) and value.any():
            raise InvalidArgument(f"{name} cannot be used: a teacher by name reads only token ids")


class RemoteHead(Base):  # type: ignore[misc]
    """Comes before a TRL trainer among a class's bases."""

    def __init__(
        self, client: Route, precision: str | None, *arguments: Any, **keywords: Any
    ) -> None:
        self.lossd_client, self.lossd_precision = client, precision
        self._head_gradient: HeadAccumulator | None = None
        self._transforms: weakref.WeakKeyDictionary[torch.nn.Module, Transform]
        self._transforms = weakref.WeakKeyDictionary()
        if isinstance(client, Client):
            client.server_info()  # Fails now if there is none, and not after the model has loaded.
        super().__init__(*arguments, **keywords)
        self._learn_transforms()

    def _learn_transforms(self, *others: Any) -> dict[torch.nn.Module, Transform]:
        """Of the models that the trainer runs. Refuses one whose logits lossd cannot form."""
        given = (self.model, getattr(self, "ref_model", None), *others)
        models = [it for it in map(parts.unwrapped, given) if hasattr(it, "base_model")]
        for model in models:
            if model not in self._transforms:
                linear_layer(model)
                self._transforms[model] = transform_of(model)
        return {model: self._transforms[model] for model in models}

    def _transform_of(self, model: Any) -> Transform:
        return self._learn_transforms(model)[parts.unwrapped(model)]

    def _fused_heads(self, model: Any) -> contextlib.AbstractContextManager[None]:
        return fused_heads_on(
            self.lossd_client, self.lossd_precision, self._learn_transforms(model)
        )

    def create_accelerator_and_postprocess(self) -> None:
        """The first step at which the launcher's settings are known."""
        super().create_accelerator_and_postprocess()
        if self.is_deepspeed_enabled:
            raise InvalidArgument("deepspeed cannot be used with lossd; use DDP or FSDP2")
        if self.is_fsdp_enabled and not self.accelerator.is_fsdp2:
            raise InvalidArgument("fsdp_version 1 cannot be used with lossd; use version 2")
        if self.args.optim in ("lomo", "adalomo") or self.args.optim.endswith("layerwise"):
            raise InvalidArgument(
                f"optim={self.args.optim.value!r} cannot be used with lossd: it updates weights "
                "during the backward pass, before the head's gradient has arrived"
            )

    def _inner_training_loop(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            return super()._inner_training_loop(*arguments, **keywords)
        finally:
            summed, self._head_gradient = self._head_gradient, None
            if summed is not None:
                summed.close()

    def training_step(self, model: torch.nn.Module, *arguments: Any, **keywords: Any) -> Any:
        if self._head_gradient is None:  # Only now has FSDP2 sharded the model.
            head, transform = linear_layer(model), self._transform_of(model)
            # Where a cut or a mask makes other tensors of them, autograd carries their gradients.
            as_they_are = transform.vocab is None and (head.bias is None or not transform.masked)
            if as_they_are and any(parameter.requires_grad for parameter in head.parameters()):
                self._head_gradient = HeadAccumulator(head)
        loss = super().training_step(model, *arguments, **keywords)
        if self._head_gradient is not None and self.accelerator.sync_gradients:
            self._head_gradient.flush()
        return loss
