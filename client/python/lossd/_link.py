"""The connections to one server, with the deadlines and retries of every operation on them."""

import itertools
import os
import random
import time
from collections.abc import Callable
from typing import TypeVar

import grpc
from google.protobuf.message import Message

from lossd import errors
from lossd._pool import Pool, tls_mistake
from lossd.credentials import Credentials

Value = TypeVar("Value")
Response = TypeVar("Response", bound=Message)

SERVICE = "/lossd.v1.LossService/"

# Under this many bytes for each, more streams cost more than they gain.
_BYTES_PER_STREAM = 4 << 20

# gRPC's threads do not survive a fork, so it is of no use to any child of the process that used it.
_grpc_process: int | None = None


class Busy(errors.ResourceExhausted):
    """The server's queue is full."""

    retry_after = 0.0


class Unimplemented(errors.Error):
    """The server is older than this client, or is not lossd."""


def translate(failure: grpc.RpcError) -> errors.Error:
    code, details = failure.code(), failure.details()
    for key, value in failure.trailing_metadata() or ():
        if key == "lossd-retry-after-ms":
            busy = Busy(details)
            busy.retry_after = int(value) / 1000
            return busy
    if code == grpc.StatusCode.UNIMPLEMENTED:
        return Unimplemented(f"UNIMPLEMENTED: the server is too old for this request ({details})")
    if code == grpc.StatusCode.UNAUTHENTICATED:
        details += "; check $LOSSD_TOKEN or $LOSSD_TOKEN_FILE, or lossd.Credentials"
    return errors.of_status(code.name, details)


def forked() -> bool:
    return _grpc_process not in (None, os.getpid())


def check_process() -> None:
    if forked():
        raise errors.FailedPrecondition(
            "lossd cannot be used in a process forked from one that has used it; "
            'start such processes with the "spawn" method'
        )


class Deadline:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._end = time.monotonic() + seconds

    def remaining(self) -> float:
        return max(0.0, self._end - time.monotonic())


class Link:
    """Connects on first use. Thread-safe."""

    def __init__(
        self,
        address: str,
        connections: int,
        timeout: float,
        connect_timeout: float,
        credentials: Credentials | None = None,
        rank: int | None = None,
    ) -> None:
        self.address = address
        self.timeout = timeout
        self._connect_timeout = connect_timeout
        self._pool = Pool(address, connections, credentials or Credentials(), rank)
        self._turn = itertools.count()
        self._reached = False

    def server(self) -> str:
        check_process()
        return self._pool.server()

    def channels(self, traffic_bytes: int = 0) -> list[grpc.Channel]:
        """As many channels as that much traffic gains from. Callers get different ones first.

        Ask again for each attempt: retry() replaces channels that lead nowhere.
        """
        global _grpc_process
        check_process()
        _grpc_process = os.getpid()
        channels = self._pool.channels()
        count = max(1, min(len(channels), traffic_bytes // _BYTES_PER_STREAM))
        first = next(self._turn)
        return [channels[(first + i) % len(channels)] for i in range(count)]

    def close(self) -> None:
        if not forked():
            self._pool.close()

    def retry(
        self, attempt: Callable[[Deadline], Value], deadline: Deadline | None = None
    ) -> Value:
        """Repeats an attempt, which must be safe to repeat, while its failure may pass."""
        deadline = deadline or Deadline(self.timeout)
        patience = Deadline(self._connect_timeout)
        pause = 0.02
        while True:
            try:
                try:
                    value = attempt(deadline)
                except grpc.RpcError as failure:
                    raise translate(failure) from None
            except Busy as busy:
                self._reached = True
                pause = max(pause, busy.retry_after)
                if deadline.remaining() < pause:
                    raise
            except errors.Unavailable as error:
                self._pool.reconsider()
                may_be_starting = patience.remaining() and not tls_mistake(str(error))
                if deadline.remaining() < pause or not (self._reached or may_be_starting):
                    raise errors.Unavailable(
                        f"no lossd server answers at {self.address}; "
                        f"{self._pool.advice(str(error))} ({error})"
                    ) from None
            else:
                self._reached = True
                return value
            time.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, 1.0)

    def unary(
        self,
        method: str,
        request: Message,
        response: type[Response],
        deadline: Deadline | None = None,
    ) -> Response:
        return self.retry(lambda left: self.unary_once(method, request, response, left), deadline)

    def unary_once(
        self, method: str, request: Message, response: type[Response], deadline: Deadline
    ) -> Response:
        call = self.channels()[0].unary_unary(SERVICE + method)
        try:
            answer = call(request.SerializeToString(), timeout=deadline.remaining())
        except grpc.RpcError as failure:
            raise translate(failure) from None
        return response.FromString(answer)


def split_rows(rows: int, parts: int) -> list[tuple[int, int]]:
    """At most that many nearly equal ranges, none empty."""
    parts = max(1, min(parts, rows))
    return [(rows * i // parts, rows * (i + 1) // parts) for i in range(parts)]
