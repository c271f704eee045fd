"""Learns how a model makes its loss from its logits, and proves that it is their cross-entropy."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from lossd._models.stand_in import Irreproducible, Trace, trace
from lossd._models.transform import BATCH_SHAPE, Transform, head_shape, proving

IGNORED = -100
_SENTINEL_LOSS = 12.5


@dataclass(frozen=True)
class OwnLoss:
    shifts: bool
    """Whether a position is scored against the next label, and not against its own."""
    replaceable: bool
    """Whether it is what `model.loss_function` returns, to which the model adds any other terms."""


def next_labels(labels: torch.Tensor, ignore_index: int = IGNORED) -> torch.Tensor:
    return torch.nn.functional.pad(labels[..., 1:].long(), (0, 1), value=ignore_index)


def _shifts(seen: Trace, labels: torch.Tensor) -> bool:
    if seen.loss is None:
        raise Irreproducible("it returns none for its labels")
    logits = seen.logits.flatten(0, 1).float()
    for shifts, targets in ((True, next_labels(labels)), (False, labels)):
        if torch.nn.functional.cross_entropy(logits, targets.flatten()).isclose(seen.loss.float()):
            return shifts
    raise Irreproducible("it is not the mean cross-entropy of its logits")


def _learn(model: Any, transform: Transform, forward: Callable[..., Any] | None) -> OwnLoss:
    generator, (vocab, width) = torch.Generator().manual_seed(0), head_shape(model)
    hidden, projected = (
        torch.randn(*BATCH_SHAPE, size, generator=generator, device="cpu")
        for size in (width, vocab)
    )
    tokens = sorted(set(range(transform.vocab or vocab)).difference(transform.masked))
    labels = torch.tensor(tokens, device="cpu")[-hidden[..., 0].numel() :].view(BATCH_SHAPE)
    labels[0, 1] = IGNORED
    projected *= 4 / transform.logit_scale
    logits = trace(model, hidden, projected, from_head=True).logits  # Those of the Transform.

    run = functools.partial(trace, model, hidden, from_head=True, forward=forward)
    seen = [run(projected, labels=labels, training=training) for training in (False, True)]
    shifts, in_training = (_shifts(each, labels) for each in seen)
    if shifts != in_training or not all(each.logits.allclose(logits) for each in seen):
        raise Irreproducible(
            "it makes its logits or shifts its labels in another way in training, with labels, or "
            "in a forward that was set on the model"
        )

    one_row = projected[:, :1]
    with contextlib.suppress(Exception):  # It reads its logits itself.
        marked = run(
            one_row, labels=labels, loss_function=lambda *_, **__: torch.tensor(_SENTINEL_LOSS)
        )
        if marked.loss == _SENTINEL_LOSS:
            return OwnLoss(shifts, replaceable=True)
    run(one_row)
    return OwnLoss(shifts, replaceable=False)


def own_loss_of(model: Any, transform: Transform, forward: Callable[..., Any] | None) -> OwnLoss:
    """Of an unwrapped model, with its Transform from the head on. Refuses as transform_of does.

    `forward` is the one that was set on the instance, if any.
    """
    with proving(model, "loss"):
        return _learn(model, transform, forward)
