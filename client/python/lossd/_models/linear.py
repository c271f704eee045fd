"""A head's weight and bias, where they are all that it has."""

import contextlib
from typing import Any, NoReturn

import torch

from lossd._models.parts import (
    forward_place,
    is_class_forward,
    module_name,
    output_layer,
    unwrapped,
    without_runtime,
)
from lossd._models.stand_in import copy_without_tensors
from lossd.errors import InvalidArgument

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def active_copy(layer: Any) -> Any:
    """Of PEFT's trained copies of a layer and its original, the one that runs now."""
    if not hasattr(type(layer), "enable_adapters") or not hasattr(layer, "modules_to_save"):
        return layer
    copies = [name for name in layer.active_adapters if name in layer.modules_to_save]
    if layer.disable_adapters or not copies:
        return layer.original_module
    return layer.modules_to_save[copies[0]]


def _is_patched(layer: Any) -> bool:
    """Whether this one layer has been given another forward, but by accelerate or TRL's cast."""
    forward = vars(layer).get(forward_place(layer))
    if is_class_forward(layer, forward):
        return False
    return not str(getattr(forward, "__module__", "")).startswith("trl.")


def _is_linear(layer: Any) -> bool:
    """A subclass may have a forward of its own only to choose dtypes. A small copy shows that."""
    if _is_patched(layer):
        return False
    if not isinstance(layer, torch.nn.Linear) or type(layer).forward is torch.nn.Linear.forward:
        return isinstance(layer, torch.nn.Linear)
    generator = torch.Generator().manual_seed(0)
    states, weight = torch.randn(2, 8, 8, generator=generator, device="cpu")
    states, bias = states * 4.0 ** torch.arange(8, device="cpu")[:, None], weight[0]
    small = copy_without_tensors(layer)
    vars(small).update(weight=weight.clone(), bias=None if layer.bias is None else bias)
    with contextlib.suppress(Exception), torch.no_grad(), torch.autocast("cpu", enabled=False):
        expected = torch.nn.functional.linear(states, weight, small.bias)
        errors = (small.forward(states[None])[0] - expected).norm(dim=1) / expected.norm(dim=1)
        return bool(errors.max() <= 1e-5)
    return False


def is_lora(layer: Any) -> bool:
    """PEFT's adapter around a linear layer."""
    kinds = ((kind.__module__, kind.__name__) for kind in type(layer).__mro__)
    return ("peft.tuners.lora.layer", "Linear") in kinds


def _refuse(model: Any, layer: Any, needs: str) -> NoReturn:
    kind = f"{type(layer).__module__}.{type(layer).__name__}"
    raise InvalidArgument(
        f"the head of {type(model).__name__}, {module_name(model, output_layer(model))}, is a "
        f"{kind}; lossd needs a plain torch.nn.Linear, which is not quantised or patched, and "
        f"{needs}"
    )


def linear_layer(model: Any) -> torch.nn.Linear:
    """The layer whose weight and bias are all of the head's parameters."""
    model = unwrapped(model)
    layer: torch.nn.Linear = active_copy(without_runtime(output_layer(model)))
    if not _is_linear(layer):
        _refuse(model, layer, "has no adapter")
    return layer


def check_trainable_head(model: Any) -> None:
    """Of an unwrapped model. Its head must be a linear layer, with LoRA or without."""
    layer = without_runtime(active_copy(without_runtime(output_layer(model))))
    if is_lora(layer) and not layer.lora_variant:
        layer = without_runtime(layer.base_layer)
    if not _is_linear(layer):
        _refuse(model, layer, "has no adapter but plain LoRA")


def refuse_quantised(name: str, weight: torch.Tensor) -> None:
    if weight.dtype not in _DTYPES or type(weight) not in (torch.Tensor, torch.nn.Parameter):
        raise InvalidArgument(
            f"the head, {name}, is quantised or otherwise not a plain tensor ({weight.dtype}); "
            "lossd needs it in bfloat16, float16 or float32"
        )
