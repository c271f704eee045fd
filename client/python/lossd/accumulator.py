"""Sums of a head's gradient that stay on the server until the optimizer needs them."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from lossd import _core
from lossd._base.arrays import Array, Kind, float_dtype
from lossd._base.transfers import Incoming, tensor_of
from lossd.errors import (
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
    reading_arguments,
)
from lossd.head import HeadInfo


class HeadGradient(NamedTuple):
    """A head's `grad_weight` and `grad_bias`. Either is None if it was not asked for."""

    grad_weight: Array | None
    grad_bias: Array | None


@dataclass(frozen=True)
class GradientLayout:
    """Which of a head's gradients a call wants, and of what kind."""

    head: HeadInfo
    kind: Kind
    weight: bool
    bias: bool


class GradientRoom:
    """Memory for a head's gradients, into which the C++ client writes what a server sends."""

    def __init__(self, layout: GradientLayout, dtype: object) -> None:
        head, kind = layout.head, layout.kind
        name = float_dtype("the gradient's dtype", dtype or head.dtype)
        columns = head.hidden - head.frozen_columns
        self._parts = (
            Incoming(kind, (head.vocab, columns), name) if layout.weight else None,
            Incoming(kind, (head.vocab,), name) if layout.bias else None,
        )
        self.weight, self.bias = map(tensor_of, self._parts)

    def begin(self, aside: bool = False) -> "GradientRoom":
        """Call it before the transfer. With `aside`, copies to a GPU go on a side stream."""
        for part in filter(None, self._parts):
            part.begin(aside)
        return self

    def end(self) -> HeadGradient:
        """Call it after the transfer. It waits for those copies."""
        return HeadGradient(*(part and part.end() for part in self._parts))


class Accumulator:
    """Adds up grad_weight and grad_bias in float32, one optimizer step at a time. Thread-safe.

    Pass it to each call of a step, then read() or discard() it, which begins the next step.

    Processes that give the same name share the sum. They end each step like this:

    1. All wait at a barrier of their own.
    2. One calls read(), with `expected` set to the number of calls from all. It must itself have
       contributed, in this step or an earlier one.
    3. The others call next_step().

    To survive a server's restart, the reader calls peek() instead, which leaves the step open. If
    that raises StepLost, each process gets its own part from replay(), and they add up the parts.
    """

    def __init__(self, native: _core.Accumulator) -> None:
        self.native = native
        self._closed = False
        self._layout: GradientLayout | None = None

    @property
    def contributions(self) -> int:
        """How many calls this object has sent in this step."""
        return self.native.contributions

    def read(self, dtype: object = None, *, expected: int | None = None) -> HeadGradient:
        """The step's sum, in `dtype` (default: the head's). Waits for calls that are running.

        `expected` is the number of contributions from all processes; by default, this one's, which
        it sends again if the server has lost them. StepLost if the server then has another number,
        which also ends the step. After any other error the read can be repeated.
        """
        return self._download(self.native.read, dtype, expected)

    def peek(self, dtype: object = None, *, expected: int | None = None) -> HeadGradient:
        """As read(), but it sends nothing again, and the step goes on even after StepLost."""
        return self._download(self.native.peek, dtype, expected)

    def replay(self, dtype: object = None) -> HeadGradient:
        """Computes this process's part of a lost shared sum again. The step stays open."""
        return self._download(self.native.replay, dtype, None)

    def discard(self) -> None:
        """Frees the step's sum, as for a step that is skipped."""
        self.native.discard()

    def next_step(self) -> None:
        """Begins the next step, and leaves this one's sum to the process that reads it."""
        self.native.next_step()

    def close(self) -> None:
        """Takes no more calls. What the server holds stays until it is discarded or expires."""
        self._closed = True

    def room(self, dtype: object) -> GradientRoom:
        if self._layout is None:
            raise FailedPrecondition("nothing has been added to the accumulator in this step")
        return GradientRoom(self._layout, dtype)

    @contextlib.contextmanager
    def contributing(self, layout: GradientLayout) -> Iterator[None]:
        """Around a call that adds to it. Reads take that layout, unless the server refuses it."""
        if self._closed:
            raise FailedPrecondition(
                "this gradient comes too late: its accumulator has been flushed or closed"
            )
        before, self._layout = self._layout, layout
        try:
            yield
        except (InvalidArgument, ResourceExhausted, FailedPrecondition, NotFound):
            self._layout = before or self._layout
            raise

    @reading_arguments()
    def _download(
        self, method: Callable[..., None], dtype: object, expected: int | None
    ) -> HeadGradient:
        room = self.room(dtype).begin()
        method(room.weight, room.bias, expected)
        return room.end()
