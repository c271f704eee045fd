"""Sends a head, unless the server has it or another client is sending it."""

import threading
import time
from collections.abc import Callable, Iterator

import grpc

from lossd import _wire
from lossd._arrays import Host, as_bytes
from lossd._link import SERVICE, Deadline, Link, Unimplemented, split_rows
from lossd._threads import run_all
from lossd.errors import DeadlineExceeded, Unavailable
from lossd.v1 import head_pb2

Progress = Callable[[int], object]


def claim(link: Link, ref: head_pb2.HeadRef, deadline: Deadline) -> bool:
    """Whether this client must upload. Waits while another does."""
    request = head_pb2.ClaimHeadRequest(ref=ref)
    pause = 0.005
    while True:
        try:
            answer = link.unary_once("ClaimHead", request, head_pb2.ClaimHeadResponse, deadline)
        except Unimplemented:  # An older server.
            return True
        if answer.complete or answer.granted:
            return not answer.complete
        if deadline.remaining() < 2 * pause:
            raise DeadlineExceeded(
                f"another client's upload of the head {ref.name!r} took longer than this "
                f"client's timeout, {deadline.seconds} s"
            )
        time.sleep(pause)
        pause = min(2 * pause, 0.05)


def mark_kept(link: Link, header: head_pb2.PutHeadHeader, deadline: Deadline) -> None:
    """For a head that the server holds, which it confirms on seeing the header."""
    message = head_pb2.PutHeadRequest(header=header).SerializeToString()
    try:
        if _put(link.channels()[0], iter([message]), deadline):
            return
    except grpc.RpcError as failure:
        if failure.code() != grpc.StatusCode.INVALID_ARGUMENT:  # It waited for the rows.
            raise
    raise Unavailable("the server lost a head as it was told to keep it")


def send(
    link: Link,
    header: head_pb2.PutHeadHeader,
    weight: Host,
    bias: Host | None,
    deadline: Deadline,
    progress: Progress | None,
) -> None:
    reporting = threading.Lock()

    def messages(begin: int, end: int) -> Iterator[bytes]:
        first = head_pb2.PutHeadRequest(header=header)
        first.header.rows.begin, first.header.rows.end = begin, end
        yield first.SerializeToString()
        if bias is not None:
            for _, data in _wire.pieces(as_bytes(bias[begin:end])):
                yield head_pb2.PutHeadRequest(bias=data.tobytes()).SerializeToString()
        for _, data in _wire.pieces(as_bytes(weight[begin:end])):
            yield _wire.weight_piece(data)
            if progress is not None:
                with reporting:
                    progress(len(data))

    channels = link.channels(weight.nbytes)
    parts = list(zip(channels, split_rows(len(weight), len(channels)), strict=False))
    if not any(run_all(lambda part: _put(part[0], messages(*part[1]), deadline), parts)):
        raise Unavailable("the server lost part of a head during its upload")


def _put(channel: grpc.Channel, messages: Iterator[bytes], deadline: Deadline) -> bool:
    answer = channel.stream_unary(SERVICE + "PutHead")(messages, timeout=deadline.remaining())
    return head_pb2.PutHeadResponse.FromString(answer).complete
