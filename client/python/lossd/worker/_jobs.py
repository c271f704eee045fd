"""What a worker and `lossd precompute` ask of whatever has a teacher's states."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias, runtime_checkable

from lossd._base.arrays import Host
from lossd._base.query import TeacherQuery
from lossd.v1 import teacher_pb2
from lossd.worker._head import ModelHead

Outcome: TypeAlias = Callable[[], Host | str]
"""Waits for a query's states, [scored, hidden], and gives them or why there are none."""


@dataclass(frozen=True)
class Job:
    query: TeacherQuery
    deliver: Callable[[TeacherQuery, Outcome], None]

    def settle(self, result: Host | str) -> None:
        """Delivers what needs no wait."""
        self.deliver(self.query, lambda: result)


def not_finite(dtype: object) -> str:
    return f"the teacher's hidden states are not finite in {dtype}"


@runtime_checkable
class Source(Protocol):
    """One version of a teacher: a transformers model, vLLM, or a folder."""

    spec: teacher_pb2.TeacherSpec
    """All but the head's reference."""
    head: ModelHead
    batch_tokens: int
    """How many to give it at a time."""

    def fault(self) -> str | None:
        """Why it is no longer this version, if it is not."""

    def run(self, jobs: Sequence[Job], stopping: Callable[[], bool]) -> None:
        """For one thread. Delivers every job, unless stopping. It raises if it cannot go on."""

    def flush(self) -> None:
        """Writes what it has yet to write."""
