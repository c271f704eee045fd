"""A padded or packed batch of token ids, as the sequences that teachers read."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lossd import _core
from lossd._base.arrays import Array, Host, dtype_name, to_host
from lossd._base.query import TeacherQuery
from lossd.errors import InvalidArgument

NO_TEACHER = -1


def integers(name: str, array: Array) -> Host:
    """A copy, as int64."""
    host = to_host(array)
    if host.dtype.kind not in "iu" and host.size:
        raise InvalidArgument(f"{name} is {dtype_name(host.dtype)}, but must be integers")
    return np.array(host, np.int64, order="C")


def _mask(given: Array) -> Host:
    """Any value but 0 and 1 stays another, for the binding to refuse."""
    mask = to_host(given)
    return np.array(np.where(mask == 1, 1, 2 * (mask != 0)), np.int64, order="C")


@dataclass(frozen=True, eq=False)
class Layout:
    """The arrays of the C++ TeacherTokens. An entry is a place in the flattened ids."""

    ids: Host
    mask: Host | None
    offsets: Host | None
    scored: Host | None

    @staticmethod
    def of(ids: Array, mask: Array | None, offsets: Array | None, scored: Array | None) -> "Layout":
        own = integers("input_ids", ids)
        if scored is not None:
            scored = _mask(scored)
            if own.ndim and scored.shape == (*own.shape[:-1], own.shape[-1] - 1):
                scored = np.insert(scored, scored.shape[-1], 0, axis=-1)  # As shifted labels are.
        return Layout(
            own,
            None if mask is None else _mask(mask),
            None if offsets is None else integers("sequence_offsets", offsets),
            scored,
        )

    @functools.cached_property
    def starts(self) -> Host:
        """Each sequence's first entry, and then the end."""
        if self.offsets is not None:
            return self.offsets
        starts: Host = np.arange(math.prod(self.ids.shape[:-1]) + 1) * self.ids.shape[-1]
        return starts

    @functools.cached_property
    def sequence_of(self) -> Host:
        """For each entry."""
        return np.repeat(np.arange(len(self.starts) - 1), np.diff(self.starts))

    @functools.cached_property
    def is_read(self) -> Host:
        return np.ones(self.ids.size, bool) if self.mask is None else self.mask.reshape(-1) != 0

    @functools.cached_property
    def has_state(self) -> Host:
        return self.is_read if self.scored is None else self.is_read & (self.scored.flat[:] != 0)

    def queries(self, wanted: Host | None = None) -> list[TeacherQuery]:
        """Of every sequence, or of those that have a true in `wanted`."""
        spans = itertools.starmap(slice, itertools.pairwise(self.starts.tolist()))
        ids, read, scored = self.ids.reshape(-1).astype(np.int32), self.is_read, self.has_state
        return [
            TeacherQuery(ids[span][read[span]], scored[span][read[span]])
            for span in (spans if wanted is None else itertools.compress(spans, wanted))
        ]


class Tokens:
    """A Layout that has been checked, with each sequence's teacher. Immutable."""

    def __init__(
        self, teachers: Sequence[_core.Teacher], choices: Sequence[int], layout: Layout
    ) -> None:
        """`choices` has an index among the teachers for each sequence, or one for all."""
        self._teachers, self._choices, self.layout = teachers, np.array(choices), layout
        chosen = [teachers[choice] for choice in choices]
        self.native = _core.TeacherTokens(
            chosen, layout.ids, layout.mask, layout.offsets, layout.scored
        )

    @functools.cached_property
    def _reader_of(self) -> Host:
        chosen: Host = self._choices[self.layout.sequence_of % len(self._choices)]
        return chosen

    @functools.cached_property
    def teacher_of(self) -> Host:
        """For each entry. One that is padded, or not scored, has NO_TEACHER."""
        return np.where(self.layout.has_state, self._reader_of, NO_TEACHER)

    def queries(self, teacher: int, entries: Host | None = None) -> tuple[list[TeacherQuery], Host]:
        """That teacher's, or those with any of these entries; and the entries of their states."""
        own, sequence_of = self.teacher_of == teacher, self.layout.sequence_of
        wanted = np.zeros(len(self.layout.starts) - 1, bool)
        wanted[sequence_of[own if entries is None else entries[own[entries]]]] = True
        return self.layout.queries(wanted), np.flatnonzero(own & wanted[sequence_of])

    def only(self, teacher: int) -> "Tokens":
        """With the other teachers' tokens as padding."""
        own = self.layout
        mask = _mask(own.is_read & (self._reader_of == teacher)).reshape(own.ids.shape)
        return Tokens(
            [self._teachers[teacher]], [0], Layout(own.ids, mask, own.offsets, own.scored)
        )
