"""Reads a teacher's head and states from its server."""

from collections.abc import Sequence

import numpy as np

from lossd import _core
from lossd._base.arrays import Host, Kind
from lossd._base.query import TeacherQuery
from lossd._base.transfers import Incoming, outgoing, tensor_of
from lossd.head import BorrowedHead, HeadInfo, norm_settings
from lossd.v1 import teacher_pb2


class ServedReader:
    def __init__(self, client: _core.Client, teacher: _core.Teacher) -> None:
        self._client, self._teacher = client, teacher
        self._described = teacher_pb2.TeacherInfo.FromString(teacher.info)
        self._info = HeadInfo.from_proto(self._described.head)
        self._incarnation: int | None = self._described.incarnation

    def read_head(self, kind: Kind) -> BorrowedHead:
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
        of_norm = norm_settings(self._described.head.norm) if info.norm else ()
        return BorrowedHead(weight, bias, info.logit_scale, info.softcap, norm, of_norm)

    def read_states(self, queries: Sequence[TeacherQuery], room: Host) -> None:
        offsets = np.cumsum([0, *map(len, queries)])
        ids = np.concatenate([each.tokens for each in queries], dtype=np.int64)
        scored = np.concatenate([each.scored for each in queries], dtype=np.int64)
        tokens = _core.TeacherTokens([self._teacher], ids, None, offsets, scored)
        self._client.read_teacher_states(tokens, outgoing(room))

    def has_changed(self) -> bool:
        """A worker's version stands for its states. A stored one may be made anew with others."""
        own = self._described.spec
        if not own.stored:
            return False
        incarnations = (
            info.incarnation
            for info in map(teacher_pb2.TeacherInfo.FromString, self._client.list_teachers())
            if (info.spec.name, info.spec.version) == (own.name, own.version)
        )
        last, self._incarnation = self._incarnation, next(incarnations, None)
        return self._incarnation is None or self._incarnation != last
