"""Runs a whole teacher, to see that it is causal and that its states and head give its logits."""

import math
from typing import Any

import torch

from lossd._models import parts
from lossd._models.failures import summary
from lossd.errors import InvalidArgument
from lossd.torch._shards import is_sharded
from lossd.worker._backbone import Backbone
from lossd.worker._head import ModelHead

_TOKENS = 8
# The size of the logits at which they are compared. A softcap hardly bends small ones.
_LARGE_LOGIT = 256
_VOCAB_AT_ONCE = 8192


def bound_across_passes(dtype: torch.dtype) -> float:
    """Two passes may round differently, as when experts add up in any order."""
    return 5e-3 if dtype == torch.float32 else 1e-1


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    if actual.shape != expected.shape:
        return math.inf
    return float((actual.to(expected).float() - expected.float()).norm() / expected.float().norm())


def _project(hidden: torch.Tensor, head: ModelHead) -> torch.Tensor:
    """In float32, without a float32 copy of the whole head."""
    hidden = hidden.to(head.weight.device, torch.float32)
    return torch.cat([hidden @ part.float().T for part in head.weight.split(_VOCAB_AT_ONCE)], -1)


def logits_of(hidden: torch.Tensor, head: ModelHead) -> torch.Tensor:
    logits = head.logit_scale * (_project(hidden, head) + (0 if head.bias is None else head.bias))
    return logits if head.softcap is None else head.softcap * torch.tanh(logits / head.softcap)


def _own_logits(model: Any, tokens: torch.Tensor, gain: float) -> tuple[torch.Tensor, torch.Tensor]:
    """The model's logits if its head's input is multiplied by `gain`, and that input."""
    inputs, length = [], tokens.shape[1]

    def amplify(_: object, arguments: tuple[torch.Tensor, ...]) -> torch.Tensor:
        inputs.append(arguments[0].float())
        return arguments[0] * gain

    with parts.output_layer(parts.unwrapped(model)).register_forward_pre_hook(amplify):
        mask = {"attention_mask": torch.ones_like(tokens)} if parts.is_peft(model) else {}
        output = model(input_ids=tokens, use_cache=False, **mask)
    return output.logits[:, -length:], inputs[-1][:, -length:]


def _find_fault(model: Any, backbone: Backbone, head: ModelHead) -> str | None:
    exact = head.weight.dtype == torch.float32 and model.dtype == torch.float32
    across_passes = bound_across_passes(torch.float32 if exact else torch.bfloat16)
    within_a_pass = 1e-3 if exact else 1e-2

    length = min(_TOKENS, backbone.max_length or _TOKENS)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(max(1, backbone.input_vocab // 2), (2, length), generator=generator)
    tokens[1, : length // 2] = tokens[0, : length // 2]
    tokens = tokens.to(backbone.device)
    hidden = backbone(tokens).float()
    if not hidden.isfinite().all():
        return f"its hidden states are not finite in {model.dtype}"
    if not relative_error(*hidden[:, : length // 2]) <= across_passes:
        return "it is not causal: a token's state depends on the tokens after it"

    size = float(_project(hidden, head).square().mean().sqrt())
    limit = torch.finfo(head.weight.dtype).max / float(hidden.abs().max()) / 4
    gain = 2.0 ** math.floor(math.log2(min(_LARGE_LOGIT / size, limit)))
    own, given = _own_logits(model, tokens, gain)
    given *= float(hidden.norm()) / float(given.norm())  # Some apply their scale to the input.
    if not relative_error(given, hidden) <= across_passes:
        return "it changes its last hidden states before its head"
    expected = logits_of(gain * given, head)
    if own.shape == expected.shape:
        unmasked = ~expected[0, 0].isneginf()
        own, expected = own[..., unmasked.to(own.device)], expected[..., unmasked]
    if not (error := relative_error(own, expected)) <= within_a_pass:
        return (
            f"its head, with the logit scale {head.logit_scale:g} and softcap {head.softcap}, "
            f"does not reproduce its logits (relative error {error:.2g})"
        )
    return None


def refusal(model: Any, fault: str) -> InvalidArgument:
    return InvalidArgument(f"{type(parts.unwrapped(model)).__name__} cannot be a teacher: {fault}")


def check_weights(model: Any) -> None:
    for name, weight in model.named_parameters():
        if weight.is_meta:
            raise refusal(model, f"it does not fit its devices ({name} is offloaded)")
        if is_sharded(weight) or name.endswith("_flat_param"):
            raise refusal(model, f"it is sharded over ranks ({name}); serve a whole copy")


@torch.no_grad()
def check_model(model: Any, backbone: Backbone, head: ModelHead) -> None:
    """Runs a few tokens through it, twice."""
    try:
        fault = _find_fault(model, backbone, head)
    except Exception as error:
        raise refusal(model, f"it fails to run: {summary(error)}") from error
    if fault is not None:
        raise refusal(model, fault)
