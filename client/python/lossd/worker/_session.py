"""A worker's stream to one server."""

import functools
import queue
from collections.abc import Callable, Sequence

from lossd import Client, errors
from lossd._base.log import logger
from lossd._base.query import TeacherQuery
from lossd._base.threads import Threads, spawn
from lossd._base.transfers import outgoing
from lossd._models.failures import summary
from lossd.v1 import teacher_pb2
from lossd.worker._jobs import Job, Outcome

log = logger("lossd.worker")


class Session:
    """Pulls go out behind the results before them, so a slow server is not asked for more."""

    def __init__(
        self,
        client: Client,
        spec: teacher_pb2.TeacherSpec,
        pull_tokens: int,
        fail: Callable[[errors.Error], None],
    ) -> None:
        """Returns once the server has accepted the spec."""
        self.version, self.ended = spec.version, False
        self._native = client.native.teach(spec.SerializeToString())
        self._pull_tokens, self._fail = pull_tokens, fail
        self._outbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

    def run(self, on_work: Callable[["Session", Sequence[Job]], object], threads: Threads) -> None:
        """Ends only with an error: that of the stream."""
        spawn(self._send, among=threads)
        self.pull()
        try:
            while True:
                work = teacher_pb2.Work.FromString(self._native.receive())
                queries = [TeacherQuery.of(each.token_ids, each.scored) for each in work.sequences]
                on_work(self, [Job(each, self._deliver) for each in queries])
        finally:
            self.ended = True
            self._outbox.put(None)

    def pull(self) -> None:
        self._outbox.put(functools.partial(self._native.pull, self._pull_tokens))

    def _deliver(self, query: TeacherQuery, outcome: Outcome) -> None:
        if not self.ended:
            self._outbox.put(functools.partial(self._send_result, query, outcome))

    def _send(self) -> None:
        """Runs while the next batch is computed."""
        try:
            for send in iter(self._outbox.get, None):
                send()
        except Exception as error:  # A GPU reports a fault to whoever next waits for it.
            self._fail(errors.Unavailable(f"the model no longer runs: {summary(error)}"))

    def _send_result(self, query: TeacherQuery, outcome: Outcome) -> None:
        states, ids, scored = outcome(), query.tokens.tolist(), query.bounds.tolist()
        if isinstance(states, str):
            log.warning("a sequence of %d tokens failed: %s", len(ids), states)
            self._native.send_failure(ids, states.encode(errors="replace").decode(), scored)
        else:
            self._native.send_states(ids, outgoing(states), scored)
