"""A sequence for a teacher to read, and the tokens whose states are wanted."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lossd._base.kind import Host


@dataclass(frozen=True, eq=False)
class TeacherQuery:
    tokens: Host
    """In int32."""
    scored: Host
    """A bool for each token. The states have a row for each that is true."""

    @staticmethod
    def of(tokens: Sequence[int] | Host, bounds: Sequence[int] | Host = ()) -> TeacherQuery:
        """From teacher.proto's bounds of the scored runs. With none, every token is scored."""
        own = np.array(tokens, np.int32)
        if not len(bounds):
            return TeacherQuery(own, np.ones(len(own), bool))
        return TeacherQuery(own, np.searchsorted(bounds, np.arange(len(own)), "right") % 2 == 1)

    @functools.cached_property
    def bounds(self) -> Host:
        return np.flatnonzero(np.diff(self.scored, prepend=False, append=False)).astype(np.int32)

    @functools.cached_property
    def rows(self) -> int:
        return int(np.count_nonzero(self.scored))

    @functools.cached_property
    def key(self) -> tuple[bytes, bytes]:
        """Equal for equal queries."""
        return self.tokens.tobytes(), self.bounds.tobytes()

    def __len__(self) -> int:
        return len(self.tokens)
