"""The entry point."""

from __future__ import annotations

import contextlib
import os
from concurrent.futures import Future
from typing import TYPE_CHECKING

from lossd._arrays import Array
from lossd._link import Link
from lossd._threads import spawn
from lossd.accumulator import Accumulator
from lossd.arguments import Arguments
from lossd.errors import InvalidArgument
from lossd.head import Head, HeadInfo
from lossd.objectives import Objective
from lossd.operation import OpenCall, Operation
from lossd.result import Result
from lossd.v1 import head_pb2, service_pb2

if TYPE_CHECKING:
    from typing_extensions import Unpack

DEFAULT_ADDRESS = "127.0.0.1:50551"


class Client:
    """A client of one server. It connects on first use, and is safe to share between threads.

    Args:
        address: HOST:PORT. Default: $LOSSD_ADDRESS, or else the server's own default.
        connections: how many a large transfer is spread over, from 1 to 16.
        timeout: the seconds that an operation may take, with its retries.
        connect_timeout: the seconds to keep trying a server that has never answered.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        connections: int = 4,
        timeout: float = 300.0,
        connect_timeout: float = 2.0,
    ) -> None:
        if not 1 <= connections <= 16:
            raise InvalidArgument(f"connections is {connections}, but must be from 1 to 16")
        self.address = address or os.environ.get("LOSSD_ADDRESS") or DEFAULT_ADDRESS
        self.link = Link(self.address, connections, timeout, connect_timeout)

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the connections. What the server holds stays until it is released or expires."""
        self.link.close()

    def put_head(
        self,
        name: str,
        weight: Array,
        bias: Array | None = None,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        *,
        dtype: object = None,
    ) -> Head:
        """Uploads a [vocab, hidden] weight, cast to `dtype` if given, unless the server has it.

        Its logits are softcap(logit_scale * (x weight^T + bias)). Earlier versions of the name stay
        until they are released.
        """
        head = Head(self.link, name, weight, bias, logit_scale, softcap, dtype)
        head.upload_if_missing(check=False)
        return head

    def list_heads(self) -> list[HeadInfo]:
        request = head_pb2.ListHeadsRequest()
        listed = self.link.unary("ListHeads", request, head_pb2.ListHeadsResponse)
        return [HeadInfo.from_proto(spec) for spec in listed.heads]

    def drop_head(self, name: str, version: bytes | None = None) -> int:
        """Frees one version of a name, or all. Returns how many there were."""
        request = head_pb2.DropHeadRequest(name=name, version=version)
        return self.link.unary("DropHead", request, head_pb2.DropHeadResponse).dropped

    def server_info(self) -> service_pb2.GetServerInfoResponse:
        """The server's version, its device and the memory in use."""
        request = service_pb2.GetServerInfoRequest()
        return self.link.unary("GetServerInfo", request, service_pb2.GetServerInfoResponse)

    def accumulator(self, name: str | None = None) -> Accumulator:
        """A sum of head gradients. A name, unique to the training run, lets processes share it."""
        return Accumulator(self.link, name)

    def compute(self, objective: Objective, **arguments: Unpack[Arguments]) -> Result:
        """The loss, its metrics and the gradients asked for. See lossd.arguments.Arguments."""
        operation = Operation(self.link, objective, arguments)
        with operation.counted():
            return operation.run()

    def submit(self, objective: Objective, **arguments: Unpack[Arguments]) -> Future[Result]:
        """compute(), in the background. Leave hidden states in host memory alone until it ends."""
        operation = Operation(self.link, objective, arguments)
        counted = contextlib.ExitStack()
        counted.enter_context(operation.counted())  # Now, so that a read that follows waits for it.

        def run() -> Result:
            with counted:
                return operation.run()

        return spawn(run)

    def forward(self, objective: Objective, **arguments: Unpack[Arguments]) -> OpenCall:
        """compute(), for an upstream gradient that is not known yet."""
        return OpenCall(Operation(self.link, objective, arguments))
