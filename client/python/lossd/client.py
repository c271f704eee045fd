"""The entry point."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import xxhash

from lossd import distribution
from lossd._arrays import Array
from lossd._link import Deadline, Link
from lossd._precomputed import put_states
from lossd._threads import spawn
from lossd.accumulator import Accumulator
from lossd.arguments import Arguments
from lossd.credentials import Credentials
from lossd.distribution_call import DistributionCall
from lossd.errors import InvalidArgument, reading_arguments
from lossd.head import ForeignHead, Head, HeadInfo
from lossd.norm import Norm
from lossd.objectives import Objective
from lossd.operation import OpenCall, Operation
from lossd.result import Result
from lossd.teacher import Teacher, TeacherInfo, find_teacher, list_teachers
from lossd.tokenizer import tokenizer_fingerprint
from lossd.v1 import head_pb2, service_pb2, teacher_pb2

if TYPE_CHECKING:
    from typing_extensions import Unpack

DEFAULT_ADDRESS = "127.0.0.1:50551"


def address_or_default(address: str | None) -> str:
    return address or os.environ.get("LOSSD_ADDRESS") or DEFAULT_ADDRESS


class Client:
    """A client of one server. It connects on first use, and is safe to share between threads.

    Args:
        address: HOST:PORT, or several joined by commas; see lossd.replicas. Default:
            $LOSSD_ADDRESS, or else the server's own default.
        connections: how many a large transfer is spread over, from 1 to 16.
        timeout: the seconds that an operation may take, with its retries.
        connect_timeout: the seconds to keep trying a server that has never answered.
        credentials: the token and TLS settings. Default: those of the environment.
        rank: which of the address's replicas to take, modulo their number. The client stays with
            it until it fails and has left DNS. Default: $RANK, or else 0.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        connections: int = 4,
        timeout: float = 300.0,
        connect_timeout: float = 2.0,
        credentials: Credentials | None = None,
        rank: int | None = None,
    ) -> None:
        if not 1 <= connections <= 16:
            raise InvalidArgument(f"connections is {connections}, but must be from 1 to 16")
        if rank is not None and rank < 0:
            raise InvalidArgument(f"rank is {rank}, but must not be negative")
        self.address = address_or_default(address)
        self.link = Link(self.address, connections, timeout, connect_timeout, credentials, rank)

    @property
    def server(self) -> str:
        """The HOST:PORT of the replica that this client has taken."""
        return self.link.server()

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
        norm: Norm | None = None,
        keep: bool = False,
        progress: Callable[[int], object] | None = None,
    ) -> Head:
        """Uploads a [vocab, hidden] weight, cast to `dtype` if given, unless the server has it.

        Its logits are softcap(logit_scale * (norm(x) weight^T + bias)). Earlier versions of the
        name stay until they are released. With `keep` the head does not expire. `progress` is told
        the bytes of each piece of the weight that is sent. Of several clients that put the same
        head at once, one sends it and the others wait.
        """
        head = Head(self.link, name, weight, bias, logit_scale, softcap, dtype, norm, keep)
        head.client = self
        head.upload_if_missing(check=False, progress=progress)
        return head

    def get_head(self, name: str, version: bytes | None = None) -> Head:
        """A head that somebody else uploaded. A name with several versions needs `version`."""
        head = ForeignHead(self.link, name, version)
        head.client = self
        return head

    def list_heads(self) -> list[HeadInfo]:
        request = head_pb2.ListHeadsRequest()
        listed = self.link.unary("ListHeads", request, head_pb2.ListHeadsResponse)
        return [HeadInfo.from_proto(spec) for spec in listed.heads]

    def drop_head(self, name: str, version: bytes | None = None) -> int:
        """Frees one version of a name, or all. Returns how many there were."""
        request = head_pb2.DropHeadRequest(name=name, version=version)
        return self.link.unary("DropHead", request, head_pb2.DropHeadResponse).dropped

    def teacher(
        self, name: str, tokenizer: Any, *, wait: float = 0.0, version: bytes | None = None
    ) -> Teacher:
        """The teacher's current version, to which the result stays pinned.

        `tokenizer` is the student's, in any form that lossd.tokenizer_fingerprint takes, and must
        be the teacher's too; None skips that check. `wait` is the seconds for it to appear.
        """
        fingerprint = None if tokenizer is None else tokenizer_fingerprint(tokenizer)
        info = find_teacher(self.link, name, version, Deadline(wait))
        return Teacher(self, info, fingerprint)

    def put_teacher(
        self,
        name: str,
        head: Head,
        tokenizer: Any,
        states: Iterable[tuple[Array, Array]],
        *,
        version: bytes | None = None,
    ) -> Teacher:
        """A teacher without a worker, from pairs of token ids and their [tokens, hidden] states.

        They stay while the server's cache has room. Calls with one name and version add to one
        teacher. The 16-byte `version` defaults to a fingerprint of the head and the tokenizer, so
        give one if the model has changed and its head has not.
        """
        if not isinstance(head, Head):
            raise InvalidArgument("head must be what Client.put_head returned")
        fingerprint = b"" if tokenizer is None else tokenizer_fingerprint(tokenizer)
        version = version or xxhash.xxh3_128_digest(head.info.version + fingerprint)
        with reading_arguments():
            spec = teacher_pb2.TeacherSpec(
                name=name, version=version, head=head.info.ref(), tokenizer=fingerprint
            )
        put_states(self.link, spec, head, states)
        return self.teacher(name, None, version=version)

    def list_teachers(self) -> list[TeacherInfo]:
        """One entry for each version. A name's first is the one that teacher() would take."""
        return list_teachers(self.link)

    def drop_teacher(self, name: str) -> int:
        """Frees a teacher and its cached states. Returns how many versions there were."""
        request = teacher_pb2.DropTeacherRequest(name=name)
        return self.link.unary("DropTeacher", request, teacher_pb2.DropTeacherResponse).dropped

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

    def compute_distribution(
        self,
        objective: distribution.Objective,
        student: Array,
        teacher: Array | None = None,
        **arguments: Unpack[distribution.Arguments],
    ) -> distribution.Result:
        """A loss on full [rows..., vocab] tensors, and its gradient. See lossd.distribution."""
        return DistributionCall(objective, student, teacher, arguments).run(self.link)


@functools.cache
def _client_at(address: str | None) -> Client:
    return Client(address)


def default_client() -> Client:
    """The process's client of $LOSSD_ADDRESS, for a loss that is given none."""
    return _client_at(os.environ.get("LOSSD_ADDRESS"))
