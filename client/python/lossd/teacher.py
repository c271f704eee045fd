"""Teachers by name."""

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lossd import errors
from lossd._arrays import Array
from lossd._link import Deadline, Link
from lossd.head import HeadInfo
from lossd.teacher_states import TeacherStates
from lossd.v1 import teacher_pb2

if TYPE_CHECKING:
    from lossd.client import Client

_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class TeacherInfo:
    """One version of a teacher, as the server described it."""

    name: str
    version: bytes
    head: HeadInfo
    tokenizer: bytes
    """Its tokenizer's fingerprint; empty if it has none."""
    input_vocab: int
    """Token ids must be below this."""
    max_length: int
    workers: int
    shared: bool
    """Whether it is another tenant's."""

    @staticmethod
    def from_proto(info: teacher_pb2.TeacherInfo) -> "TeacherInfo":
        return TeacherInfo(
            name=info.spec.name,
            version=info.spec.version,
            head=HeadInfo.from_proto(info.head),
            tokenizer=info.spec.tokenizer,
            input_vocab=info.spec.input_vocab,
            max_length=info.spec.max_length,
            workers=info.workers,
            shared=info.shared,
        )


class Teacher:
    """One version of a teacher, from Client.teacher. Call it as one would the model's backbone."""

    def __init__(self, client: "Client", info: TeacherInfo, tokenizer: bytes | None) -> None:
        if tokenizer is not None and tokenizer != info.tokenizer:
            raise errors.InvalidArgument(
                f"the teacher {info.name!r} has another tokenizer "
                f"({info.tokenizer.hex() or 'none was given'}) than this one ({tokenizer.hex()}), "
                "so the same ids may mean other tokens; if you know that they agree, pass "
                "tokenizer=None"
            )
        self.client = client
        self.info = info

    def __repr__(self) -> str:
        return f"Teacher({self.info})"

    def __call__(
        self,
        input_ids: Array,
        attention_mask: Array | None = None,
        *,
        sequence_offsets: Array | None = None,
        prefetch: bool = True,
    ) -> TeacherStates:
        """Stands for the last hidden states of [batch, length] or [length] tokens. Never waits.

        Tokens whose mask is 0 are removed before the teacher reads a sequence. `sequence_offsets`
        cuts packed tokens, taken end to end, into sequences. With `prefetch` the teacher starts
        now, and otherwise when a call needs it.
        """
        return TeacherStates.of(
            self, input_ids, attention_mask, sequence_offsets=sequence_offsets, prefetch=prefetch
        )

    def ref(self) -> teacher_pb2.TeacherRef:
        info = self.info
        return teacher_pb2.TeacherRef(
            name=info.name, version=info.version, tokenizer=info.tokenizer or None
        )


def list_teachers(link: Link) -> list[TeacherInfo]:
    request = teacher_pb2.ListTeachersRequest()
    listed = link.unary("ListTeachers", request, teacher_pb2.ListTeachersResponse)
    return [TeacherInfo.from_proto(info) for info in listed.teachers]


def find_teacher(link: Link, name: str, version: bytes | None, wait: Deadline) -> TeacherInfo:
    """Asks until the teacher is there, or the wait is over."""
    while True:
        try:
            listed = list_teachers(link)
        except errors.Unavailable:
            if not wait.remaining():
                raise
        else:
            for info in listed:
                if info.name == name and version in (None, info.version):
                    return info
            if not wait.remaining():
                raise _missing(link, name, listed, wait.seconds)
        time.sleep(min(_POLL_SECONDS, wait.remaining()))


def _missing(link: Link, name: str, listed: list[TeacherInfo], waited: float) -> errors.Error:
    server = f"after {waited} s, {link.address}" if waited else link.address
    names = sorted({info.name for info in listed})
    if name in names:
        return errors.FailedPrecondition(
            f"{server} has only other versions of the teacher {name!r}; call Client.teacher again "
            "to take the current one"
        )
    others = f" (it has {', '.join(map(repr, names))})" if names else ""
    return errors.NotFound(
        f"{server} has no teacher {name!r}{others}; start its worker with `lossd teacher`"
    )
