"""A teacher's head and states, brought into this process for an Engine."""

import itertools
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

from lossd._base.arrays import NUMPY_DTYPES, Array, Host, Kind
from lossd._base.query import TeacherQuery
from lossd._base.threads import spawn
from lossd.head import BorrowedHead, HeadInfo

_MOST_BYTES_AHEAD = 2 << 30

_Key = tuple[bytes, bytes]


class Reader(Protocol):
    """Where a teacher lies: on a server, or in a folder."""

    def read_head(self, kind: Kind) -> BorrowedHead: ...

    def read_states(self, queries: Sequence[TeacherQuery], room: Host) -> None:
        """Writes the states of their scored tokens to `room`, end to end."""

    def has_changed(self) -> bool:
        """Whether the teacher may have been replaced, with other states, since the last call."""


@dataclass(frozen=True)
class _Part:
    """One query's states within a download."""

    download: Future[Host]
    rows: slice
    order: int


class TeacherCopy:
    """The head comes once for each device. States stay from their prefetch until their use."""

    def __init__(self, reader: Reader, info: HeadInfo) -> None:
        self.kind: Kind | None = None
        """Of the arrays with which an Engine last used it."""
        self._reader, self._info = reader, info
        self._row_bytes = info.hidden * NUMPY_DTYPES[info.dtype].itemsize
        self._heads: dict[Kind, BorrowedHead] = {}
        self._reading_head, self._lock = threading.Lock(), threading.Lock()
        self._parts: dict[_Key, _Part] = {}
        self._last_used: dict[_Key, _Part] = {}  # Several calls may take slices of one batch.
        self._orders = itertools.count()

    def head(self, kind: Kind) -> BorrowedHead:
        with self._reading_head:
            self.kind = kind
            if kind not in self._heads:
                self._heads[kind] = self._reader.read_head(kind)
            return self._heads[kind]

    def start(self, queries: Sequence[TeacherQuery], kind: Kind) -> None:
        """Begins to download those that it lacks, if there is room for them."""
        with self._lock:
            wanted = {each.key: each for each in queries if each.key not in self._parts}
            room = _MOST_BYTES_AHEAD // self._row_bytes - sum(it.rows for it in wanted.values())
            if self._rows_held() > room:  # Drop prefetches older than the last one that was used.
                reached = max((part.order for part in self._last_used.values()), default=-1)
                self._parts = {key: it for key, it in self._parts.items() if it.order > reached}
            if self._rows_held() <= room:
                self._parts |= self._download(wanted, kind)

    def states(self, queries: Sequence[TeacherQuery], kind: Kind) -> Array:
        """[their scored tokens, hidden], end to end. There must be at least one."""
        keys, changed = [each.key for each in queries], self._reader.has_changed()
        with self._lock:
            if changed:
                self._parts, self._last_used = {}, {}
            begun = [self._parts.get(key) or self._last_used.get(key) for key in keys]
        # A prefetch that failed is tried again, since its cause may have gone.
        good = {
            k: it for k, it in zip(keys, begun, strict=True) if it and not it.download.exception()
        }
        parts = good | self._download({it.key: it for it in queries if it.key not in good}, kind)
        hosts = [parts[key].download.result()[parts[key].rows] for key in keys]
        with self._lock:
            self._last_used = parts
            self._parts = {key: it for key, it in self._parts.items() if key not in parts}
        return kind.join(hosts)

    def _rows_held(self) -> int:
        return sum(part.rows.stop - part.rows.start for part in self._parts.values())

    def _download(self, queries: dict[_Key, TeacherQuery], kind: Kind) -> dict[_Key, _Part]:
        if not queries:
            return {}
        offsets = [0, *itertools.accumulate(each.rows for each in queries.values())]
        room = kind.staging((offsets[-1], self._info.hidden), self._info.dtype)

        def read() -> Host:
            self._reader.read_states(list(queries.values()), room)
            return room

        download, order = spawn(read), next(self._orders)
        ranges = itertools.starmap(slice, itertools.pairwise(offsets))
        return {key: _Part(download, it, order) for key, it in zip(queries, ranges, strict=True)}
