"""Reaches a model inside its wrappers, and the parts inside it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from lossd.errors import InvalidArgument

# Where DDP and DeepSpeed, torch.compile, FSDP version 1 and checkpointing keep what they wrap.
_WRAPPED = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


@contextlib.contextmanager
def replaced(attributes: dict[str, Any], **values: object) -> Iterator[None]:
    """Gives one object's attributes other values for the length of a block."""
    before = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            del attributes[name]
        attributes.update(before)


def without_runtime(module: Any) -> Any:
    """Without the wrappers that change how it runs, and not what it computes."""
    while list(children := getattr(module, "_modules", {})) in ([name] for name in _WRAPPED):
        (module,) = children.values()
    return module


def forward_place(module: Any) -> str:
    """The attribute that has its `forward`, which accelerate's hooks move in order to wrap it."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def is_class_forward(module: Any, forward: object) -> bool:
    """None stands for that too: the instance then has no `forward` of its own."""
    return forward is None or getattr(forward, "__func__", None) is type(module).forward


def is_peft(model: Any) -> bool:
    return hasattr(type(model), "get_base_model")


def unwrapped(model: Any) -> Any:
    """The transformers model itself. PEFT's adapters stay in its layers."""
    model = without_runtime(model)
    return unwrapped(model.get_base_model()) if is_peft(model) else model


def module_name(model: torch.nn.Module, module: torch.nn.Module) -> str:
    return next(str(name) for name, each in model.named_modules() if each is module)


def output_layer(model: Any) -> Any:
    """The module that the model calls for its logits."""
    layer = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    if layer is None:
        raise InvalidArgument(
            f"{type(model).__name__} has no language-model head; load it with AutoModelForCausalLM"
        )
    return layer
