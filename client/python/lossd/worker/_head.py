"""A transformers model's last layer, in the terms of lossd's losses."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from lossd import Client, Head, InvalidArgument, Norm
from lossd._models import parts
from lossd._models.linear import linear_layer, refuse_quantised
from lossd._models.transform import Transform, transform_of
from lossd.worker._pretrained import skeleton

_GAIN = 256  # Keeps the rounding of a bias out of the weight that is read beside it.
_COLUMNS_AT_ONCE = 256


@dataclass(frozen=True)
class ModelHead:
    """A model's last layer. Its logits are softcap(logit_scale * (norm(x) weight^T + bias))."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    logit_scale: float
    softcap: float | None
    norm: Norm | None = None

    @staticmethod
    def of(
        transform: Transform,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        norm: Norm | None = None,
    ) -> "ModelHead":
        weight, bias = transform.apply(weight, bias)
        return ModelHead(weight, bias, transform.logit_scale, transform.softcap, norm)

    def put(
        self,
        client: Client,
        name: str,
        *,
        keep: bool = False,
        progress: Callable[[int], object] | None = None,
    ) -> Head:
        """Client.put_head, with this head."""
        fields = (self.weight, self.bias, self.logit_scale, self.softcap)
        return client.put_head(name, *fields, norm=self.norm, keep=keep, progress=progress)


def head_of(model: Any) -> ModelHead:
    """What a loss needs to form the model's own logits from its last hidden states.

    Gradients reach the model's parameters through it. The model may be wrapped or sharded.

    Call it for each loss, because a weight that is cut or a bias that is masked is derived from the
    parameters.

    Configs do not say what a model does around its head. So lossd runs the model's own `forward` on
    the host, with chosen numbers in place of its backbone and head. That reads no weight, but hooks
    on the model and its head do run. A model may do these things, and any other is refused by name:

    - It scales its logits or last hidden states, as Cohere, Granite and Inkling do.
    - It bounds its logits with tanh, as Gemma 2 and RecurrentGemma do.
    - It masks some tokens, as Chameleon does. The bias is -inf there.
    - It cuts off its head's last rows, as Inkling does.
    """
    layer = linear_layer(model)
    return ModelHead.of(transform_of(model), layer.weight, layer.bias)


def scale_and_softcap(model: Any) -> tuple[float, float | None]:
    """The logit_scale and softcap of a model, or of the one that a transformers config describes.

    Raises InvalidArgument unless they, with its head's weight and bias, give its logits.
    """
    if not isinstance(model, torch.nn.Module):
        model = skeleton(model)
    transform = transform_of(model)
    linear_layer(model)
    if transform.masked or transform.vocab is not None:
        raise InvalidArgument(
            f"{type(parts.unwrapped(model)).__name__} also removes some tokens from its logits; "
            "take the weight, bias, scale and softcap from lossd.worker.head_of(model)"
        )
    return transform.logit_scale, transform.softcap


def _merged(layer: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The weight and bias of a layer with adapters, read off its answers to unit vectors."""
    like = layer.weight
    units = _GAIN * torch.eye(like.shape[1], dtype=like.dtype, device=like.device)
    bias, weight = layer(0 * units[None, :1])[0, 0], torch.empty_like(like)
    pieces = (units.split(_COLUMNS_AT_ONCE), weight.split(_COLUMNS_AT_ONCE, 1))
    for some, columns in zip(*pieces, strict=True):
        columns.copy_(((layer(some[None])[0].float() - bias) / _GAIN).T)
    return weight, bias if bias.any() else None


@torch.no_grad()
def teachers_head(model: Any, transform: Transform) -> ModelHead:
    """Shares the model's memory, unless adapters have to be merged into it."""
    model = parts.unwrapped(model)
    layer = parts.output_layer(model)
    name = f"{parts.module_name(model, layer)}.weight"
    if type(layer).__module__.startswith("peft."):
        refuse_quantised(name, layer.weight)
        return ModelHead.of(transform, *_merged(layer))
    layer = linear_layer(model)
    refuse_quantised(name, layer.weight)
    bias = None if layer.bias is None else layer.bias.detach()
    return ModelHead.of(transform, layer.weight.detach(), bias)
