"""A model's final norm, for hidden states that were taken before it."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from lossd._arrays import Array, kind_of
from lossd.errors import InvalidArgument
from lossd.v1 import head_pb2

_KINDS = ("rms", "gemma_rms", "layer", "dyt")


@dataclass(frozen=True, eq=False)
class Norm:
    """With weight g and bias b, both [hidden], a row x becomes

    rms:        g x / sqrt(mean(x^2) + eps) + b
    gemma_rms:  (1 + g) x / sqrt(mean(x^2) + eps) + b
    layer:      g (x - mean(x)) / sqrt(var(x) + eps) + b
    dyt:        g tanh(alpha x) + b

    No gradient passes a head that has one.
    """

    kind: Literal["rms", "gemma_rms", "layer", "dyt"]
    weight: Array
    bias: Array | None = None
    eps: float | None = None
    """Required, but for dyt."""
    alpha: float | None = None
    """Required by dyt."""

    def to_proto(self, hidden: int) -> head_pb2.PutHeadHeader:
        """The norm's part of an upload."""
        if self.kind not in _KINDS:
            raise InvalidArgument(f"the norm's kind is {self.kind!r}, but must be one of {_KINDS}")
        spec = head_pb2.NormSpec(
            kind=f"NORM_KIND_{self.kind.upper()}",
            eps=None if self.eps is None else float(self.eps),
            alpha=None if self.alpha is None else float(self.alpha),
        )
        return head_pb2.PutHeadHeader(
            spec=head_pb2.HeadSpec(norm=spec),
            norm_weight=_vector("weight", self.weight, hidden),
            norm_bias=None if self.bias is None else _vector("bias", self.bias, hidden),
        )


def norm_to_proto(norm: Norm, hidden: int) -> head_pb2.PutHeadHeader:
    if not isinstance(norm, Norm):
        raise InvalidArgument(f"norm is a {type(norm).__name__}, but must be a lossd.Norm")
    return norm.to_proto(hidden)


def _vector(name: str, array: Array, hidden: int) -> bytes:
    host = kind_of(array).to_host(array)
    if host.shape != (hidden,):
        raise InvalidArgument(
            f"the norm's {name} has shape {host.shape}, but the head's hidden size is {hidden}"
        )
    return host.astype(np.float32).tobytes()
