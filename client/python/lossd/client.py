"""The entry point."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from lossd import _core, distribution
from lossd._base.arrays import Array, kind_of
from lossd._base.transfers import digests, outgoing
from lossd._folder.folder import explaining_a_folder
from lossd._served import call, stored, upload
from lossd._served import distribution as served_distribution
from lossd._served.call import Call, OpenCall
from lossd._served.versions import Versions
from lossd.accumulator import Accumulator
from lossd.credentials import Credentials
from lossd.errors import InvalidArgument, reading_arguments
from lossd.head import BorrowedHead, Head, HeadInfo, Norm
from lossd.objectives import LogProbs
from lossd.request import Request, takes_request
from lossd.result import Result
from lossd.teacher import (
    Teacher,
    TeacherInfo,
    TeacherStates,
    teacher_version,
    tokenizer_fingerprint,
)
from lossd.v1 import head_pb2, service_pb2, teacher_pb2

if TYPE_CHECKING:
    from typing_extensions import Unpack

DEFAULT_ADDRESS = _core.DEFAULT_ADDRESS

_DEFAULT_REPLAY = "4GiB"


def address_or_default(address: str | None) -> str:
    return address or os.environ.get("LOSSD_ADDRESS") or DEFAULT_ADDRESS


@reading_arguments()
def replicas(address: str) -> list[str]:
    """The HOST:PORT of every server at an address, sorted. Client(address, rank=i) takes entry i.

    The address is HOST:PORT, or several joined by commas. A name stands for each of its DNS
    records. `localhost`, and a gRPC target such as unix:PATH or dns:///HOST:PORT, is one server.
    """
    return _core.replicas(address)


def parse_bytes(name: str, size: int | str) -> int:
    """A size above 0, such as "512MiB", in bytes. "auto" gives 0."""
    try:
        return _core.parse_bytes(str(size))
    except InvalidArgument as error:
        raise InvalidArgument(f"{name} is {size!r}; {error}") from None


def _replay_bytes(replay: int | str) -> int:
    if replay == 0:
        return 0
    return parse_bytes("replay", replay) or parse_bytes("replay", _DEFAULT_REPLAY)


class Client:
    """A client of one server. It connects on first use, and is safe to share between threads.

    Arrays are numpy's or PyTorch's, on any device, in bf16, fp16 or fp32. Hidden states must have
    their head's dtype, unless the head is fp32. A GPU's tensors travel through pinned memory. On a
    GPU that the engine could not use they are copied first, and weights are hashed on the host.

    Other threads run while a call waits, and Ctrl-C ends the wait even if the server is frozen.
    Under `torch.compile` a loss on a server is one opaque call, and so one graph break.
    `HTTP_PROXY` and the like are not followed.

    Args:
        address: HOST:PORT, or several joined by commas; see lossd.replicas. Default:
            $LOSSD_ADDRESS, or else 127.0.0.1:50551.
        connections: how many a large transfer is spread over, from 1 to 16.
        timeout: the seconds that an operation may take, with its retries.
        connect_timeout: the seconds to keep trying a server that has never answered.
        credentials: the token and TLS settings. Default: those of the environment.
        rank: which of the address's replicas to take, modulo their number. The client stays with
            it until it fails and has left DNS. Default: $RANK, or else 0.
        replay: the most host memory in which an accumulator keeps a step's rows, to send them
            again after a restart; in bytes or as in "512MiB". Default: 4 GiB.
    """

    @reading_arguments()
    def __init__(
        self,
        address: str | None = None,
        *,
        connections: int = 8,
        timeout: float = 300.0,
        connect_timeout: float = 2.0,
        credentials: Credentials | None = None,
        rank: int | None = None,
        replay: int | str = _DEFAULT_REPLAY,
    ) -> None:
        self.address = address_or_default(address)
        self.credentials = credentials or Credentials()
        self.native = _core.Client(
            self.address,
            connections,
            timeout,
            connect_timeout,
            self.credentials.with_authorities().native(),
            rank,
            _replay_bytes(replay),
        )
        self.versions = Versions(self.native)
        """Tracks the heads that lossd.torch and lossd.jax upload."""

    @property
    def server(self) -> str:
        """The HOST:PORT of the replica that this client has taken."""
        return self.native.server()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the connections. The server may then give the room of its heads to others."""
        self.native.close()
        self.versions.clear()

    @reading_arguments()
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
        base: Head | None = None,
    ) -> Head:
        """Uploads a [vocab, hidden] weight, cast to `dtype` if given, unless the server has it.

        Its logits are softcap(logit_scale * (norm(x) weight^T + bias)). Earlier versions of the
        name stay until they are released. With `keep` it outlasts the lease and this client.
        `progress` is told the bytes of each piece of the weight that is sent. Of several clients
        that put the same head at once, one sends it and the others wait.

        With `base`, the head's weight is that one's, frozen, and then these columns: a low-rank
        adapter. Hidden states have all the columns, and grad_weight only these. The base is not
        sent again, but the new head takes the room of both.

        The version depends only on the values after the cast, and on the options.
        """
        if not isinstance(base, Head | None):
            raise InvalidArgument("base must be what Client.put_head returned")
        own = BorrowedHead(weight, bias, logit_scale, softcap)
        weight, options = upload.describe(own, dtype or (base and base.info.dtype))
        digest = digests([weight])[0] if kind_of(weight).on_gpu else None
        sent = upload.put(
            self.native,
            name,
            outgoing(weight),
            options,
            digest,
            norm=norm,
            keep=keep,
            progress=progress,
            base=base,
        )
        return Head(sent, self)

    @reading_arguments()
    def get_head(self, name: str, version: bytes | None = None) -> Head:
        """A head that somebody else uploaded. A name with several versions needs `version`."""
        return Head(self.native.get_head(name, version), self)

    def list_heads(self) -> list[HeadInfo]:
        """One entry for each version of each head."""
        specs = map(head_pb2.HeadSpec.FromString, self.native.list_heads())
        return [HeadInfo.from_proto(spec) for spec in specs]

    @reading_arguments()
    def drop_head(self, name: str, version: bytes | None = None) -> int:
        """Frees one version of a name, or all. Returns how many there were."""
        return self.native.drop_head(name, version)

    @reading_arguments()
    def teacher(
        self,
        name: str | os.PathLike[str],
        tokenizer: Any,
        *,
        wait: float = 0.0,
        version: str | bytes | None = None,
    ) -> Teacher:
        """The teacher's current version, to which the result stays pinned.

        `tokenizer` is the student's, in any form that lossd.tokenizer_fingerprint takes, and must
        be the teacher's too; None skips that check. `wait` is the seconds for it to appear.
        """
        fingerprint = None if tokenizer is None else tokenizer_fingerprint(tokenizer)
        if isinstance(name, os.PathLike):
            raise InvalidArgument(
                f"a server cannot read the folder {os.fspath(name)}; compute with a lossd.Engine, "
                "or serve the folder with `lossd teacher --states`"
            )
        with explaining_a_folder(name):
            native = self.native.teacher(name, fingerprint, teacher_version(version), wait)
        return Teacher(native, self)

    def put_teacher(
        self,
        name: str,
        head: Head,
        tokenizer: Any,
        states: Iterable[tuple[Array, Array]],
        *,
        version: str | bytes | None = None,
    ) -> Teacher:
        """A teacher without a worker, from pairs of token ids and their [tokens, hidden] states.

        All are stored or none, and they stay until the teacher is dropped. Calls with one name and
        version add to one teacher, and other states for tokens that it has are refused. `version`
        is any text. It defaults to a fingerprint of the head and the tokenizer, so give one if the
        model has changed and its head has not.

        The states count against `--teacher_cache` and the tenant's quota, and a put that does not
        fit raises ResourceExhausted. Any number of ranks may put the same states, but they must
        agree in every bit, so put a sequence that occurs twice in your data only once. A put of
        more than 64 MiB is not sent again if its connection breaks.
        """
        if not isinstance(head, Head):
            raise InvalidArgument("head must be what Client.put_head returned")
        fingerprint = b"" if tokenizer is None else tokenizer_fingerprint(tokenizer)
        version = (
            teacher_version(version or None)
            or hashlib.sha256(head.info.version + fingerprint).digest()[:16]
        )
        with reading_arguments():
            spec = teacher_pb2.TeacherSpec(name=name, version=version, tokenizer=fingerprint)
        stored.put(self.native, spec.SerializeToString(), head, states)
        return self.teacher(name, None, version=version)

    def list_teachers(self) -> list[TeacherInfo]:
        """One entry for each version. A name's first is the one that teacher() would take."""
        infos = map(teacher_pb2.TeacherInfo.FromString, self.native.list_teachers())
        return [TeacherInfo.from_proto(info) for info in infos]

    @reading_arguments()
    def drop_teacher(self, name: str, version: str | bytes | None = None) -> int:
        """Frees one version of a teacher, or all, and their states. Returns how many there were."""
        return self.native.drop_teacher(name, teacher_version(version))

    def server_info(self) -> service_pb2.GetServerInfoResponse:
        """The server's version, its device and the memory in use."""
        return service_pb2.GetServerInfoResponse.FromString(self.native.server_info())

    @reading_arguments()
    def accumulator(self, name: str | None = None) -> Accumulator:
        """A sum of head gradients. A name, unique to the training run, lets processes share it."""
        return Accumulator(self.native.accumulator(name or ""))

    @takes_request
    def compute(self, request: Request) -> Result:
        """Returns the loss, its metrics and the gradients asked for.

        It takes a `lossd.Request`, or an objective and that class's other fields as keywords.
        """
        return Call(request).compute(self.native)

    @takes_request
    def submit(self, request: Request) -> Future[Result]:
        """compute(), in the background. Leave hidden states in host memory alone until it ends."""
        return Call(request, snapshot=True).submit(self.native)

    @takes_request
    def forward(self, request: Request) -> OpenCall:
        """compute(), for an upstream gradient that is not known yet."""
        return OpenCall(self.native, request)

    def score_teacher(
        self, objective: LogProbs, states: TeacherStates, labels: Array, ignore_index: int
    ) -> Result:
        """The objective on one teacher's own logits, without gradients."""
        return call.score_teacher(self.native, objective, states, labels, ignore_index)

    @reading_arguments()
    def compute_distribution(
        self,
        objective: distribution.Objective,
        student: Array,
        teacher: Array | None = None,
        **keywords: Unpack[distribution.Arguments],
    ) -> distribution.Result:
        """A loss on full [rows..., vocab] tensors, and its gradient. See lossd.distribution."""
        request = distribution.Request(objective, student, teacher, keywords)
        return served_distribution.compute(self.native, request)


@functools.cache
def _client_at(address: str | None) -> Client:
    return Client(address)


def default_client() -> Client:
    """The process's client of $LOSSD_ADDRESS, for a loss that is given none."""
    return _client_at(os.environ.get("LOSSD_ADDRESS"))
