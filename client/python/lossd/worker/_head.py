"""Where a transformers model keeps its head, and what its config says of its logits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from lossd import Client, Head, InvalidArgument, Norm

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_FACTORS = ("lm_head_multiplier", "output_multiplier")
_SOFTCAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")


@dataclass(frozen=True)
class ModelHead:
    """A model's last layer. Its logits are softcap(logit_scale * (norm(x) weight^T + bias))."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    logit_scale: float
    softcap: float | None
    norm: Norm | None = None

    def put(
        self,
        client: Client,
        name: str,
        *,
        keep: bool = False,
        progress: Callable[[int], object] | None = None,
    ) -> Head:
        """Client.put_head, with this head."""
        parts = (self.weight, self.bias, self.logit_scale, self.softcap)
        return client.put_head(name, *parts, norm=self.norm, keep=keep, progress=progress)


def scale_and_softcap(config: Any) -> tuple[float, float | None]:
    """The logit_scale and softcap of the model that has this transformers config."""
    text = config.get_text_config(decoder=True)

    def first(*keys: str) -> float | None:
        return next((float(getattr(text, key)) for key in keys if getattr(text, key, None)), None)

    scale = first(*_FACTORS) or 1.0
    if text.model_type != "mpt":  # Its config has the key, and its code ignores it.
        scale *= first("logit_scale") or 1.0
    scaling = first("logits_scaling") or 1.0
    scale *= scaling if text.model_type.startswith("hyperclovax") else 1 / scaling
    return scale, first(*_SOFTCAPS)


def refuse_quantised(name: str, weight: torch.Tensor) -> None:
    if weight.dtype not in _DTYPES or type(weight) not in (torch.Tensor, torch.nn.Parameter):
        raise InvalidArgument(
            f"the head, {name}, is quantised or otherwise not a plain tensor ({weight.dtype}); "
            "lossd needs it in bfloat16, float16 or float32"
        )


def module_name(model: torch.nn.Module, module: torch.nn.Module) -> str:
    return next(str(name) for name, each in model.named_modules() if each is module)


def output_layer(model: Any) -> torch.nn.Linear:
    layer = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    if layer is None:
        raise InvalidArgument(
            f"{type(model).__name__} has no language-model head; load it with AutoModelForCausalLM"
        )
    name = module_name(model, layer)
    if not isinstance(layer, torch.nn.Linear):
        raise InvalidArgument(
            f"the head, {name}, is a {type(layer).__name__}: quantised, or with an adapter that "
            "is not merged; lossd needs a plain torch.nn.Linear"
        )
    refuse_quantised(f"{name}.weight", layer.weight)
    return layer


def backbone(model: Any) -> Any:
    """The module that turns token ids into last hidden states."""
    return model.model if model.base_model is model else model.base_model


def head_of(model: Any) -> ModelHead:
    layer = output_layer(model)
    bias = None if layer.bias is None else layer.bias.detach()
    return ModelHead(layer.weight.detach(), bias, *scale_and_softcap(model.config))
