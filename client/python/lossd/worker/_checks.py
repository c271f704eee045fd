"""Refuses a model whose logits a server could not reproduce from its hidden states."""

import math
from typing import Any

import torch

from lossd.errors import InvalidArgument
from lossd.worker._head import ModelHead, backbone, output_layer
from lossd.worker._pretrained import summary

_TOKENS = 8
# The size of the logits at which they are compared. A softcap hardly bends small ones.
_LARGE_LOGIT = 256
_VOCAB_AT_ONCE = 8192


def _error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    if actual.shape != expected.shape:
        return math.inf
    return float((actual.to(expected).float() - expected.float()).norm() / expected.float().norm())


def _project(hidden: torch.Tensor, head: ModelHead) -> torch.Tensor:
    """In float32, without a float32 copy of the whole head."""
    hidden = hidden.to(head.weight.device, torch.float32)
    return torch.cat([hidden @ part.float().T for part in head.weight.split(_VOCAB_AT_ONCE)], -1)


def _logits(hidden: torch.Tensor, head: ModelHead) -> torch.Tensor:
    logits = head.logit_scale * (_project(hidden, head) + (0 if head.bias is None else head.bias))
    return logits if head.softcap is None else head.softcap * torch.tanh(logits / head.softcap)


def _own_logits(model: Any, tokens: torch.Tensor, gain: float) -> tuple[torch.Tensor, torch.Tensor]:
    """The model's logits if its head's input is multiplied by `gain`, and that input."""
    inputs = []

    def amplify(_: object, arguments: tuple[torch.Tensor, ...]) -> torch.Tensor:
        inputs.append(arguments[0].float())
        return arguments[0] * gain

    with output_layer(model).register_forward_pre_hook(amplify):
        return model(input_ids=tokens, use_cache=False).logits, inputs[0]


def _find_fault(model: Any, head: ModelHead) -> str | None:
    # Two passes through a deep model may round differently, as when experts add up in any order.
    exact = head.weight.dtype == torch.float32 and model.dtype == torch.float32
    across_passes, within_a_pass = (5e-3, 1e-3) if exact else (1e-1, 1e-2)

    embedding = model.get_input_embeddings().weight
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(max(1, len(embedding) // 2), (2, _TOKENS), generator=generator)
    tokens[1, : _TOKENS // 2] = tokens[0, : _TOKENS // 2]
    tokens = tokens.to(embedding.device)
    hidden = backbone(model)(input_ids=tokens, use_cache=False).last_hidden_state.float()
    if not hidden.isfinite().all():
        return f"its hidden states are not finite in {model.dtype}"
    if not _error(*hidden[:, : _TOKENS // 2]) <= across_passes:
        return "it is not causal: a token's state depends on the tokens after it"

    size = float(_project(hidden, head).square().mean().sqrt())
    limit = torch.finfo(head.weight.dtype).max / float(hidden.abs().max()) / 4
    gain = 2.0 ** math.floor(math.log2(min(_LARGE_LOGIT / size, limit)))
    own, given = _own_logits(model, tokens, gain)
    given *= float(hidden.norm()) / float(given.norm())  # Some apply their scale to the input.
    if not _error(given, hidden) <= across_passes:
        return "it changes its last hidden states before its head"
    if not (error := _error(own, _logits(gain * given, head))) <= within_a_pass:
        return (
            f"its head, with the config's logit scale {head.logit_scale:g} and softcap "
            f"{head.softcap}, does not reproduce its logits (relative error {error:.2g})"
        )
    return None


@torch.no_grad()
def check_model(model: Any, head: ModelHead) -> None:
    """Runs a few tokens through it, twice."""
    if offloaded := [name for name, weight in model.named_parameters() if weight.is_meta]:
        fault: str | None = f"it does not fit its devices ({offloaded[0]} is offloaded)"
    else:
        try:
            fault = _find_fault(model, head)
        except Exception as error:
            raise InvalidArgument(
                f"{type(model).__name__} cannot be a teacher: it fails to run: {summary(error)}"
            ) from error
    if fault is not None:
        raise InvalidArgument(f"{type(model).__name__} cannot be a teacher: {fault}")
