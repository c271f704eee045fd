"""Calls a model's head, with a loss in place of its logits.

FSDP, DeepSpeed and accelerate gather a module's weights in hooks around its `forward`, and reduce
their gradients in hooks on what that returns. So the loss runs as that `forward`.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch

from lossd._models.linear import active_copy, is_lora
from lossd._models.parts import forward_place, replaced, without_runtime
from lossd._models.stand_in import is_runtime_hook
from lossd._models.transform import Transform
from lossd.errors import InvalidArgument
from lossd.torch._shards import is_sharded, whole

_COLUMN_MULTIPLE = 16  # Adapters' columns are padded to this, which the fastest kernels need.

Tensors: TypeAlias = tuple[torch.Tensor, ...]
Score: TypeAlias = Callable[[dict[str, Any]], Tensors]
"""Takes the keywords of lossd.torch.fused_loss that describe the student, and computes the loss.
It must return every result that will be differentiated."""


class _Adapter(NamedTuple):
    """Adds hidden weight^T + bias to the logits."""

    hidden: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None


def _call_with_forward(
    layer: Any, forward: Callable[[torch.Tensor], Tensors], hidden: torch.Tensor
) -> Tensors:
    module = without_runtime(layer)
    with replaced(vars(module), **{forward_place(module): forward}):
        tensors: Tensors = layer(hidden)
        return tensors


def _keywords(
    linear: Any, hidden: torch.Tensor, adapters: list[_Adapter], transform: Transform
) -> dict[str, Any]:
    weight, bias, base = linear.weight, linear.bias, None
    if not is_sharded(weight) and not torch.is_autocast_enabled(hidden.device.type):
        hidden = hidden.to(weight.dtype)
    for own in (it.bias for it in adapters if it.bias is not None):
        bias = own if bias is None else whole(bias) + own
    weight, bias = transform.apply(weight, bias)
    if adapters:
        padding = (0, -sum(it.hidden.shape[-1] for it in adapters) % _COLUMN_MULTIPLE)
        states = [hidden, *(it.hidden.to(hidden.dtype) for it in adapters)]
        hidden = torch.nn.functional.pad(torch.cat(states, -1), padding)
        added = torch.cat([whole(it.weight)[: transform.vocab] for it in adapters], 1)
        added = torch.nn.functional.pad(added, padding)
        if weight.requires_grad:
            weight = torch.cat([whole(weight), added.to(weight.dtype)], 1)
        else:
            base, weight = weight, added
    return dict(
        hidden=hidden,
        weight=weight,
        bias=bias,
        base_weight=base,
        logit_scale=transform.logit_scale,
        softcap=transform.softcap,
    )


def _score_through(
    layer: Any, hidden: torch.Tensor, adapters: list[_Adapter], transform: Transform, score: Score
) -> Tensors:
    module = without_runtime(layer)

    def adapted(hidden: torch.Tensor, names: list[str], found: list[_Adapter]) -> Tensors:
        if not names:
            return _score_through(module.base_layer, hidden, found, transform, score)
        name, scaling = names[0], module.scaling[names[0]]
        down, up = module.lora_A[name], module.lora_B[name]

        def forward(low: torch.Tensor) -> Tensors:
            bias = None if up.bias is None else whole(up.bias) * scaling
            return adapted(hidden, names[1:], [*found, _Adapter(low * scaling, up.weight, bias)])

        given = module._cast_input_dtype(hidden, down.weight.dtype)
        return _call_with_forward(up, forward, down(module.lora_dropout[name](given)))

    def forward(hidden: torch.Tensor, adapter_names: object = None) -> Tensors:
        if adapter_names is not None:
            raise InvalidArgument("adapter_names cannot be used with labels and an adapted head")
        if (copy := active_copy(module)) is not module:
            return _score_through(copy, hidden, adapters, transform, score)
        if not is_lora(module):
            return score(_keywords(module, hidden, adapters, transform))
        if module.disable_adapters and module.merged:
            module.unmerge()
        idle = module.disable_adapters or module.merged
        names = [] if idle else [it for it in module.active_adapters if it in module.lora_A]
        return adapted(hidden, names, [])

    return _call_with_forward(layer, forward, hidden)


def call_head(
    layer: Any, hidden: torch.Tensor, logits: torch.Tensor, transform: Transform, score: Score
) -> Tensors:
    """The layer must have passed check_trainable_head.

    Hooks other than a runtime's are shown `logits`. What they return is dropped, because the
    transform already includes its effect.
    """

    def on_dummy_logits(hook: Callable[..., Any]) -> Callable[..., None]:
        def call(*arguments: Any) -> None:
            hook(*arguments[:-1], logits.clone())

        return call

    own = vars(without_runtime(layer))
    hooks = (
        (key, it if is_runtime_hook(it) else on_dummy_logits(it))
        for key, it in own["_forward_hooks"].items()
    )
    with replaced(own, _forward_hooks=OrderedDict(hooks)):
        return _score_through(layer, hidden, [], transform, score)
