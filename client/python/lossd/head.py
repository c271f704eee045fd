"""Heads on the server."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import xxhash

from lossd import _upload
from lossd._arrays import Array, dtype_name, float_dtype, kind_of, wire_dtype
from lossd._inputs import check_head
from lossd._link import Deadline, Link
from lossd.errors import FailedPrecondition, NotFound, reading_arguments
from lossd.norm import Norm, norm_to_proto
from lossd.v1 import head_pb2, tensor_pb2

if TYPE_CHECKING:
    from lossd.client import Client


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
        )

    def ref(self) -> head_pb2.HeadRef:
        return head_pb2.HeadRef(name=self.name, version=self.version)


class Head:
    """One version of a head, from Client.put_head. Leaving a `with` block releases it.

    It refers to the caller's arrays, and uploads them again if the server has lost them.
    """

    client: "Client | None" = None
    """The one whose put_head or get_head gave it."""

    @reading_arguments()
    def __init__(
        self,
        link: Link,
        name: str,
        weight: Array,
        bias: Array | None,
        logit_scale: float,
        softcap: float | None,
        dtype: object,
        norm: Norm | None = None,
        keep: bool = False,
    ) -> None:
        self._link = link
        self._weight = kind_of(weight).adopt(weight)
        self._bias = None if bias is None else kind_of(bias).adopt(bias)
        self._released = False
        shape = tuple(self._weight.shape)
        check_head(self._weight, self._bias)
        spec = head_pb2.HeadSpec(
            weight=tensor_pb2.TensorSpec(
                dtype=wire_dtype(float_dtype("the weight", dtype or self._weight.dtype)),
                shape=shape,
            ),
            has_bias=bias is not None,
            logit_scale=float(logit_scale),
            softcap=None if softcap is None else float(softcap),
        )
        self._header = head_pb2.PutHeadHeader(spec=spec, keep=bool(keep))
        self._options = spec.SerializeToString(deterministic=True)
        if norm is not None:
            part = norm_to_proto(norm, shape[1])
            self._header.MergeFrom(part)
            self._options += part.SerializeToString(deterministic=True)
        self._header.spec.ref.name, self._header.spec.ref.version = name, self._fingerprint()
        self.info = HeadInfo.from_proto(self._header.spec)

    def __repr__(self) -> str:
        return f"Head({self.info})"

    def __enter__(self) -> "Head":
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def release(self) -> None:
        """Frees this version on the server. Calls that are using it finish first."""
        self._released = True
        request = head_pb2.DropHeadRequest(name=self.info.name, version=self.info.version)
        self._link.unary("DropHead", request, head_pb2.DropHeadResponse)

    def upload_if_missing(
        self,
        deadline: Deadline | None = None,
        *,
        check: bool = True,
        progress: _upload.Progress | None = None,
    ) -> None:
        """Sees to it that the server holds this version. `check` compares the fingerprint first."""
        if self._released:
            raise FailedPrecondition(f"the head {self.info.name!r} has been released")
        link, bias = self._link, self._bias

        def attempt(deadline: Deadline) -> None:
            if not self._missing(deadline, check) or not _upload.claim(
                link, self.info.ref(), deadline
            ):
                if self._header.keep:
                    _upload.mark_kept(link, self._header, deadline)
                return
            weight = kind_of(self._weight).to_host(self._weight, self.info.dtype)
            bias32 = None if bias is None else kind_of(bias).to_host(bias, "float32")
            _upload.send(link, self._header, weight, bias32, deadline, progress)

        link.retry(attempt, deadline)

    def _missing(self, deadline: Deadline, check: bool) -> bool:
        request = head_pb2.ListHeadsRequest(name=self.info.name)
        listed = self._link.unary_once("ListHeads", request, head_pb2.ListHeadsResponse, deadline)
        if any(spec.ref.version == self.info.version for spec in listed.heads):
            return False
        if check and self._fingerprint() != self.info.version:
            raise FailedPrecondition(
                f"the server no longer holds the head {self.info.name!r}, and its arrays have "
                "changed since put_head; call put_head again"
            )
        return True

    def _fingerprint(self) -> bytes:
        digest = xxhash.xxh3_128(self._options)
        for array in (self._weight, self._bias):
            if array is not None:
                digest.update(dtype_name(array.dtype).encode())
                digest.update(kind_of(array).digest(array))
        return digest.digest()


class ForeignHead(Head):
    """One that somebody else uploaded, from Client.get_head. It cannot be uploaded again."""

    def __init__(self, link: Link, name: str, version: bytes | None) -> None:
        self._link, self._released = link, False
        self.info = self._find(name, version, None)

    def upload_if_missing(
        self,
        deadline: Deadline | None = None,
        *,
        check: bool = True,
        progress: _upload.Progress | None = None,
    ) -> None:
        self._find(self.info.name, self.info.version, deadline)

    def _find(self, name: str, version: bytes | None, deadline: Deadline | None) -> HeadInfo:
        with reading_arguments():
            request = head_pb2.ListHeadsRequest(name=name)
        heads = self._link.unary("ListHeads", request, head_pb2.ListHeadsResponse, deadline).heads
        if not heads:
            raise NotFound(
                f"the server holds no head {name!r}; upload it with put_head or `lossd put-head`"
            )
        matches = [spec for spec in heads if version in (None, spec.ref.version)]
        if len(matches) != 1:
            versions = ", ".join(spec.ref.version.hex() for spec in heads)
            raise FailedPrecondition(
                f"the server holds the head {name!r} as {versions}; name one of these versions"
            )
        return HeadInfo.from_proto(matches[0])
