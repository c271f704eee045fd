"""Sums of a head's gradient that stay on the server until the optimizer needs them."""

import contextlib
import threading
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from lossd import _wire
from lossd._arrays import Array, Host, Kind, as_bytes, float_dtype, wire_dtype
from lossd._link import SERVICE, Deadline, Link, check_process, split_rows
from lossd._threads import run_all
from lossd.errors import (
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
    StepLost,
)
from lossd.head import HeadInfo
from lossd.v1 import accumulator_pb2, tensor_pb2


class HeadGradient(NamedTuple):
    """None where it was not asked for."""

    grad_weight: Array | None
    grad_bias: Array | None


@dataclass(frozen=True)
class GradientLayout:
    """Which of a head's gradients a call wants, and in what form."""

    head: HeadInfo
    kind: Kind
    weight: bool
    bias: bool

    @property
    def wanted(self) -> tuple[bool, bool]:
        return self.weight, self.bias

    def staging(self, dtype: object) -> tuple[Host | None, Host | None]:
        name = float_dtype("the gradient's dtype", dtype or self.head.dtype)
        shape = (self.head.vocab, self.head.hidden)
        return (
            self.kind.staging(shape, name) if self.weight else None,
            self.kind.staging(shape[:1], name) if self.bias else None,
        )

    def from_host(self, parts: tuple[Host | None, Host | None]) -> HeadGradient:
        return HeadGradient(*(None if p is None else self.kind.from_host(p) for p in parts))


class Accumulator:
    """Adds up grad_weight and grad_bias in float32, one optimizer step at a time. Thread-safe.

    Pass it to each call of a step, then read() or discard() it, which begins the next step.
    Processes that give the same name share the sum, and must keep their steps in line.
    """

    def __init__(self, link: Link, name: str | None) -> None:
        self._link = link
        self._name = name or uuid.uuid4().hex
        self._step = 0
        self._changed = threading.Condition()
        self._contributions = 0
        self._running = 0
        self._closed = False
        self._layout: GradientLayout | None = None

    @property
    def contributions(self) -> int:
        """How many calls this object has sent in this step."""
        return self._contributions

    def read(self, dtype: object = None, *, expected: int | None = None) -> HeadGradient:
        """The step's sum, in `dtype` (default: the head's). Waits for calls that are running.

        `expected` is the number of contributions from all processes; by default, this one's.
        StepLost if the server has another number, which also ends the step. After any other error
        the read can be repeated.
        """
        check_process()
        with self._changed:
            self._changed.wait_for(lambda: not self._running)
            expected = self._contributions if expected is None else expected
            if self._layout is None or not expected:
                raise FailedPrecondition("nothing has been added to the accumulator in this step")
            layout, deadline = self._layout, Deadline(self._link.timeout)
            parts = layout.staging(dtype)
            try:
                for host in parts:
                    if host is not None:
                        self._download(host, expected, deadline)
            except (NotFound, FailedPrecondition) as error:
                self.discard()
                raise StepLost(f"this step's gradient is lost: {error}") from None
            self.discard()
            return layout.from_host(parts)

    def discard(self) -> None:
        """Frees the step's sum, as for a step that is skipped."""
        check_process()
        with self._changed:
            self._changed.wait_for(lambda: not self._running)
            request = accumulator_pb2.DropAccumulatorRequest(name=self._server_name())
            self._link.unary("DropAccumulator", request, accumulator_pb2.DropAccumulatorResponse)
            self.next_step()

    def next_step(self) -> None:
        """Begins the next step, and leaves this one's sum to the process that reads it."""
        with self._changed:
            self._changed.wait_for(lambda: not self._running)
            self._step += 1
            self._contributions = 0

    def close(self) -> None:
        """Takes no more calls. What the server holds stays until it is discarded or expires."""
        self._closed = True

    def contribution(self, contribution_id: str) -> accumulator_pb2.Contribution:
        """For the current step, which cannot end while a call is contributing."""
        return accumulator_pb2.Contribution(accumulator=self._server_name(), id=contribution_id)

    @contextlib.contextmanager
    def contributing(self, layout: GradientLayout) -> Iterator[None]:
        """Counts the call made inside, unless the server is sure to have refused it."""
        check_process()
        with self._changed:
            if self._closed:
                raise FailedPrecondition(
                    "this gradient comes too late: its accumulator has been flushed or closed"
                )
            self._contributions += 1
            self._running += 1
        refused = False
        try:
            yield
        except (InvalidArgument, ResourceExhausted, FailedPrecondition, NotFound):
            refused = True
            raise
        finally:
            with self._changed:
                self._running -= 1
                if refused:
                    self._contributions -= 1
                else:
                    self._layout = layout
                self._changed.notify_all()

    def _server_name(self) -> str:
        return f"{self._name}/{self._step}"

    def _download(self, host: Host, expected: int, deadline: Deadline) -> None:
        def fetch(begin: int, end: int, deadline: Deadline) -> None:
            request = accumulator_pb2.ReadAccumulatorRequest(
                name=self._server_name(),
                expected_contributions=expected,
                bias=host.ndim == 1,
                dtype=wire_dtype(host.dtype),
                rows=tensor_pb2.RowRange(begin=begin, end=end),
                piece_bytes=_wire.PIECE_BYTES,
            )
            room = as_bytes(host[begin:end])
            read = self._link.channels()[0].unary_stream(SERVICE + "ReadAccumulator")
            for message in read(request.SerializeToString(), timeout=deadline.remaining()):
                data = _wire.accumulator_piece(message)
                room[: len(data)] = data
                room = room[len(data) :]
            if len(room):
                raise FailedPrecondition("the accumulator is smaller than the head")

        run_all(
            lambda rows: self._link.retry(lambda left: fetch(*rows, left), deadline),
            split_rows(len(host), len(self._link.channels(host.nbytes))),
        )
