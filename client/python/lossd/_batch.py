"""A call's inputs on the host, without the ignored rows, and the way back for its results."""

import math
from collections.abc import Mapping

import numpy as np

from lossd._arrays import Array, Host, dtype_name, float_dtype, kind_of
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


def _small(name: str, array: Array) -> Host:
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
        vocab: int,
        ignore_index: int,
    ) -> None:
        self.kind = kind_of(hidden)
        shape = tuple(self.kind.adopt(hidden).shape)
        if len(shape) < 2:
            raise InvalidArgument(
                f"hidden has shape {shape}, but must be [rows, hidden] or [batch, length, hidden]"
            )
        self.shape, self.total_rows = shape[:-1], math.prod(shape[:-1])
        tensors = {name: _small(name, array) for name, array in small.items()}
        for name in tensors.keys() & PER_ROW:
            self._check_rows(name, tensors[name].shape)
            tensors[name] = tensors[name].reshape(-1)
        if on_sequences and len(self.shape) == 2 and "sequence_offsets" not in tensors:
            tensors["sequence_offsets"] = np.arange(self.shape[0] + 1) * self.shape[1]
        for name in tensors.keys() & PER_SEQUENCE:
            if tensors[name].shape[1:] == (1,):
                tensors[name] = tensors[name][:, 0]
        if "kl_baseline" in tensors and tensors["kl_baseline"].size == 1:
            sequences = max(np.size(tensors.get("sequence_offsets", ())) - 1, 0)
            tensors["kl_baseline"] = np.full(sequences, tensors["kl_baseline"].item(), np.float32)
        self.tensors = tensors
        self.live_rows: Host | None = None
        if "labels" in tensors:
            self._drop_ignored(vocab, ignore_index)

    def add_hidden(self, name: str, array: Array, head: HeadInfo, dtype: object = None) -> str:
        """Adds hidden states, cast to `dtype` if one is given, and returns their own dtype."""
        kind = kind_of(array)
        array = kind.adopt(array)
        self._check_rows(name, tuple(array.shape[:-1]), f"has shape {tuple(array.shape)}")
        own = float_dtype(name, dtype or array.dtype)
        # Widening loses nothing. Any other difference is the server's to refuse.
        host = kind.to_host(array, "float32" if head.dtype == "float32" else own, self.live_rows)
        self.tensors[name] = host.reshape(math.prod(host.shape[:-1]), host.shape[-1])
        return own

    def add_top(self, name: str, array: Array) -> None:
        """Adds an input that has k entries for each row."""
        kind = kind_of(array)
        array = kind.adopt(array)
        self._check_rows(name, tuple(array.shape[:-1]), f"has shape {tuple(array.shape)}")
        host = _small(name, kind.to_host(array, None, self.live_rows))
        self.tensors[name] = host.reshape(math.prod(host.shape[:-1]), host.shape[-1])

    def select_states(self, states: TeacherStates) -> teacher_pb2.TeacherStates:
        self._check_rows("teacher_hidden", states.shape[:-1], f"has shape {states.shape}")
        return states.to_proto(self.live_rows)

    def select(self, name: str, array: Array) -> Host:
        """The live rows' entries of one more per-row array."""
        host = _small(name, array)
        self._check_rows(name, host.shape)
        host = host.reshape(-1)
        return host if self.live_rows is None else host[self.live_rows]

    def restore_rows(self, host: Host) -> Array:
        """[live rows, width] as an array of the caller's kind and shape, zero in ignored rows."""
        if self.live_rows is None:
            whole = self.kind.from_host(host)
        else:
            whole = self.kind.scatter(host, self.live_rows, self.total_rows)
        return whole.reshape(*self.shape, host.shape[1])

    def restore_series(self, values: Host) -> Array:
        if self.live_rows is not None:
            whole = np.full(self.total_rows, -1 if values.dtype.kind == "i" else 0, values.dtype)
            whole[self.live_rows] = values
            values = whole
        return self.kind.from_host(values.reshape(self.shape))

    def _check_rows(self, name: str, shape: tuple[int, ...], described: str = "") -> None:
        flat = len(shape) == 1 or (len(self.shape) == 1 and len(shape) > 0)
        if shape != self.shape and not (flat and math.prod(shape) == self.total_rows):
            raise InvalidArgument(
                f"{name} {described or f'has shape {shape}'}, but hidden has rows of shape "
                f"{self.shape}; it needs one entry for each row, and labels are not shifted"
            )

    def _drop_ignored(self, vocab: int, ignore_index: int) -> None:
        """Also checks what the server could only report with the wrong row numbers."""
        live = np.zeros(self.total_rows, bool)
        for name in self.tensors.keys() & LABELS:
            labels = self.tensors[name]
            counted = labels != ignore_index
            for row in np.flatnonzero(counted & ((labels < 0) | (labels >= vocab)))[:1]:
                raise InvalidArgument(
                    f"{name} has {labels[row]} in row {row}, but a label must be in "
                    f"[0, {vocab}) or ignore_index, {ignore_index}"
                )
            live |= counted
        if live.all():
            return
        self.live_rows = np.flatnonzero(live)
        for name in self.tensors.keys() & PER_ROW:
            self.tensors[name] = self.tensors[name][self.live_rows]
        if (offsets := self.tensors.get("sequence_offsets")) is not None:
            ends = (offsets[0], offsets[-1]) if offsets.ndim == 1 and len(offsets) else None
            if ends != (0, self.total_rows) or (np.diff(offsets) < 0).any():
                raise InvalidArgument(
                    "sequence_offsets must start at 0, never fall, and end at the number of rows, "
                    f"{self.total_rows}"
                )
            self.tensors["sequence_offsets"] = np.searchsorted(self.live_rows, offsets)
