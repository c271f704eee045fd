"""A few chosen logits of each row, in float32, without the others."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lossd.errors import InvalidArgument
from lossd.torch._autograd import first_order

_CHUNK_ROWS = 256


def _chunks(weight: Tensor, ids: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Some rows, the tokens that they name, and each id's place among those."""
    with torch.autocast(weight.device.type, enabled=False):
        for first in range(0, len(ids), _CHUNK_ROWS):
            rows = slice(first, first + _CHUNK_ROWS)
            tokens, places = ids[rows].unique(return_inverse=True)
            for token in tokens[[0, -1]].tolist():
                if not 0 <= token < len(weight):
                    raise InvalidArgument(
                        f"a token id is {token}, but must be in [0, {len(weight)})"
                    )
            yield rows, tokens, places


@torch.library.custom_op("lossd::picked_logits", mutates_args=())
def picked_logits(hidden: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
    """hidden[row] . weight[ids[row, j]], for [rows, hidden] and [rows, k]."""
    logits = hidden.new_empty(ids.shape, dtype=torch.float32)
    for rows, tokens, places in _chunks(weight, ids):
        logits[rows] = (hidden[rows].float() @ weight[tokens].float().T).gather(1, places)
    return logits


@picked_logits.register_fake
def _(hidden: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
    return hidden.new_empty(ids.shape, dtype=torch.float32)


@torch.library.custom_op("lossd::picked_logits_backward", mutates_args=())
def _gradients(
    hidden: Tensor, weight: Tensor, ids: Tensor, upstream: Tensor, of_weight: bool
) -> tuple[Tensor, Tensor]:
    grad_input = hidden.new_empty(hidden.shape)
    grad_weight = upstream.new_zeros(weight.shape if of_weight else 0)
    for rows, tokens, places in _chunks(weight, ids):
        spread = upstream.new_zeros(len(places), len(tokens)).scatter_add_(
            1, places, upstream[rows]
        )
        grad_input[rows] = spread @ weight[tokens].float()
        if of_weight:
            grad_weight.index_add_(0, tokens, spread.T @ hidden[rows].float())
    return grad_input, grad_weight.to(weight.dtype)


@_gradients.register_fake
def _(
    hidden: Tensor, weight: Tensor, ids: Tensor, upstream: Tensor, of_weight: bool
) -> tuple[Tensor, Tensor]:
    return hidden.new_empty(hidden.shape), weight.new_empty(weight.shape if of_weight else 0)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


@first_order
def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    of_weight = ctx.needs_input_grad[1]
    grad_input, grad_weight = _gradients(*ctx.saved_tensors, upstream, of_weight)
    return grad_input, grad_weight if of_weight else None, None


picked_logits.register_autograd(_backward, setup_context=_save)
