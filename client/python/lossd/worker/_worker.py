"""A model, served as a teacher to every server behind an address."""

from __future__ import annotations

import logging
import os
import queue
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lossd import Client, Credentials, errors
from lossd._base.progress import transfer_bar
from lossd._base.threads import spawn
from lossd.client import address_or_default
from lossd.v1 import teacher_pb2
from lossd.worker._checks import check_model
from lossd.worker._head import head_of
from lossd.worker._replicas import Replicas
from lossd.worker._runner import Job, Runner
from lossd.worker._session import Session
from lossd.worker._spec import describe

log = logging.getLogger("lossd.worker")

_BATCH_TOKENS_ON_CPU, _BATCH_TOKENS_ON_GPU = 2048, 8192


class Worker:
    """Serves from threads of its own, between start() and stop() or within a `with` block.

    Constructing it checks the model, and raises InvalidArgument for one that cannot be a teacher.
    If it meets a final refusal, wait() raises that, and so does the end of the block.

    Args:
        name: what trainers call the teacher.
        model: a transformers causal language model. It is put in evaluation mode, and its weights
            must not change afterwards.
        tokenizer: as lossd.tokenizer_fingerprint takes it. With None, trainers must pass None too.
        address, credentials: as for Client. The worker dials every replica.
        batch_tokens: the most in one forward pass, padding included; a longer sequence runs alone.
            Default: 8192 on a GPU, and 2048 on the CPU.
        ready_file: exists while the worker is registered with at least one server.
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
    ) -> None:
        if batch_tokens is not None and batch_tokens < 1:
            raise errors.InvalidArgument(f"batch_tokens is {batch_tokens}, but must be at least 1")
        self._head = head_of(model.eval())
        check_model(model, self._head)
        self._spec = describe(name, model, tokenizer)
        self.version: bytes = self._spec.version
        default = _BATCH_TOKENS_ON_GPU if self._head.weight.is_cuda else _BATCH_TOKENS_ON_CPU
        self._batch_tokens = batch_tokens or default
        self._runner = Runner(model, self._head.weight.dtype, self._batch_tokens)
        self._ready_file = None if ready_file is None else Path(ready_file)
        self._replicas = Replicas(
            address_or_default(address), credentials or Credentials(), self._serve, self._end
        )
        self._inbox: queue.SimpleQueue[tuple[Session, Sequence[Job]] | None] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._servers: set[str] = set()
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
    def servers(self) -> list[str]:
        """Those with which it is registered now."""
        with self._changed:
            return sorted(self._servers)

    def start(self) -> None:
        """Returns at once. Servers that do not answer are tried again for as long as it runs."""
        with self._changed:
            if self._started or self._ended:
                raise errors.FailedPrecondition("a worker can be started only once")
            self._started = self._computing = True
        spawn(self._compute)
        self._replicas.start()

    def wait(self, timeout: float | None = None) -> bool:
        """Until the worker ends, and says whether it has. Raises what ended it, if not stop()."""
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

    def _set_registered(self, server: str, registered: bool) -> None:
        with self._changed:
            if self._ended:
                return
            (self._servers.add if registered else self._servers.discard)(server)
            if self._ready_file is not None and self._servers:
                self._ready_file.touch()
            elif self._ready_file is not None:
                self._ready_file.unlink(missing_ok=True)
        if registered:
            log.info("serving %r, version %s, to %s", self._spec.name, self.version.hex(), server)

    def _serve(self, client: Client) -> None:
        server, spec = client.address, teacher_pb2.TeacherSpec()
        with transfer_bar(f"head to {server}", self._head.weight.nbytes) as bar:
            head = self._head.put(client, self._spec.name, progress=bar.update)
        spec.CopyFrom(self._spec)
        spec.head.CopyFrom(head.info.ref())
        session = None
        try:
            session = Session(client, spec, self._batch_tokens, self._end)
            self._set_registered(server, True)
            session.run(on_work=lambda *work: self._inbox.put(work))
        except errors.Unauthenticated:  # A token file may hold its successor by now.
            raise errors.Unavailable("the session's token was withdrawn") from None
        except errors.NotFound as error:
            if session is not None:
                raise
            raise errors.Unavailable(f"it lost the head just after its upload: {error}") from None
        finally:
            self._set_registered(server, False)

    def _compute(self) -> None:
        """Runs together whatever has come from all servers, having asked each for its next."""
        try:
            while not self._ended:
                arrived = [self._inbox.get()]
                arrived += [self._inbox.get() for _ in range(self._inbox.qsize())]
                jobs: list[Job] = []
                for session, work in filter(None, arrived):
                    if not session.ended:
                        session.pull()
                        jobs += work
                self._runner.run(jobs, stopping=lambda: self._ended)
        except BaseException as error:
            self._end(error)
        finally:
            with self._changed:
                self._computing = False
                self._changed.notify_all()
