"""A call's inputs on the host, without the ignored rows."""

import math
from collections.abc import Mapping

import numpy as np

from lossd._arrays import Array, Host, dtype_name, float_dtype, kind_of
from lossd._rows import Rows, check_offsets
from lossd.errors import InvalidArgument
from lossd.head import HeadInfo
from lossd.teacher_states import TeacherStates
from lossd.v1 import teacher_pb2

LABELS = ("labels", "nll_labels")
PER_ROW = (
    *LABELS,
    "row_weights",
    "entropy_weights",
    "reference_log_probs",
    "old_log_probs",
    "sampling_ratios",
)
PER_SEQUENCE = (
    "desirable",
    "advantages",
    "kl_baseline",
    "reference_sequence_log_probs",
    "sequence_sampling_ratios",
)
SMALL_INPUTS = (*PER_ROW, *PER_SEQUENCE, "sequence_offsets", "class_weights")
TOP_K = ("teacher_top_ids", "teacher_top_log_probs")
_INTEGERS = (*LABELS, "sequence_offsets", "desirable", "teacher_top_ids")


def small_input(name: str, array: Array) -> Host:
    """A copy on the host, in the dtype that the protocol gives the input of that name."""
    host = kind_of(array).to_host(array)
    if name not in _INTEGERS:
        return host.astype(np.float32)
    if host.dtype.kind not in "iub" and name != "desirable" and host.size:
        raise InvalidArgument(f"{name} is {dtype_name(host.dtype)}, but must be integers")
    integers = host.astype(np.int64)
    if name == "desirable" and not np.array_equal(integers, host):
        raise InvalidArgument("desirable must hold only 0 and 1")
    return integers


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
        if len(shape) < 2:
            raise InvalidArgument(
                f"hidden has shape {shape}, but must be [rows, hidden] or [batch, length, hidden]"
            )
        self.rows = Rows(shape[:-1], kind)
        tensors = {name: small_input(name, array) for name, array in small.items()}
        if "labels" in tensors and self.rows.total != tensors["labels"].size == head.vocab:
            raise InvalidArgument(
                f"labels has {head.vocab} entries, one for each row of the weight, but hidden has "
                f"shape {shape}; the two may have changed places"
            )
        for name in tensors.keys() & PER_ROW:
            self._check_rows(name, tensors[name].shape)
            tensors[name] = tensors[name].reshape(-1)
        if on_sequences and len(shape) == 3 and "sequence_offsets" not in tensors:
            tensors["sequence_offsets"] = np.arange(shape[0] + 1) * shape[1]
        for name in tensors.keys() & PER_SEQUENCE:
            if tensors[name].shape[1:] == (1,):
                tensors[name] = tensors[name][:, 0]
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
        self._check_rows(name, tuple(array.shape), has_width=True)
        own = float_dtype(name, dtype or array.dtype)
        # Widening loses nothing. Any other difference is the server's to refuse.
        self.tensors[name] = self.rows.to_host(array, "float32" if head.dtype == "float32" else own)
        return own

    def add_top(self, name: str, array: Array) -> None:
        """Adds an input that has k entries for each row."""
        array = kind_of(array).adopt(array)
        self._check_rows(name, tuple(array.shape), has_width=True)
        self.tensors[name] = small_input(name, self.rows.to_host(array))

    def select_states(self, states: TeacherStates) -> teacher_pb2.TeacherStates:
        self._check_rows("teacher_hidden", states.shape, has_width=True)
        return states.to_proto(self.rows.live)

    def select(self, name: str, array: Array) -> Host:
        """The live rows' entries of one more per-row array."""
        host = small_input(name, array)
        self._check_rows(name, host.shape)
        return self.rows.live_entries(host.reshape(-1))

    def _check_rows(self, name: str, shape: tuple[int, ...], has_width: bool = False) -> None:
        given, rows = shape[:-1] if has_width else shape, self.rows
        flat = len(given) == 1 or (len(rows.shape) == 1 and len(given) > 0)
        if given != rows.shape and not (flat and math.prod(given) == rows.total):
            raise InvalidArgument(
                f"{name} has shape {shape}, but hidden has rows of shape {rows.shape}; "
                "it needs one entry for each row, and labels are not shifted"
            )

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
