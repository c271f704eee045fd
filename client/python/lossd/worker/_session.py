"""A worker's stream to one server."""

import logging
import queue
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import grpc
import numpy as np

from lossd import _wire, errors
from lossd._link import SERVICE, translate
from lossd.v1 import teacher_pb2
from lossd.worker._pretrained import summary
from lossd.worker._runner import Batch, Job

log = logging.getLogger("lossd.worker")


class Session:
    """Pulls go out behind the results before them, so a slow server is not asked for more."""

    def __init__(
        self, spec: teacher_pb2.TeacherSpec, pull_tokens: int, fail: Callable[[errors.Error], None]
    ) -> None:
        self.registered = False
        self.ended = False
        self._pull = teacher_pb2.TeachRequest(pull={"max_tokens": pull_tokens})
        self._fail = fail
        self._outbox: queue.SimpleQueue[Iterator[teacher_pb2.TeachRequest] | None]
        self._outbox = queue.SimpleQueue()
        self._outbox.put(iter([teacher_pb2.TeachRequest(spec=spec), self._pull]))

    def run(
        self,
        channel: grpc.Channel,
        on_registered: Callable[[], object],
        on_work: Callable[["Session", Sequence[Job]], object],
    ) -> None:
        """Ends only with an error: that of the stream."""
        call: Any = channel.stream_stream(SERVICE + "Teach")(self._messages())
        try:
            for message in call:
                response = teacher_pb2.TeachResponse.FromString(message)
                if response.HasField("registered"):
                    self.registered = True
                    on_registered()
                elif response.HasField("work"):
                    tokens = [np.array(s.token_ids, np.int32) for s in response.work.sequences]
                    on_work(self, [Job(each, self._deliver) for each in tokens])
        except grpc.RpcError as failure:
            raise translate(failure) from None
        finally:
            self.ended = True
            call.cancel()
            self._outbox.put(None)
        raise errors.Unavailable("the server ended the stream")

    def pull(self) -> None:
        self._outbox.put(iter([self._pull]))

    def _deliver(self, job: Job, outcome: tuple[Batch, int] | str) -> None:
        if not self.ended:
            self._outbox.put(_results(job, outcome))

    def _messages(self) -> Iterator[bytes]:
        """Runs on a thread of gRPC's, while the next batch is computed."""
        try:
            for requests in iter(self._outbox.get, None):
                for request in requests:
                    yield request.SerializeToString()
        except Exception as error:  # A GPU reports a fault to whoever next waits for it.
            self._fail(errors.Unavailable(f"the model no longer runs: {summary(error)}"))


def _results(job: Job, outcome: tuple[Batch, int] | str) -> Iterator[teacher_pb2.TeachRequest]:
    token_ids = job.tokens.tolist()
    states = outcome if isinstance(outcome, str) else outcome[0].read(outcome[1], len(token_ids))
    if isinstance(states, str):
        log.warning("a sequence of %d tokens failed: %s", len(token_ids), states)
        yield teacher_pb2.TeachRequest(failure={"token_ids": token_ids, "reason": states})
        return
    yield from _wire.states_pieces(token_ids, states)
