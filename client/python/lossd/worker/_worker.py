"""A model, served as a teacher to every server behind an address."""

from __future__ import annotations

import contextlib
import os
import queue
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lossd import Client, Credentials, Head, errors, tokenizer_fingerprint
from lossd._base.log import logger
from lossd._base.progress import transfer_bar
from lossd._base.threads import Threads, spawn
from lossd._folder.folder import Folder
from lossd.client import address_or_default
from lossd.v1 import teacher_pb2
from lossd.worker._jobs import Job, Source
from lossd.worker._replicas import Replicas
from lossd.worker._runner import Runner
from lossd.worker._session import Session
from lossd.worker._stored import FolderSource, StoringSource
from lossd.worker._version import Version

log = logger("lossd.worker")

_PARTING_SECONDS = 5.0
_POLL_SECONDS = 0.005


def source_of(
    name: str, model: Any, tokenizer: Any, batch_tokens: int | None, private: bool
) -> Source:
    if isinstance(model, Source):
        return model
    fingerprint = b"" if tokenizer is None else tokenizer_fingerprint(tokenizer)
    return Runner(Version(name, model, fingerprint, not private), batch_tokens)


class Worker:
    """Serves a model as a teacher from its own threads, after start() or in a `with` block.

    Constructing it checks the model, and raises InvalidArgument for one that cannot be a teacher.
    If it meets a final refusal, wait() raises that, and so does the end of the block.

    Call `torch.backends.cuda.enable_cudnn_sdp(False)` in a process that serves a model, as `lossd
    teacher` does, because cuDNN builds a plan for each new shape of batch.

    Args:
        name: what trainers call the teacher.
        model: a transformers causal language model, with or without PEFT's adapters. It is put in
            evaluation mode. If it is changed, or put in training mode, sequences fail until
            refresh(). With `states` it may be None, and the tokenizer is then the folder's.
        tokenizer: as lossd.tokenizer_fingerprint takes it. With None, trainers must pass None too.
        address: as for Client. The worker dials every replica.
        credentials: as for Client.
        batch_tokens: the most in one forward pass; a longer sequence runs alone.
            Default: 8192 on a GPU, and 2048 on the CPU.
        ready_file: exists while the worker is registered with at least one server.
        private: nothing else can reach the model, so its weights need not be read again after each
            pass to see that they are unchanged.
        states: a folder of states. The model runs only what that lacks, which is added to it.
    """

    def __init__(
        self,
        name: str,
        model: Any,
        tokenizer: Any,
        *,
        address: str | None = None,
        credentials: Credentials | None = None,
        batch_tokens: int | None = None,
        ready_file: str | os.PathLike[str] | None = None,
        private: bool = False,
        states: str | os.PathLike[str] | None = None,
    ) -> None:
        if batch_tokens is not None and batch_tokens < 1:
            raise errors.InvalidArgument(f"batch_tokens is {batch_tokens}, but must be at least 1")

        def read_model() -> Source:
            if model is None and states is not None:
                return FolderSource(Folder(states), name, batch_tokens)
            source = source_of(name, model, tokenizer, batch_tokens, private)
            return source if states is None else StoringSource(source, states)

        self._read_model, self._current = read_model, read_model()
        self._using_model = threading.Lock()
        self._published = {self.version}
        self._first_head = b""  # Stays listed, since `lossd put-head` may keep the same one.
        self._ready_file = None if ready_file is None else Path(ready_file)
        self._threads = Threads()
        self._replicas = Replicas(
            address_or_default(address),
            credentials or Credentials(),
            self._serve,
            self._end,
            self._threads,
        )
        self._inbox: queue.SimpleQueue[tuple[Session, Sequence[Job]] | None] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._servers: dict[str, Client] = {}
        self._started = self._ended = self._computing = False
        self._error: BaseException | None = None

    def __enter__(self) -> Worker:
        self.start()
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        self.stop()
        if kind is None:
            self.wait()

    @property
    def version(self) -> bytes:
        """The model's version when the worker was constructed, or last refreshed."""
        return self._current.spec.version

    @property
    def servers(self) -> list[str]:
        """The servers with which the worker is registered now."""
        with self._changed:
            return sorted(self._servers)

    def start(self) -> None:
        """Returns at once. Servers that do not answer are tried again for as long as it runs."""
        with self._changed:
            if self._started or self._ended:
                raise errors.FailedPrecondition("a worker can be started only once")
            self._started = self._computing = True
        spawn(self._compute, among=self._threads)
        self._replicas.start()

    def refresh(self) -> bytes:
        """Publishes the model as it is now, in evaluation mode, and returns that version.

        The servers with which the worker was registered have it when this returns, unless they have
        gone. The worker stops serving the last version, so trainers must name the teacher again.
        """
        if self.wait(0):
            raise errors.FailedPrecondition("a worker that has been stopped cannot be refreshed")
        with self._using_model:
            self._current.flush()
            last, current = self.version, self._read_model()
            with self._changed:
                self._current = current
                clients = list(self._servers.values())
            if current.spec.version == last:
                return last
            for client in clients:
                self._drop_own_versions(client, last)
            self._published.add(current.spec.version)
            self._replicas.redial(clients)
        self.wait(0)
        return current.spec.version

    def _drop_own_versions(self, client: Client, last: bytes) -> None:
        """Those that no other worker serves. Or their heads would fill the server."""
        name = self._current.spec.name
        with contextlib.suppress(errors.Error):
            own = [
                it
                for it in client.list_teachers()
                if it.name == name and it.version in self._published
            ]
            # The last goes last, since that ends the session and closes the client.
            for each in sorted(own, key=lambda it: it.version == last):
                if each.workers <= (each.version == last):
                    client.drop_teacher(name, each.version)

    def wait(self, timeout: float | None = None) -> bool:
        """Waits for the worker to end, and says whether it has. Raises any error that ended it."""
        with self._changed:
            self._changed.wait_for(lambda: self._ended, timeout)
            if self._error is not None:
                raise self._error
            return self._ended

    def stop(self) -> None:
        """Hands its work back to the servers, and waits for the forward pass that is running."""
        self._end(None)
        with self._changed:
            self._changed.wait_for(lambda: not self._computing)
        self._threads.join(_PARTING_SECONDS)

    def _end(self, error: BaseException | None) -> None:
        with self._changed:
            if self._ended:
                return
            self._ended, self._error = True, error
            self._changed.notify_all()
            self._servers.clear()
            if self._ready_file is not None:
                self._ready_file.unlink(missing_ok=True)
        self._inbox.put(None)
        self._replicas.close()

    def _set_registered(self, client: Client, registered: bool) -> None:
        with self._changed:
            if self._ended:
                return
            if registered:
                self._servers[client.address] = client
            else:
                self._servers.pop(client.address, None)
            if self._ready_file is not None and self._servers:
                self._ready_file.touch()
            elif self._ready_file is not None:
                self._ready_file.unlink(missing_ok=True)

    def _serve(self, client: Client) -> None:
        source = self._current
        try:
            self._serve_version(client, source)
        except errors.Error:
            if source.spec.version == self.version:
                raise
            self._replicas.wait_for_redial(client)  # Or that would cut the next upload short.

    def _upload_head(self, client: Client, source: Source) -> Head:
        """Its memory is the model's, so it is that version's only if the model is unchanged."""

        def check() -> None:
            if fault := source.fault():
                raise errors.Unavailable(fault)

        check()
        try:
            with transfer_bar(f"head to {client.address}", source.head.weight.nbytes) as bar:
                return source.head.put(client, source.spec.name, progress=bar.update)
        finally:
            check()

    def _confirm(self, client: Client, session: Session, head: Head) -> None:
        """A name stands for a new version once the server has seen its worker ask for work."""
        with contextlib.suppress(errors.Error):
            if head.info.version != self._first_head:
                head.release()  # The teacher keeps it, and now it goes when the teacher does.
            while not session.ended and not any(
                each.version == session.version and each.workers for each in client.list_teachers()
            ):
                time.sleep(_POLL_SECONDS)
        self._replicas.settle(client)

    def _serve_version(self, client: Client, source: Source) -> None:
        head, spec = self._upload_head(client, source), teacher_pb2.TeacherSpec()
        self._first_head = self._first_head or head.info.version
        spec.CopyFrom(source.spec)
        spec.head.CopyFrom(head.info.ref())
        session = None
        try:
            session = Session(client, spec, source.batch_tokens, self._end)
            self._set_registered(client, True)
            log.info("serving %r, version %s, to %s", spec.name, spec.version.hex(), client.address)
            spawn(self._confirm, client, session, head)
            session.run(lambda *work: self._inbox.put(work), self._threads)
        except errors.Unauthenticated:  # A token file may hold its successor by now.
            raise errors.Unavailable("the session's token was withdrawn") from None
        except errors.NotFound as error:
            if session is not None:
                raise
            raise errors.Unavailable(f"it lost the head just after its upload: {error}") from None
        finally:
            self._set_registered(client, False)

    def _compute(self) -> None:
        """Runs together whatever has come from all servers, having asked each for its next."""
        try:
            while not self._ended:
                arrived = [self._inbox.get()]
                arrived += [self._inbox.get() for _ in range(self._inbox.qsize())]
                with self._using_model:
                    jobs: list[Job] = []
                    for session, work in filter(None, arrived):
                        if not session.ended and session.version == self.version:
                            session.pull()
                            jobs += work
                    self._current.run(jobs, stopping=lambda: self._ended)
            self._current.flush()
        except BaseException as error:
            self._end(error)
            self._error = self._error or error  # A flush after stop() may fail.
        finally:
            with self._changed:
                self._computing = False
                self._changed.notify_all()
