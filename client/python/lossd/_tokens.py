"""A padded or packed batch of token ids, as the sequences that teachers read."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from lossd._arrays import Array, Host, dtype_name, kind_of
from lossd._link import Deadline
from lossd._rows import check_offsets
from lossd.errors import InvalidArgument
from lossd.v1 import teacher_pb2

if TYPE_CHECKING:
    from lossd.teacher import Teacher

PADDING = -1


def integers(name: str, array: Array) -> Host:
    """A copy, as int64."""
    host = kind_of(array).to_host(array)
    if host.dtype.kind not in "iu" and host.size:
        raise InvalidArgument(f"{name} is {dtype_name(host.dtype)}, but must be integers")
    return host.astype(np.int64)


class Tokens:
    """Immutable. `index` has the shape of input_ids, and each token's place once padding is out."""

    def __init__(
        self,
        teachers: Teacher | Sequence[Teacher],
        input_ids: Array,
        attention_mask: Array | None,
        sequence_offsets: Array | None,
    ) -> None:
        ids = integers("input_ids", input_ids)
        if ids.ndim not in (1, 2):
            raise InvalidArgument(
                f"input_ids has shape {ids.shape}, but must be [batch, length] or [length]"
            )
        kept = np.flatnonzero(_mask(attention_mask, ids.shape))
        self.index = np.full(ids.shape, PADDING)
        self.index.flat[kept] = np.arange(len(kept))
        self._ids = ids.reshape(-1)[kept]
        self._starts = np.searchsorted(kept, _offsets(sequence_offsets, ids))
        self.teachers, self._teacher_of = _assign(teachers, len(self._starts) - 1)

        vocabs = np.array([teacher.info.input_vocab for teacher in self.teachers])
        readers = np.repeat(self._teacher_of, np.diff(self._starts))
        for at in np.flatnonzero((self._ids < 0) | (self._ids >= vocabs[readers]))[:1]:
            info = self.teachers[readers[at]].info
            raise InvalidArgument(
                f"input_ids has {self._ids[at]} at {np.argwhere(self.index == at)[0].tolist()}, "
                f"but the teacher {info.name!r} takes ids in [0, {info.input_vocab})"
            )

    def prefetch(self) -> None:
        link = self.teachers[0].client.link
        tokens = self._to_proto(np.flatnonzero(np.diff(self._starts)))
        request = teacher_pb2.PrefetchRequest(tokens=tokens)
        link.unary_once("Prefetch", request, teacher_pb2.PrefetchResponse, Deadline(link.timeout))

    def select(self, index: Host) -> teacher_pb2.TeacherStates:
        """The states of those tokens. Sequences stay whole, so that the cache finds them."""
        sequence = np.searchsorted(self._starts, index, "right") - 1
        used, among_used = np.unique(sequence, return_inverse=True)
        lengths = np.diff(self._starts)[used]
        positions = index - self._starts[sequence] + (np.cumsum(lengths) - lengths)[among_used]
        return teacher_pb2.TeacherStates(tokens=self._to_proto(used), positions=positions.tolist())

    def _to_proto(self, sequences: Iterable[int]) -> teacher_pb2.TeacherTokens:
        tokens = teacher_pb2.TeacherTokens(teachers=[teacher.ref() for teacher in self.teachers])
        for i in sequences:
            ids = self._ids[self._starts[i] : self._starts[i + 1]]
            tokens.sequences.add(teacher=int(self._teacher_of[i]), token_ids=ids.tolist())
        return tokens


def _mask(attention_mask: Array | None, shape: tuple[int, ...]) -> Host:
    if attention_mask is None:
        return np.ones(shape, bool)
    mask = kind_of(attention_mask).to_host(attention_mask)
    if mask.shape != shape:
        raise InvalidArgument(f"attention_mask has shape {mask.shape}, but input_ids {shape}")
    if not np.array_equal(mask, mask.astype(bool)):
        raise InvalidArgument(
            "attention_mask must hold only 0 and 1; for packed sequences pass sequence_offsets"
        )
    return mask


def _offsets(sequence_offsets: Array | None, ids: Host) -> Host:
    if sequence_offsets is None:
        return np.arange(len(np.atleast_2d(ids)) + 1) * int(ids.shape[-1])
    offsets = integers("sequence_offsets", sequence_offsets)
    check_offsets(offsets, ids.size, "tokens")
    return offsets


def _assign(teachers: Teacher | Sequence[Teacher], sequences: int) -> tuple[list[Teacher], Host]:
    """The distinct teachers, and each sequence's index among them."""
    if callable(teachers):
        return [teachers], np.zeros(sequences, np.int64)
    if not all(map(callable, teachers)):
        raise InvalidArgument("each teacher must be what Client.teacher returned")
    if len(teachers) != sequences or not sequences:
        raise InvalidArgument(
            f"there are {len(teachers)} teachers for {sequences} sequences; each needs its own"
        )
    keys = [(teacher.info.name, teacher.info.version) for teacher in teachers]
    distinct = dict(zip(keys, teachers, strict=True))
    numbers = {key: number for number, key in enumerate(distinct)}
    return list(distinct.values()), np.array([numbers[key] for key in keys])
