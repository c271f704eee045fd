"""A request's teachers as the engine takes them, read from their servers or folders."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lossd import _core
from lossd._base.arrays import NUMPY_DTYPES, Array, Host, Kind, kind_of
from lossd._base.checks import check_rows
from lossd._folder.folder import Folder
from lossd._served.tokens import NO_TEACHER
from lossd.errors import FailedPrecondition, InvalidArgument
from lossd.head import BorrowedHead
from lossd.request import Request
from lossd.teacher import Teacher, TeacherStates, teacher_version, tokenizer_fingerprint

TEACHER_OF_ROW = "teacher_of_row"


class Teachers(NamedTuple):
    """By the names of client/binding/fused_call.h."""

    arrays: dict[str, Array]
    inputs: dict[str, Array]
    settings: dict[str, object]

    @staticmethod
    def of(
        heads: Sequence[BorrowedHead], hidden: Sequence[Array], teacher_of_row: Array | None = None
    ) -> "Teachers":
        """Each one's hidden states have all the rows."""
        arrays: dict[str, Array] = {}
        settings: dict[str, object] = {"has_teacher": len(heads) > 0}
        for number, (head, states) in enumerate(zip(heads, hidden, strict=True)):
            prefix = f"teacher{number or ''}_"
            arrays |= {f"{prefix}hidden": states, **head.arrays(prefix)}
            settings |= head.settings(prefix)
        inputs = {} if teacher_of_row is None else {TEACHER_OF_ROW: teacher_of_row}
        return Teachers(arrays, inputs, settings)


def borrowed(name: str, head: object) -> BorrowedHead:
    if not isinstance(head, BorrowedHead):
        raise InvalidArgument(
            f"{name} must be what Engine.put_head returned. A lossd.Head cannot be read from its "
            "server: leave out client=, or pass the lossd.Client that it came from"
        )
    return head


def in_folder(path: os.PathLike[str], tokenizer: Any, version: str | bytes | None) -> Teacher:
    folder = Folder(path)
    if teacher_version(version) not in (None, folder.spec.version):
        raise FailedPrecondition(f"{folder.path} holds another version of its teacher")
    if tokenizer is not None and tokenizer_fingerprint(tokenizer) != folder.spec.tokenizer:
        raise InvalidArgument(
            f"the teacher in {folder.path} has {'another' if folder.spec.tokenizer else 'no'} "
            "tokenizer, so equal ids may not be equal tokens; use the teacher's, or name none if "
            "you know that the ids agree. To distil across tokenizers, give a trainer "
            "teacher_tokenizer=, or use a lossd.TokenizerPair"
        )
    return Teacher(_core.Teacher(folder.info.SerializeToString()), None, folder)


def read_rows(states: TeacherStates, teacher: Teacher, kind: Kind) -> Array:
    """[rows..., hidden]. The rows of other teachers, and those without a state, hold anything."""
    entries, head = states.index.reshape(-1), teacher.info.head
    number = states.number_of(teacher)
    queries, held = ([], entries) if number is None else states.tokens.queries(number, entries)
    shape = (*states.index.shape, head.hidden)
    if not queries:
        return kind.from_host(np.zeros(shape, NUMPY_DTYPES[head.dtype]))
    joined = teacher.copy.states(queries, kind)
    if not np.array_equal(held, entries):
        joined = joined[kind.from_host(np.searchsorted(held, entries).clip(max=len(held) - 1))]
    return joined.reshape(shape)


def teacher_of_row(states: TeacherStates, teachers: Sequence[Teacher]) -> Host:
    """As an index among those."""
    numbers = np.full(len(states.teachers) + 1, NO_TEACHER, np.int32)  # The last is for padding.
    for place, teacher in enumerate(teachers):
        if (number := states.number_of(teacher)) is not None:
            numbers[number] = place
    chosen: Host = numbers[states.tokens.teacher_of[states.index.reshape(-1)]]
    return chosen


def teachers_of(request: Request, hidden: Array) -> Teachers:
    """`hidden` is the student's."""
    states = request.teacher_hidden
    if states is None:
        return Teachers.of([], [])
    if not isinstance(states, TeacherStates):
        return Teachers.of([borrowed("teacher_head", request.teacher_head)], [states])
    check_rows("teacher_hidden", states.shape, tuple(hidden.shape[:-1]), has_width=True)
    kind = kind_of(hidden)
    return Teachers.of(
        [teacher.copy.head(kind) for teacher in states.teachers],
        [read_rows(states, teacher, kind) for teacher in states.teachers],
        teacher_of_row(states, states.teachers),
    )
