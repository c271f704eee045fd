"""Runs a model's own `forward` on the host, with chosen outputs in place of its backbone and head.

What runs is a copy of the model's modules that has none of their tensors. So the model may be on
any device, sharded, or without weights, and nothing of it is read, gathered or changed.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from lossd._models.parts import output_layer, replaced, without_runtime

# The hooks of these gather, move and shard tensors. Any other hook may change the logits.
_RUNTIMES = ("torch", "accelerate", "deepspeed")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_HOOK_OPTIONS = ("_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs")


class Irreproducible(Exception):
    """The model does something that a head of lossd's cannot. The message says what."""


class _BackboneOutput(tuple[torch.Tensor]):
    """Has the last hidden states, and None for all else that a model may ask of it."""

    def __getattr__(self, name: str) -> torch.Tensor | None:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[0] if name == "last_hidden_state" else None


@dataclass(frozen=True)
class Trace:
    backbone: str
    """The name of the module that was asked for the hidden states."""
    head_input: torch.Tensor
    logits: torch.Tensor
    loss: torch.Tensor | None


def is_runtime_hook(hook: Any) -> bool:
    """Whether PyTorch, accelerate or DeepSpeed has registered it."""
    while isinstance(hook, functools.partial):
        hook = hook.func
    return str(getattr(hook, "__module__", "")).partition(".")[0] in _RUNTIMES


def copy_without_tensors(module: Any) -> Any:
    """With its class and plain attributes, but no tensors or children, in evaluation mode.

    A `forward` that was set on the instance is left out, since it is bound to the real module.
    """
    copy = object.__new__(type(module))
    own: dict[str, Any] = vars(torch.nn.Module()) | {"training": False, "_compiled_call_impl": None}
    kept = {
        name: value
        for name, value in vars(module).items()
        if name != "forward" and not isinstance(value, torch.Tensor | torch.nn.Module)
    }
    for name in _HOOKS:
        own[name].update(
            {key: hook for key, hook in kept[name].items() if not is_runtime_hook(hook)}
        )
    for name in _HOOK_OPTIONS:
        own[name].update(kept[name])
    vars(copy).update(kept | own)
    return copy


def _set_forward(forward: Callable[..., Any], copy: Any, *, hooks: bool = False) -> None:
    vars(copy)["forward"] = forward
    for name in () if hooks else _HOOKS:
        vars(copy)[name].clear()


class _Pass:
    def __init__(
        self, model: Any, hidden: torch.Tensor, projected: torch.Tensor, from_head: bool
    ) -> None:
        self._head = without_runtime(output_layer(model))
        self._embedding = without_runtime(model.get_input_embeddings())
        self._hidden, self._projected, self._from_head = hidden, projected, from_head
        self._ids = torch.arange(hidden[..., 0].numel(), device="cpu").view(hidden.shape[:2])
        self._backbones: list[str] = []
        self._head_inputs: list[torch.Tensor] = []
        self._real, self._model = model, self._copy(model, "")[0]

    def run(
        self,
        labels: torch.Tensor | None,
        forward: Callable[..., Any] | None,
        attributes: dict[str, Any],
    ) -> Trace:
        inputs: dict[str, Any] = {"input_ids": self._ids.clone(), "return_dict": True}
        if labels is not None:
            inputs["labels"] = labels.clone()
        if getattr(self._model.config.get_text_config(), "output_router_logits", False):
            inputs["output_router_logits"] = False  # The backbone's stand-in has none.
        if "skip_logits" in inspect.signature(forward or self._model.forward).parameters:
            inputs["skip_logits"] = False  # Liger-Kernel's forward, which then calls the head.
        vars(self._model).update(attributes)
        if forward is None:
            output = self._model(**inputs)
        else:
            _set_forward(forward, self._model, hooks=True)
            with (
                replaced(vars(self._real), **attributes, _modules=self._model._modules),
                torch.compiler.set_stance("force_eager"),
            ):
                output = self._model(**inputs)
        if len(self._backbones) != 1 or len(self._head_inputs) != 1:
            raise Irreproducible("it does not run its backbone once, and then its head once")
        loss = getattr(output, "loss", None)
        return Trace(self._backbones[0], self._head_inputs[0], output.logits, loss)

    def _copy(self, module: Any, name: str) -> tuple[Any, bool, bool]:
        """The copy, and whether it holds the head and the embedding."""
        module = without_runtime(module)
        copy = copy_without_tensors(module)
        if module is self._head:
            return self._as_head(copy), True, False
        has_head, has_embedding = False, module is self._embedding
        for key, child in module._modules.items():
            if child is not None:
                child, head, embedding = self._copy(child, f"{name}.{key}".lstrip("."))
                has_head, has_embedding = has_head or head, has_embedding or embedding
            copy._modules[key] = child

        if module is self._embedding:
            _set_forward(self._embed, copy)
        elif has_embedding and not has_head:
            _set_forward(functools.partial(self._run_backbone, name), copy)
        elif not has_head and any(each is not None for each in module._parameters.values()):
            _set_forward(functools.partial(self._run_layer, name), copy)
        return copy, has_head, has_embedding

    def _as_head(self, copy: Any) -> Any:
        """A model may ask for its weight's dtype or device. Any other use of it gives NaN."""
        shape = (self._projected.shape[-1], self._hidden.shape[-1])
        head = torch.nn.Module()
        vars(head).update(out_features=shape[0], in_features=shape[1])
        head.weight = torch.nn.Parameter(self._hidden.new_full((), torch.nan).expand(shape), False)
        vars(head).update({name: vars(copy)[name] for name in (*_HOOKS, *_HOOK_OPTIONS)})
        _set_forward(self._project, head, hooks=True)
        return head

    def _project(self, states: torch.Tensor) -> torch.Tensor:
        self._head_inputs.append(states)
        return self._projected.clone()

    def _embed(self, ids: torch.Tensor) -> torch.Tensor:
        return ids[..., None] + torch.ones_like(self._hidden)

    def _run_backbone(self, name: str, input_ids: Any = None, *_: object, **others: Any) -> Any:
        if self._from_head:
            same = True
        elif input_ids is None:
            same = torch.equal(others["inputs_embeds"], self._embed(self._ids))
        else:
            same = torch.equal(input_ids, self._ids)
        if not same:
            raise Irreproducible("it changes its tokens before its backbone reads them")
        self._backbones.append(name)
        return _BackboneOutput([self._hidden.clone()])

    def _run_layer(self, name: str, states: Any = None, *_: object, **__: object) -> Any:
        if self._head_inputs or not self._from_head:
            raise Irreproducible(f"its head is more than one linear layer ({name})")
        return states


@torch.no_grad()
def trace(
    model: Any,
    hidden: torch.Tensor,
    projected: torch.Tensor,
    *,
    from_head: bool = False,
    labels: torch.Tensor | None = None,
    loss_function: Callable[..., Any] | None = None,
    training: bool = False,
    forward: Callable[..., Any] | None = None,
) -> Trace:
    """As if the backbone gave `hidden`, [batch, length, hidden], and the head `projected`.

    With `from_head` the model may do anything before its head, and layers there are left out.
    `forward` runs in place of its class's. That is bound to the real model, which therefore has the
    copy's modules for the length of the call.
    """
    attributes: dict[str, Any] = {"training": training}
    if loss_function is not None:
        attributes["_loss_function"] = loss_function
    with torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.random.fork_rng([]):
        return _Pass(model, hidden, projected, from_head).run(labels, forward, attributes)
