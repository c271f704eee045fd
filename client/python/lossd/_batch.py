"""A call's inputs on the host, without the ignored rows."""

from collections.abc import Mapping

import numpy as np

from lossd._arrays import Array, Host, float_dtype, kind_of
from lossd._inputs import LABELS, PER_ROW, PER_SEQUENCE, check_inputs, check_rows, small_input
from lossd._rows import Rows, check_offsets
from lossd.errors import InvalidArgument
from lossd.head import HeadInfo
from lossd.teacher_states import TeacherStates
from lossd.v1 import teacher_pb2


class Batch:
    """`tensors` holds what travels, by the protocol's names."""

    def __init__(
        self,
        hidden: Array,
        small: Mapping[str, Array],
        on_sequences: bool,
        head: HeadInfo,
        vocab: int,
        ignore_index: int,
    ) -> None:
        """`vocab` is the head's, unless the call cuts it."""
        kind = kind_of(hidden)
        shape = tuple(kind.adopt(hidden).shape)
        tensors = {name: small_input(name, array) for name, array in small.items()}
        check_inputs(shape, head.vocab, tensors)
        self.rows = Rows(shape[:-1], kind)
        for name in tensors.keys() & {*PER_ROW, *PER_SEQUENCE}:
            tensors[name] = tensors[name].reshape(-1)
        if on_sequences and len(shape) == 3 and "sequence_offsets" not in tensors:
            tensors["sequence_offsets"] = np.arange(shape[0] + 1) * shape[1]
        if "kl_baseline" in tensors and tensors["kl_baseline"].size == 1:
            sequences = max(np.size(tensors.get("sequence_offsets", ())) - 1, 0)
            tensors["kl_baseline"] = np.full(sequences, tensors["kl_baseline"].item(), np.float32)
        self.tensors = tensors
        # The server explains a head that does not fit. Its labels would only seem to be at fault.
        if "labels" in tensors and shape[-1] == head.hidden:
            self._drop_ignored(vocab, ignore_index)

    def add_hidden(self, name: str, array: Array, head: HeadInfo, dtype: object = None) -> str:
        """Adds hidden states, cast to `dtype` if one is given, and returns their own dtype."""
        array = kind_of(array).adopt(array)
        check_rows(name, array.shape, self.rows.shape, has_width=True)
        own = float_dtype(name, dtype or array.dtype)
        # Widening loses nothing. Any other difference is the server's to refuse.
        self.tensors[name] = self.rows.to_host(array, "float32" if head.dtype == "float32" else own)
        return own

    def add_top(self, name: str, array: Array) -> None:
        """Adds an input that has k entries for each row."""
        array = kind_of(array).adopt(array)
        check_rows(name, array.shape, self.rows.shape, has_width=True)
        self.tensors[name] = small_input(name, self.rows.to_host(array))

    def select_states(self, states: TeacherStates) -> teacher_pb2.TeacherStates:
        check_rows("teacher_hidden", states.shape, self.rows.shape, has_width=True)
        return states.to_proto(self.rows.live)

    def select(self, name: str, array: Array) -> Host:
        """The live rows' entries of one more per-row array."""
        host = small_input(name, array)
        check_rows(name, host.shape, self.rows.shape)
        return self.rows.live_entries(host.reshape(-1))

    def _drop_ignored(self, vocab: int, ignore_index: int) -> None:
        """Also checks what the server could only report with the wrong row numbers."""
        live = np.zeros(self.rows.total, bool)
        for name in self.tensors.keys() & LABELS:
            labels = self.tensors[name]
            counted = labels != ignore_index
            for row in np.flatnonzero(counted & ((labels < 0) | (labels >= vocab)))[:1]:
                raise InvalidArgument(
                    f"{name} has {labels[row]} in row {row}, but a label must be in "
                    f"[0, {vocab}) or ignore_index, {ignore_index}"
                )
            live |= counted
        self.rows.keep(live)
        if self.rows.live is None:
            return
        for name in self.tensors.keys() & PER_ROW:
            self.tensors[name] = self.rows.live_entries(self.tensors[name])
        if (offsets := self.tensors.get("sequence_offsets")) is not None:
            check_offsets(offsets, self.rows.total, "rows")
            self.tensors["sequence_offsets"] = np.searchsorted(self.rows.live, offsets)
