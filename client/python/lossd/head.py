"""Heads on the server."""

from collections.abc import Iterator
from dataclasses import dataclass

import grpc
import xxhash

from lossd import _wire
from lossd._arrays import Array, Host, as_bytes, float_dtype, kind_of, wire_dtype
from lossd._link import SERVICE, Deadline, Link, split_rows
from lossd._threads import run_all
from lossd.errors import FailedPrecondition, InvalidArgument, Unavailable, reading_arguments
from lossd.v1 import head_pb2, tensor_pb2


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

    @staticmethod
    def from_proto(spec: head_pb2.HeadSpec) -> "HeadInfo":
        return HeadInfo(
            name=spec.ref.name,
            version=spec.ref.version,
            vocab=spec.weight.shape[0],
            hidden=spec.weight.shape[1],
            dtype=tensor_pb2.DType.Name(spec.weight.dtype).removeprefix("D_TYPE_").lower(),
            has_bias=spec.has_bias,
            logit_scale=spec.logit_scale,
            softcap=spec.softcap if spec.HasField("softcap") else None,
        )

    def ref(self) -> head_pb2.HeadRef:
        return head_pb2.HeadRef(name=self.name, version=self.version)


class Head:
    """One version of a head, from Client.put_head. Leaving a `with` block releases it.

    It refers to the caller's arrays, and uploads them again if the server has lost them.
    """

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
    ) -> None:
        self._link = link
        self._weight = kind_of(weight).adopt(weight)
        self._bias = None if bias is None else kind_of(bias).adopt(bias)
        self._released = False
        shape = tuple(self._weight.shape)
        if len(shape) != 2:
            raise InvalidArgument(f"the weight has shape {shape}, but must be [vocab, hidden]")
        if self._bias is not None and tuple(self._bias.shape) != shape[:1]:
            raise InvalidArgument(
                f"the bias has shape {tuple(self._bias.shape)}, but the weight {shape}; "
                "they must be [vocab] and [vocab, hidden]"
            )
        self._spec = head_pb2.HeadSpec(
            weight=tensor_pb2.TensorSpec(
                dtype=wire_dtype(float_dtype("the weight", dtype or self._weight.dtype)),
                shape=shape,
            ),
            has_bias=bias is not None,
            logit_scale=float(logit_scale),
            softcap=None if softcap is None else float(softcap),
        )
        self._options = self._spec.SerializeToString(deterministic=True)
        self._spec.ref.name, self._spec.ref.version = name, self._fingerprint()
        self.info = HeadInfo.from_proto(self._spec)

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

    def upload_if_missing(self, deadline: Deadline | None = None, *, check: bool = True) -> None:
        """Sees to it that the server holds this version. `check` compares the fingerprint first."""
        if self._released:
            raise FailedPrecondition(f"the head {self.info.name!r} has been released")
        request = head_pb2.ListHeadsRequest(name=self.info.name)
        listed = self._link.unary("ListHeads", request, head_pb2.ListHeadsResponse, deadline)
        if any(spec.ref == self._spec.ref for spec in listed.heads):
            return
        if check and self._fingerprint() != self.info.version:
            raise FailedPrecondition(
                f"the server no longer holds the head {self.info.name!r}, and its arrays have "
                "changed since put_head; call put_head again"
            )
        weight = kind_of(self._weight).to_host(self._weight, self.info.dtype)
        bias = None if self._bias is None else kind_of(self._bias).to_host(self._bias, "float32")
        self._link.retry(lambda deadline: self._upload(weight, bias, deadline), deadline)

    def _fingerprint(self) -> bytes:
        digest = xxhash.xxh3_128(self._options)
        for array in (self._weight, self._bias):
            if array is not None:
                digest.update(str(array.dtype).removeprefix("torch.").encode())
                digest.update(kind_of(array).digest(array))
        return digest.digest()

    def _upload(self, weight: Host, bias: Host | None, deadline: Deadline) -> None:
        def messages(begin: int, end: int) -> Iterator[bytes]:
            rows = tensor_pb2.RowRange(begin=begin, end=end)
            header = head_pb2.PutHeadHeader(spec=self._spec, rows=rows)
            yield head_pb2.PutHeadRequest(header=header).SerializeToString()
            if bias is not None:
                for _, data in _wire.pieces(as_bytes(bias[begin:end])):
                    yield head_pb2.PutHeadRequest(bias=data.tobytes()).SerializeToString()
            for _, data in _wire.pieces(as_bytes(weight[begin:end])):
                yield _wire.weight_piece(data)

        def send(part: tuple[grpc.Channel, tuple[int, int]]) -> bool:
            channel, rows = part
            answer = channel.stream_unary(SERVICE + "PutHead")(
                messages(*rows), timeout=deadline.remaining()
            )
            return head_pb2.PutHeadResponse.FromString(answer).complete

        channels = self._link.channels(weight.nbytes)
        parts = list(zip(channels, split_rows(len(weight), len(channels)), strict=False))
        if not any(run_all(send, parts)):
            raise Unavailable("the server lost part of a head during its upload")
