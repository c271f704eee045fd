"""A teacher's head and states, brought into this process for an Engine."""

import itertools
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from lossd import _core
from lossd._base.arrays import NUMPY_DTYPES, Array, Host, Kind
from lossd._base.threads import spawn
from lossd._base.travel import Incoming, tensor_of
from lossd.head import BorrowedHead, HeadInfo, norm_settings
from lossd.v1 import teacher_pb2

_MOST_BYTES_AHEAD = 2 << 30


@dataclass(frozen=True)
class _Part:
    """One sequence's states within a download."""

    download: Future[Host]
    rows: slice
    order: int


class TeacherCopy:
    """The head comes once for each device. States stay from their prefetch until their use."""

    def __init__(self, client: _core.Client, teacher: _core.Teacher) -> None:
        self.kind: Kind | None = None
        """Of the arrays with which an Engine last used it."""
        self._client, self._teacher = client, teacher
        self._described = teacher_pb2.TeacherInfo.FromString(teacher.info)
        self._spec = self._described.head
        self._incarnation: int | None = self._described.incarnation
        self._info = HeadInfo.from_proto(self._spec)
        self._row_bytes = self._info.hidden * NUMPY_DTYPES[self._info.dtype].itemsize
        self._heads: dict[Kind, BorrowedHead] = {}
        self._reading_head, self._lock = threading.Lock(), threading.Lock()
        self._parts: dict[bytes, _Part] = {}  # By the sequence's tokens.
        self._last_used: dict[bytes, _Part] = {}  # Several calls may take slices of one batch.
        self._orders = itertools.count()

    def head(self, kind: Kind) -> BorrowedHead:
        with self._reading_head:
            self.kind = kind
            if kind not in self._heads:
                self._heads[kind] = self._read_head(kind)
            return self._heads[kind]

    def start(self, sequences: Sequence[Host], kind: Kind) -> None:
        """Begins to download those that it lacks, if there is room for them."""
        with self._lock:
            wanted = self._lacking(sequences)
            room = _MOST_BYTES_AHEAD // self._row_bytes - sum(map(len, wanted.values()))
            if self._rows_held() > room:  # Those that were passed over will hardly be used now.
                reached = max((part.order for part in self._last_used.values()), default=-1)
                self._parts = {key: it for key, it in self._parts.items() if it.order > reached}
            if self._rows_held() <= room:
                self._parts |= self._download(wanted, kind)

    def states(self, sequences: Sequence[Host], kind: Kind) -> Array:
        """[their tokens, hidden], end to end. There must be at least one."""
        keys = [tokens.tobytes() for tokens in sequences]
        if self._described.spec.stored:
            self._forget_if_made_anew()
        with self._lock:
            begun = [self._parts.get(key) or self._last_used.get(key) for key in keys]
        # What went wrong ahead of need may have passed.
        good = {
            k: it for k, it in zip(keys, begun, strict=True) if it and not it.download.exception()
        }
        others = {k: tokens for k, tokens in zip(keys, sequences, strict=True) if k not in good}
        parts = good | self._download(others, kind)
        hosts = [parts[key].download.result()[parts[key].rows] for key in keys]
        with self._lock:
            self._last_used = parts
            self._parts = {key: it for key, it in self._parts.items() if key not in parts}
        return kind.join(hosts)

    def _forget_if_made_anew(self) -> None:
        """A worker's version stands for its states. A stored one may be made anew with others."""
        own, listed = self._described.spec, self._client.list_teachers()
        incarnations = (
            info.incarnation
            for info in map(teacher_pb2.TeacherInfo.FromString, listed)
            if (info.spec.name, info.spec.version) == (own.name, own.version)
        )
        now = next(incarnations, None)
        with self._lock:
            if now is None or now != self._incarnation:
                self._incarnation, self._parts, self._last_used = now, {}, {}

    def _rows_held(self) -> int:
        return sum(part.rows.stop - part.rows.start for part in self._parts.values())

    def _lacking(self, sequences: Sequence[Host]) -> dict[bytes, Host]:
        named = {tokens.tobytes(): tokens for tokens in sequences}
        return {key: tokens for key, tokens in named.items() if key not in self._parts}

    def _download(self, sequences: dict[bytes, Host], kind: Kind) -> dict[bytes, _Part]:
        if not sequences:
            return {}
        offsets = np.cumsum([0, *map(len, sequences.values())])
        ids = np.concatenate(list(sequences.values()))
        tokens = _core.TeacherTokens([self._teacher], ids, None, offsets)
        room = Incoming(kind, (len(ids), self._info.hidden), self._info.dtype)

        def read() -> Host:
            self._client.read_teacher_states(tokens, room.tensor)
            return room.host

        download, order = spawn(read), next(self._orders)
        ranges = itertools.starmap(slice, itertools.pairwise(offsets.tolist()))
        return {key: _Part(download, it, order) for key, it in zip(sequences, ranges, strict=True)}

    def _read_head(self, kind: Kind) -> BorrowedHead:
        info = self._info
        parts = (
            Incoming(kind, (info.vocab, info.hidden), info.dtype),
            Incoming(kind, (info.vocab,), "float32") if info.has_bias else None,
            Incoming(kind, (2, info.hidden), "float32") if info.norm else None,
        )
        for part in filter(None, parts):
            part.begin()
        self._client.read_teacher_head(self._teacher, *map(tensor_of, parts))
        weight, bias, norm = (part and part.end() for part in parts)
        of_norm = norm_settings(self._spec.norm) if info.norm else ()
        return BorrowedHead(weight, bias, info.logit_scale, info.softcap, norm, of_norm)
