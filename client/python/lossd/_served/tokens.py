"""A padded or packed batch of token ids, as the sequences that teachers read."""

import functools
from collections.abc import Sequence

import numpy as np

from lossd import _core
from lossd._base.arrays import Array, Host, dtype_name, to_host
from lossd.errors import InvalidArgument

NO_TEACHER = -1


def integers(name: str, array: Array) -> Host:
    """A copy, as int64."""
    host = to_host(array)
    if host.dtype.kind not in "iu" and host.size:
        raise InvalidArgument(f"{name} is {dtype_name(host.dtype)}, but must be integers")
    return np.array(host, np.int64, order="C")


def _mask(attention_mask: Array) -> Host:
    """Any value but 0 and 1 stays another, for the binding to refuse."""
    mask = to_host(attention_mask)
    return np.array(np.where(mask == 1, 1, 2 * (mask != 0)), np.int64, order="C")


class Tokens:
    """Immutable. An entry is a place in the flattened input_ids."""

    def __init__(
        self,
        teachers: Sequence[_core.Teacher],
        choices: Sequence[int],
        input_ids: Array,
        attention_mask: Array | None,
        sequence_offsets: Array | None,
    ) -> None:
        """`choices` has an index among the teachers for each sequence, or one for all."""
        self._teachers, self._choices = teachers, np.array(choices)
        self._ids = integers("input_ids", input_ids)
        self.shape = self._ids.shape
        self._mask = None if attention_mask is None else _mask(attention_mask)
        self._offsets = None
        if sequence_offsets is not None:
            self._offsets = integers("sequence_offsets", sequence_offsets)
        chosen = [teachers[choice] for choice in choices]
        self.native = _core.TeacherTokens(chosen, self._ids, self._mask, self._offsets)

    @functools.cached_property
    def _sequence_of(self) -> Host:
        entries = np.arange(self._ids.size)
        if self._offsets is None:
            return entries // max(self.shape[-1], 1)
        return np.searchsorted(self._offsets, entries, "right") - 1

    @functools.cached_property
    def teacher_of(self) -> Host:
        """For each entry. Padding has NO_TEACHER."""
        chosen: Host = self._choices[self._sequence_of % len(self._choices)]
        return chosen if self._mask is None else np.where(self._mask.flat, chosen, NO_TEACHER)

    def sequences(self, teacher: int, entries: Host | None = None) -> tuple[list[Host], Host]:
        """That teacher's, or those with any of these entries; and the entries that they have."""
        taken = self.teacher_of == teacher
        if entries is not None:
            taken &= np.isin(self._sequence_of, self._sequence_of[entries[taken[entries]]])
        own = np.flatnonzero(taken)
        cuts = np.flatnonzero(np.diff(self._sequence_of[own])) + 1
        return (np.split(self._ids.flat[own], cuts) if len(own) else []), own

    def only(self, teacher: int) -> "Tokens":
        """With the other teachers' tokens as padding."""
        mask = (self.teacher_of == teacher).reshape(self.shape)
        return Tokens([self._teachers[teacher]], [0], self._ids, mask, self._offsets)
