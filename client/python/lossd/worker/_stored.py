"""Serves a folder of states, and has a model add to it what it lacks."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Sequence

import torch

from lossd._base.arrays import Host, kind_of
from lossd._base.query import TeacherQuery
from lossd._folder.folder import SHARD_TOKENS, Folder
from lossd.errors import Error, NotFound
from lossd.head import BorrowedHead
from lossd.v1 import teacher_pb2
from lossd.worker._head import ModelHead
from lossd.worker._jobs import Job, Outcome, Source

_BATCH_TOKENS = 32768
_MOST_SECONDS_UNWRITTEN = 30.0


def folder_for(path: str | os.PathLike[str], source: Source) -> Folder:
    head = source.head
    own = BorrowedHead(head.weight, head.bias, head.logit_scale, head.softcap)
    return Folder.for_adding(path, source.spec, own)


class FolderSource:
    """A Source without a model."""

    def __init__(self, folder: Folder, name: str, batch_tokens: int | None) -> None:
        self._folder, self.batch_tokens = folder, batch_tokens or _BATCH_TOKENS
        self.spec = teacher_pb2.TeacherSpec()
        self.spec.CopyFrom(folder.spec)
        self.spec.name = name
        head = folder.read_head(kind_of(torch.empty(0, device="cpu")))
        self.head = ModelHead(head.weight, head.bias, head.logit_scale, head.softcap)

    def fault(self) -> None:
        pass

    def flush(self) -> None:
        pass

    def run(self, jobs: Sequence[Job], stopping: Callable[[], bool]) -> None:
        for job, reason in _serve(self._folder, jobs):
            job.settle(reason)


def _serve(folder: Folder, jobs: Sequence[Job]) -> list[tuple[Job, str]]:
    """Returns those that it could not, and why."""

    def attempt(some: Sequence[Job]) -> list[tuple[Job, str]]:
        lacking = []
        for job in some:
            try:
                job.settle(folder.read(job.query))
            except NotFound as error:
                lacking.append((job, str(error)))
        return lacking

    if not (lacking := attempt(jobs)):
        return []
    folder.refresh()  # Another process may have added them.
    return attempt([job for job, _ in lacking])


class StoringSource:
    """A Source whose model runs only what the folder lacks."""

    def __init__(self, model: Source, path: str | os.PathLike[str]) -> None:
        self.spec, self.head, self.batch_tokens = model.spec, model.head, model.batch_tokens
        self._model, self._folder = model, folder_for(path, model)
        self._lock = threading.RLock()
        self._unwritten: dict[object, tuple[TeacherQuery, Host]] = {}
        self._tokens = 0
        self._timer: threading.Timer | None = None
        self._failure: Error | None = None

    def fault(self) -> str | None:
        return self._model.fault()

    def run(self, jobs: Sequence[Job], stopping: Callable[[], bool]) -> None:
        """Raises once a shard could not be written."""
        if self._failure is not None:
            raise self._failure
        lacking = [job for job, _ in _serve(self._folder, jobs)]
        kept = [Job(job.query, functools.partial(self._deliver, job)) for job in lacking]
        self._model.run(kept, stopping)

    def flush(self) -> None:
        self._write()
        if self._failure is not None:
            raise self._failure

    def _deliver(self, job: Job, query: TeacherQuery, outcome: Outcome) -> None:
        def keep() -> Host | str:
            if not isinstance(states := outcome(), str):
                self._keep(query, states)
            return states

        job.deliver(query, keep)

    def _keep(self, query: TeacherQuery, states: Host) -> None:
        with self._lock:
            self._unwritten[query.key] = query, states
            self._tokens += len(query)
            if self._tokens >= SHARD_TOKENS:
                self._write()
            elif self._timer is None:
                self._timer = threading.Timer(_MOST_SECONDS_UNWRITTEN, self._write)
                self._timer.daemon = True
                self._timer.start()

    def _write(self) -> None:
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
            sequences = list(self._unwritten.values())
            self._unwritten, self._tokens, self._timer = {}, 0, None
            try:
                if sequences:
                    self._folder.add(sequences)
            except Error as error:
                self._failure = error
