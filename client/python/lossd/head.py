"""Heads: on a server, or as the caller's own arrays."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from lossd import _core
from lossd._base.arrays import Array, to_host
from lossd.errors import InvalidArgument
from lossd.v1 import head_pb2, tensor_pb2

Settings = tuple[tuple[str, object], ...]

_KINDS = ("rms", "gemma_rms", "layer", "dyt")


@dataclass(frozen=True, eq=False)
class Norm:
    """A model's final norm. With weight g and bias b, both [hidden], each kind turns a row x into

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


def norm_to_proto(norm: Norm, hidden: int) -> head_pb2.PutHeadHeader:
    """Checks the norm, and returns its part of an upload."""
    if not isinstance(norm, Norm):
        raise InvalidArgument(f"norm is a {type(norm).__name__}, but must be a lossd.Norm")
    if norm.kind not in _KINDS:
        raise InvalidArgument(f"the norm's kind is {norm.kind!r}, but must be one of {_KINDS}")
    spec = head_pb2.NormSpec(
        kind=f"NORM_KIND_{norm.kind.upper()}",
        eps=None if norm.eps is None else float(norm.eps),
        alpha=None if norm.alpha is None else float(norm.alpha),
    )
    return head_pb2.PutHeadHeader(
        spec=head_pb2.HeadSpec(norm=spec),
        norm_weight=_vector("weight", norm.weight, hidden),
        norm_bias=None if norm.bias is None else _vector("bias", norm.bias, hidden),
    )


def _vector(name: str, array: Array, hidden: int) -> bytes:
    host = to_host(array)
    if host.shape != (hidden,):
        raise InvalidArgument(
            f"the norm's {name} has shape {host.shape}, but the head's hidden size is {hidden}"
        )
    return host.astype(np.float32).tobytes()


def norm_settings(norm: head_pb2.NormSpec) -> Settings:
    """The norm's part of a call's spec. The engine numbers the kinds from 0, and not from 1."""
    given = {field.name: value for field, value in norm.ListFields()}
    return ("norm", given.pop("kind") - 1), *given.items()


@dataclass(frozen=True)
class HeadInfo:
    """What the server knows of a head."""

    name: str
    version: bytes
    vocab: int
    hidden: int
    dtype: str
    has_bias: bool
    logit_scale: float
    softcap: float | None
    norm: str | None = None
    """The kind of its final norm."""
    frozen_columns: int = 0
    """How many of `hidden` are its base's."""

    @staticmethod
    def from_proto(spec: head_pb2.HeadSpec) -> "HeadInfo":
        norm = head_pb2.NormKind.Name(spec.norm.kind).removeprefix("NORM_KIND_").lower()
        return HeadInfo(
            name=spec.ref.name,
            version=spec.ref.version,
            vocab=spec.weight.shape[0],
            hidden=spec.weight.shape[1],
            dtype=tensor_pb2.DType.Name(spec.weight.dtype).removeprefix("D_TYPE_").lower(),
            has_bias=spec.has_bias,
            logit_scale=spec.logit_scale,
            softcap=spec.softcap if spec.HasField("softcap") else None,
            norm=norm if spec.HasField("norm") else None,
            frozen_columns=spec.frozen_columns,
        )

    def ref(self) -> head_pb2.HeadRef:
        return head_pb2.HeadRef(name=self.name, version=self.version)


class Head:
    """One version of a head, from Client.put_head or get_head. Leaving a `with` block releases it.

    One that was put is uploaded again if the server loses it: from the caller's array if that was
    sent as it lies, and otherwise from a copy on the host.
    """

    def __init__(self, native: _core.Head, client: Any = None) -> None:
        self.native = native
        self.client = client
        """The lossd.Client that it came from."""
        self.info = HeadInfo.from_proto(head_pb2.HeadSpec.FromString(native.spec))

    def __repr__(self) -> str:
        return f"Head({self.info})"

    def __enter__(self) -> "Head":
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def release(self) -> None:
        """Frees this version on the server. Calls that are using it finish first."""
        self.native.release()


@dataclass(frozen=True, eq=False)
class BorrowedHead:
    """A head from Engine.put_head, which refers to your arrays. Each call reads them anew."""

    weight: Array
    bias: Array | None = None
    logit_scale: float = 1.0
    softcap: float | None = None
    norm: Array | None = None
    """[2, hidden] in float32: a final norm's weight and bias."""
    norm_settings: Settings = ()
    base: Array | None = None
    """A frozen weight, whose columns come before those of `weight`."""

    def __enter__(self) -> "BorrowedHead":
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def release(self) -> None:
        """Does nothing, so that a program for a server's head runs with this one."""

    def arrays(self, prefix: str = "") -> dict[str, Array]:
        named = {"weight": self.weight, "bias": self.bias, "norm": self.norm, "base": self.base}
        return {prefix + name: array for name, array in named.items() if array is not None}

    def settings(self, prefix: str = "") -> dict[str, object]:
        """Its part of a call's spec: all but its arrays."""
        softcap = None if self.softcap is None else float(self.softcap)
        own = (("logit_scale", float(self.logit_scale)), ("softcap", softcap), *self.norm_settings)
        frozen = () if self.base is None else (("frozen_columns", int(self.base.shape[-1])),)
        return {prefix + name: value for name, value in (*own, *frozen)}
