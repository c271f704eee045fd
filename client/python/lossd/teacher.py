"""Teachers by name, and their hidden states, which are named by their tokens."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from lossd import _core
from lossd._base.arrays import Array, Host, Kind, kind_of, to_host
from lossd._base.threads import spawn
from lossd._folder.folder import Folder
from lossd._served.prompts import Prompts, prompted
from lossd._served.teacher_copy import TeacherCopy
from lossd._served.teacher_reader import ServedReader
from lossd._served.tokens import NO_TEACHER, Layout, Tokens
from lossd.errors import InvalidArgument, reading_arguments
from lossd.head import HeadInfo
from lossd.v1 import teacher_pb2


@reading_arguments()
def tokenizer_fingerprint(tokenizer: Any) -> bytes:
    """16 bytes that stand for a vocabulary, as teacher.proto defines them.

    Takes anything with get_vocab(), a mapping from token to id, or such a fingerprint.
    """
    if isinstance(tokenizer, bytes) and len(tokenizer) == 16:
        return tokenizer
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # A processor holds one.
    vocab = tokenizer.get_vocab() if hasattr(tokenizer, "get_vocab") else tokenizer
    if not isinstance(vocab, Mapping):
        raise InvalidArgument(
            f"the tokenizer is of type {type(tokenizer).__name__}, but must have get_vocab(), map "
            "tokens to ids, or be a 16-byte fingerprint"
        )
    return _core.tokenizer_fingerprint(
        [
            (token.encode() if isinstance(token, str) else bytes(memoryview(token)), int(id_))
            for token, id_ in vocab.items()
        ]
    )


def teacher_version(version: str | bytes | None) -> bytes | None:
    """As the protocol has it: 16 bytes stand for themselves, and any other text is hashed."""
    if version is None or (isinstance(version, bytes) and len(version) == 16):
        return version
    if not isinstance(version, str | bytes):
        raise InvalidArgument(
            f"version is of type {type(version).__name__}, but must be text or bytes"
        )
    text = version.encode(errors="surrogatepass") if isinstance(version, str) else version
    return hashlib.sha256(text).digest()[:16]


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
    readable: bool
    """Whether an Engine may use it."""
    stored: bool = False
    """Whether its states were put, and come from no worker."""

    @staticmethod
    def from_proto(info: teacher_pb2.TeacherInfo) -> TeacherInfo:
        return TeacherInfo(
            name=info.spec.name,
            version=info.spec.version,
            head=HeadInfo.from_proto(info.head),
            tokenizer=info.spec.tokenizer,
            input_vocab=info.spec.input_vocab,
            max_length=info.spec.max_length,
            workers=info.workers,
            shared=info.shared,
            readable=info.readable,
            stored=info.spec.stored,
        )


class Teacher:
    """One version of a teacher, from Client.teacher or Engine.teacher.

    Call it as one would the model's backbone.
    """

    def __init__(self, native: _core.Teacher, client: Any, folder: Folder | None = None) -> None:
        self.native = native
        self.client = client
        """The lossd.Client of its server, or None if it is read from a folder."""
        self.folder = None if folder is None else folder.path
        self.route = client
        """That, or the Engine that it came from: where a loss runs if it is given no client."""
        self.info = TeacherInfo.from_proto(teacher_pb2.TeacherInfo.FromString(native.info))
        self.copy = TeacherCopy(
            ServedReader(client.native, native) if folder is None else folder, self.info.head
        )

    def __repr__(self) -> str:
        return f"Teacher({self.info})"

    def __call__(
        self,
        input_ids: Array,
        attention_mask: Array | None = None,
        *,
        sequence_offsets: Array | None = None,
        scored: Array | None = None,
        prompts: Prompts | None = None,
        prefetch: bool = True,
    ) -> TeacherStates:
        """Stands for the last hidden states of [batch, length] or [length] tokens. Never waits.

        Tokens whose mask is 0 are removed before the teacher reads a sequence. `sequence_offsets`
        cuts packed tokens, taken end to end, into sequences. With `prefetch` the teacher starts
        now, and otherwise when a call needs it.

        The teacher reads all that follows a prompt as the student does, including a chat's later
        turns.

        Args:
            scored: true for the rows that the loss will score, such as shifted labels != -100. Only
                those rows' states are sent and cached. It may lack the last column.
            prompts: token ids that the teacher reads in place of each sequence's prompt, which ends
                with its first scored row. They are lists of any length, a tokenizer's output, an
                array padded with negative numbers, one list for all, or a function of the
                student's prompt. None or an empty one keeps the student's.
        """
        return TeacherStates.of(
            self,
            input_ids,
            attention_mask,
            sequence_offsets=sequence_offsets,
            scored=scored,
            prompts=prompts,
            prefetch=prefetch,
        )


class TeacherStates:
    """Stands for teacher_model(input_ids).last_hidden_state, and is indexed like that tensor.

    Pass it as teacher_hidden, with no teacher_head. A row that is padded, or not scored, must be
    ignored.
    """

    def __init__(self, teachers: list[Teacher], tokens: Tokens, index: Host) -> None:
        self.teachers = teachers
        """Each one once."""
        self.tokens = tokens
        self.index = index
        """For each row, its entry among the tokens."""

    @staticmethod
    @reading_arguments()
    def of(
        teachers: Teacher | Sequence[Teacher],
        input_ids: Array,
        attention_mask: Array | None = None,
        *,
        sequence_offsets: Array | None = None,
        scored: Array | None = None,
        prompts: Prompts | None = None,
        prefetch: bool = True,
    ) -> TeacherStates:
        """Like calling a Teacher, but takes one teacher for each sequence."""
        given = [teachers] if isinstance(teachers, Teacher) else list(teachers)
        if not all(isinstance(each, Teacher) for each in given):
            raise InvalidArgument("each teacher must be what Client.teacher returned")
        keys = [(each.info.name, each.info.version) for each in given]
        distinct = dict(zip(keys, given, strict=True))
        natives = [each.native for each in distinct.values()]
        choices = list(map(list(distinct).index, keys))
        layout = Layout.of(input_ids, attention_mask, sequence_offsets, scored)
        tokens = Tokens(natives, choices, layout)
        index = np.arange(layout.ids.size).reshape(layout.ids.shape)
        if prompts is not None:
            layout, index = prompted(layout, prompts)
            tokens = Tokens(natives, choices, layout)
        states = TeacherStates(list(distinct.values()), tokens, index)
        if prefetch:
            states._prefetch(kind_of(input_ids))
        return states

    def _prefetch(self, kind: Kind) -> None:
        """A failure goes unread: the call will meet the same one."""
        if all(each.folder is None for each in self.teachers):
            spawn(self.client.native.prefetch, self.tokens.native)
        for number, each in enumerate(self.teachers):
            if each.copy.kind is not None or each.route is not each.client:
                each.copy.start(self.tokens.queries(number)[0], each.copy.kind or kind)

    def for_a_server(self) -> _core.TeacherTokens:
        for each in self.teachers:
            if each.folder is not None:
                raise InvalidArgument(
                    f"a server cannot read the folder {each.folder}; compute with a lossd.Engine, "
                    "or serve the folder with `lossd teacher --states`"
                )
        return self.tokens.native

    @property
    def client(self) -> Any:
        return self.teachers[0].client

    @property
    def route(self) -> Any:
        return self.teachers[0].route

    @property
    def shape(self) -> tuple[int, ...]:
        """The last axis is the hidden size; of several teachers, the largest."""
        return *self.index.shape, max(teacher.info.head.hidden for teacher in self.teachers)

    @property
    def ndim(self) -> int:
        return self.index.ndim + 1

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"TeacherStates({[each.info.name for each in self.teachers]}, shape={self.shape})"

    def __array__(self, *arguments: object, **keywords: object) -> NoReturn:
        raise InvalidArgument("a TeacherStates holds no numbers, and can only be teacher_hidden")

    def __getitem__(self, key: Any) -> TeacherStates:
        parts = [_index_part(part) for part in (key if isinstance(key, tuple) else (key,))]
        unnamed = self.ndim - sum(map(_axes_taken, parts))
        if unnamed < 0:
            raise IndexError(f"too many indices for {self!r}")
        at = next((i for i, part in enumerate(parts) if part is Ellipsis), len(parts))
        parts[at : at + 1] = [slice(None)] * unnamed
        if not isinstance(last := parts.pop(), slice) or last != slice(None):
            raise InvalidArgument("the hidden axis of a TeacherStates cannot be indexed")
        return self._at(np.asarray(self.index[tuple(parts)]))

    def reshape(self, *shape: Any) -> TeacherStates:
        """Reshapes the leading axes. The last axis must stay the hidden one."""
        wanted = tuple(shape[0]) if len(shape) == 1 and np.iterable(shape[0]) else shape
        widths = {-1, *(teacher.info.head.hidden for teacher in self.teachers)}
        try:
            if wanted[-1] in widths:
                return self._at(self.index.reshape(wanted[:-1]))
        except ValueError:
            pass
        raise InvalidArgument(f"{self!r} cannot take the shape {wanted} and keep its hidden axis")

    view = reshape

    def detach(self) -> TeacherStates:
        return self

    contiguous = detach

    def number_of(self, teacher: Teacher) -> int | None:
        """Its index among the teachers, if that version is one."""
        keys = [(each.info.name, each.info.version) for each in self.teachers]
        key = (teacher.info.name, teacher.info.version)
        return keys.index(key) if key in keys else None

    def by_teacher(self) -> Iterator[tuple[TeacherStates, Host]]:
        """Each teacher's part, and the rows that are its own. Padded rows are the first's."""
        teacher_of = self.tokens.teacher_of[self.index]
        for number, teacher in enumerate(self.teachers):
            own = np.where(teacher_of == NO_TEACHER, 0, teacher_of) == number
            yield TeacherStates([teacher], self.tokens.only(number), self.index), own

    def _at(self, index: Host) -> TeacherStates:
        return TeacherStates(self.teachers, self.tokens, index)


def _index_part(part: Any) -> Any:
    if part is None or part is Ellipsis or isinstance(part, slice | int):
        return part
    return to_host(part)


def _axes_taken(part: Any) -> int:
    if part is None or part is Ellipsis:
        return 0
    return part.ndim if isinstance(part, np.ndarray) and part.dtype == bool else 1
