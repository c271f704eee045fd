"""A teacher's hidden states, named by their tokens and never held."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from lossd._arrays import Array, Host, kind_of
from lossd._threads import spawn
from lossd._tokens import PADDING, Tokens
from lossd.errors import InvalidArgument, reading_arguments
from lossd.v1 import teacher_pb2

if TYPE_CHECKING:
    from lossd.client import Client
    from lossd.teacher import Teacher


class TeacherStates:
    """Stands for teacher_model(input_ids).last_hidden_state, and is indexed like that tensor.

    Pass it as teacher_hidden, with no teacher_head. A row at a padded position must be ignored.
    """

    def __init__(self, tokens: Tokens, index: Host) -> None:
        self._tokens = tokens
        self._index = index  # For each row, its token's place in all the sequences, or PADDING.

    @staticmethod
    def of(
        teachers: Teacher | Sequence[Teacher],
        input_ids: Array,
        attention_mask: Array | None = None,
        *,
        sequence_offsets: Array | None = None,
        prefetch: bool = True,
    ) -> TeacherStates:
        """As Teacher.__call__, with one teacher for each sequence."""
        with reading_arguments():
            tokens = Tokens(teachers, input_ids, attention_mask, sequence_offsets)
        if prefetch:
            spawn(tokens.prefetch)  # Its failure goes unread: the call will meet the same one.
        return TeacherStates(tokens, tokens.index)

    @property
    def teachers(self) -> list[Teacher]:
        """Each one once."""
        return self._tokens.teachers

    @property
    def client(self) -> Client:
        return self.teachers[0].client

    @property
    def shape(self) -> tuple[int, ...]:
        """The last axis is the hidden size; of several teachers, the largest."""
        return *self._index.shape, max(teacher.info.head.hidden for teacher in self.teachers)

    @property
    def ndim(self) -> int:
        return self._index.ndim + 1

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
        return TeacherStates(self._tokens, np.asarray(self._index[tuple(parts)]))

    def reshape(self, *shape: Any) -> TeacherStates:
        """The last axis must stay the hidden one."""
        wanted = tuple(shape[0]) if len(shape) == 1 and np.iterable(shape[0]) else shape
        widths = {-1, *(teacher.info.head.hidden for teacher in self.teachers)}
        try:
            if wanted[-1] in widths:
                return TeacherStates(self._tokens, self._index.reshape(wanted[:-1]))
        except ValueError:
            pass
        raise InvalidArgument(f"{self!r} cannot take the shape {wanted} and keep its hidden axis")

    view = reshape

    def detach(self) -> TeacherStates:
        return self

    contiguous = detach

    def to_proto(self, rows: Host | None = None) -> teacher_pb2.TeacherStates:
        """For those rows, or all, with only the sequences that they use."""
        index = self._index.reshape(-1) if rows is None else self._index.reshape(-1)[rows]
        for at in np.flatnonzero(index == PADDING)[:1]:
            raise InvalidArgument(
                f"row {at if rows is None else rows[at]} of teacher_hidden is at a padded "
                "position, where the teacher has no state; give it the label ignore_index, or "
                "select rows with the attention mask"
            )
        return self._tokens.select(index)


def _index_part(part: Any) -> Any:
    if part is None or part is Ellipsis or isinstance(part, slice | int):
        return part
    return kind_of(part).to_host(part)


def _axes_taken(part: Any) -> int:
    if part is None or part is Ellipsis:
        return 0
    return part.ndim if isinstance(part, np.ndarray) and part.dtype == bool else 1
