"""Learns what a model does around its linear head, and proves that this is all that it does."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from lossd._models.failures import summary
from lossd._models.parts import output_layer, unwrapped
from lossd._models.stand_in import Irreproducible, Trace, trace
from lossd.errors import InvalidArgument
from lossd.torch._shards import whole

# Of the made-up batch. Two tokens give the scale and the softcap, and the others check them.
BATCH_SHAPE = (2, 3)
_SMALL, _LARGE = 2.0**-24, 2.0**48  # No softcap changes the first, and any caps the second.
_MASKED_BELOW = -1e4


@dataclass(frozen=True)
class Transform:
    """A model's logits are softcap(logit_scale * (x W^T + b))[:vocab], and -inf where masked.

    x is the last hidden state of its backbone, or its head's input; W and b are its head's.
    """

    backbone: str
    """That module's name in the unwrapped model."""
    logit_scale: float
    softcap: float | None
    masked: tuple[int, ...]
    vocab: int | None
    """None if it keeps every row of its head."""

    def backbone_of(self, model: Any) -> Any:
        return unwrapped(model).get_submodule(self.backbone)

    def apply(
        self, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Cuts the head to `vocab`, and masks by its bias. What needs neither stays as it is."""
        if self.vocab is not None:
            weight = whole(weight)[: self.vocab]
            bias = None if bias is None else whole(bias)[: self.vocab]
        if self.masked:
            mask = torch.zeros(len(weight), dtype=weight.dtype, device=weight.device)
            mask[self._masked_ids] = -torch.inf
            bias = mask if bias is None else whole(bias) + mask
        return weight, bias

    @functools.cached_property
    def _masked_ids(self) -> torch.Tensor:
        return torch.tensor(self.masked, device="cpu")


def _roundoff(seen: Trace) -> float:
    """Never that of float64, since a model may compute in float32 and convert back."""
    dtypes = (torch.float32, seen.head_input.dtype, seen.logits.dtype)
    return 8 * max(torch.finfo(dtype).eps for dtype in dtypes)


def _simplest_near(value: float, roundoff: float) -> float:
    """The number near it that has the fewest digits, or whose inverse has.

    Machines that round differently thereby agree on a head's version.
    """
    for digits in range(1, 17):
        for near in (float(f"{value:.{digits}g}"), 1 / float(f"{1 / value:.{digits}g}")):
            if abs(near - value) <= roundoff * abs(value) / 2:
                return near
    return value


def _close(actual: torch.Tensor, expected: torch.Tensor, roundoff: float) -> bool:
    return actual.shape == expected.shape and torch.allclose(actual, expected, 2 * roundoff, 0)


def _probe(width: int, generator: torch.Generator) -> torch.Tensor:
    """Of either sign, and of every size from 2^-10 to 2^14."""
    draws = torch.rand(
        2, *BATCH_SHAPE, width, generator=generator, dtype=torch.float64, device="cpu"
    )
    return (24 * draws[0] - 10).exp2() * (draws[1] - 0.5).sign()


def _scale_before_head(hidden: torch.Tensor, seen: Trace) -> float:
    given = seen.head_input.double()
    scale = float(given.flatten()[0] / hidden.flatten()[0])
    if not _close(given, scale * hidden, _roundoff(seen)):
        raise Irreproducible("it changes its last hidden states before its head")
    return scale


def _transform_after_head(
    projected: torch.Tensor, seen: Trace
) -> tuple[float, float | None, torch.Tensor]:
    """The scale, the softcap, and which columns are masked."""
    logits = seen.logits.double()
    if logits.shape[:-1] != BATCH_SHAPE or logits.shape[-1] > projected.shape[-1]:
        raise Irreproducible("its logits do not have the shape of its head's output")
    masked = (logits <= _MASKED_BELOW).all(0).all(0)
    logits, projected = logits[..., ~masked], projected[..., : len(masked)][..., ~masked]
    scale, highest = float(logits[0, 0, 0]) / _SMALL, float(logits[0, 1, 0])
    softcap = highest if highest < scale * _LARGE / 2 else None
    expected = scale * projected
    if softcap is not None:
        expected = softcap * torch.tanh(expected / softcap)
    if not (scale > 0 and _close(logits, expected, _roundoff(seen))):
        raise Irreproducible(
            "it does more to its head's output than scale, softcap, mask or cut it"
        )
    if softcap is not None and masked.any():
        raise Irreproducible("it masks tokens after a softcap")
    return scale, softcap, masked


def _linear_in(layer: Any) -> torch.nn.Linear:
    """The first, which in an adapted layer is its base."""
    for each in layer.modules():
        if isinstance(each, torch.nn.Linear):
            return each
    raise Irreproducible(f"its head is a {type(layer).__name__}, and not a linear layer")


def head_shape(model: Any) -> tuple[int, int]:
    """[vocab, hidden], even if the weight is sharded."""
    linear = _linear_in(output_layer(model))
    return linear.out_features, linear.in_features


def _learn(model: Any, from_head: bool) -> Transform:
    generator, (vocab, width) = torch.Generator().manual_seed(0), head_shape(model)
    hidden, projected = _probe(width, generator), _probe(vocab, generator)
    projected[0, 0], projected[0, 1] = _SMALL, _LARGE
    seen = trace(model, hidden, projected, from_head=from_head)

    roundoff = _roundoff(seen)
    if from_head and seen.head_input.shape != hidden.shape:
        raise Irreproducible("its head's input does not have a row for each token")
    before = 1.0 if from_head else _scale_before_head(hidden, seen)
    after, softcap, masked = _transform_after_head(projected, seen)
    if not before > 0 or (before != 1 and _linear_in(output_layer(model)).bias is not None):
        raise Irreproducible("it scales its hidden states, but not its head's bias")
    return Transform(
        backbone=seen.backbone,
        logit_scale=_simplest_near(before * after, roundoff),
        softcap=softcap and _simplest_near(softcap, roundoff),
        masked=tuple(masked.nonzero().flatten().tolist()),
        vocab=len(masked) if len(masked) < vocab else None,
    )


@contextlib.contextmanager
def proving(model: Any, what: str) -> Iterator[None]:
    """Around a proof. Any failure of it becomes an InvalidArgument that names the model."""
    refusal = f"lossd cannot reproduce the {what} of {type(model).__name__}"
    try:
        yield
    except Irreproducible as fault:
        raise InvalidArgument(f"{refusal}: {fault}") from None
    except Exception as error:
        raise InvalidArgument(
            f"{refusal}: it needs more than token ids, a backbone and a head ({summary(error)})"
        ) from error


def transform_of(model: Any, *, from_head: bool = False) -> Transform:
    """Of a causal transformers model, which may be wrapped, sharded, or on the meta device.

    With `from_head`, x is what the model gives its head. It uses no weight, device, collective or
    global generator. Raises InvalidArgument, naming the model, if no Transform gives its logits.
    """
    model = unwrapped(model)
    output_layer(model)
    with proving(model, "logits"):
        return _learn(model, from_head)
