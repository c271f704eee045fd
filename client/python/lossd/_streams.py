"""One attempt at a Compute call: its own stream, and its lanes on other connections."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, starmap
from typing import Any

import grpc

from lossd import _wire, errors
from lossd._arrays import Host, as_bytes, wire_dtype
from lossd._link import SERVICE, Deadline, Link, forked, translate
from lossd._threads import spawn
from lossd.v1 import compute_pb2, tensor_pb2

Piece = tuple[int, int, _wire.Bytes]

_HIDDEN = (compute_pb2.INPUT_HIDDEN, compute_pb2.INPUT_TEACHER_HIDDEN)


class Streams:
    """Sends `inputs` and fills `outputs`, in the background, from its construction on."""

    def __init__(
        self,
        link: Link,
        header: compute_pb2.ComputeHeader,
        inputs: Mapping[str, Host],
        outputs: Mapping[int, Host],
    ) -> None:
        self.summary: compute_pb2.Summary | None = None
        self.series: list[compute_pb2.Series] = []
        self._outputs = {which: as_bytes(host) for which, host in outputs.items()}
        self._missing = {which: host.nbytes for which, host in outputs.items()}
        self._changed = threading.Condition()
        self._error: errors.Error | None = None
        self._ended = False
        self._awaited_teachers = [ref.name for ref in header.teacher_states.tokens.teachers]
        self._calls: list[Any] = []
        self._last_message: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        if not header.await_backward:
            self._last_message.put(None)

        request = compute_pb2.ComputeRequest(header=header)
        traffic = sum(host.nbytes for host in (*inputs.values(), *outputs.values()))
        request.header.piece_bytes = piece_bytes = _wire.piece_bytes_for(traffic)
        small: list[Piece] = []
        large: list[Piece] = []
        sizes = {}
        for name, host in inputs.items():
            which = getattr(compute_pb2, f"INPUT_{name.upper()}")
            spec = tensor_pb2.TensorSpec(dtype=wire_dtype(host.dtype), shape=host.shape)
            request.header.inputs.add(input=which, tensor=spec)
            sizes[which] = host.nbytes
            pieces = [(which, *piece) for piece in _wire.pieces(as_bytes(host), piece_bytes)]
            (large if which in _HIDDEN else small).extend(pieces)
        large.sort(key=lambda piece: piece[1] / sizes[piece[0]])  # Early rows go first.

        own, *lanes = link.channels(traffic)
        request.header.lanes = len(lanes)
        # Whichever stream is free takes the next piece, so rows arrive nearly in order.
        self._pieces = iter(large)
        self._lanes = lanes
        self._open(own, self._own_messages(request, small), is_lane=False)

    def wait_for_forward(self, deadline: Deadline) -> None:
        """Until the summary and grad_input have arrived."""
        grad_input = compute_pb2.OUTPUT_GRAD_INPUT
        self._wait(lambda: self.summary is not None and not self._missing.get(grad_input), deadline)

    def wait_for_end(self, deadline: Deadline) -> None:
        """Until everything has arrived, and the server has confirmed the call."""
        self._wait(lambda: self._ended and not any(self._missing.values()), deadline)

    def send_backward(self, backward: compute_pb2.Backward) -> None:
        self._last_message.put(compute_pb2.ComputeRequest(backward=backward).SerializeToString())

    def cancel(self) -> None:
        if not forked():
            self._fail(errors.FailedPrecondition("the call was cancelled"))

    def _wait(self, done: Callable[[], bool], deadline: Deadline) -> None:
        try:
            with self._changed:
                self._changed.wait_for(lambda: done() or self._error, deadline.remaining())
                if not done():
                    raise self._error or self._timed_out(deadline)
        except BaseException:
            self.cancel()
            raise

    def _timed_out(self, deadline: Deadline) -> errors.Error:
        message = f"the call took longer than the client's timeout, {deadline.seconds} s"
        if names := ", ".join(map(repr, self._awaited_teachers)):
            message += f", waiting for the teacher {names}; check that it has workers enough"
        return errors.DeadlineExceeded(message)

    def _fail(self, error: errors.Error) -> None:
        with self._changed:
            self._error = self._error or error
            calls, self._calls = self._calls, []
            self._changed.notify_all()
        for call in calls:
            call.cancel()
        self._last_message.put(None)

    def _own_messages(
        self, header: compute_pb2.ComputeRequest, small: list[Piece]
    ) -> Iterator[bytes]:
        yield header.SerializeToString()
        yield from starmap(_wire.input_piece, chain(small, self._pieces))
        if (last := self._last_message.get()) is not None:
            yield last

    def _lane_messages(self, call_id: str) -> Iterator[bytes]:
        yield compute_pb2.ComputeRequest(join={"call_id": call_id}).SerializeToString()
        yield from starmap(_wire.input_piece, self._pieces)

    def _open(self, channel: grpc.Channel, messages: Iterator[bytes], is_lane: bool) -> None:
        responses = channel.stream_stream(SERVICE + "Compute")(messages)
        with self._changed:
            self._calls.append(responses)
            failed = self._error is not None
        if failed:
            self.cancel()
        spawn(self._receive, responses, is_lane)

    def _receive(self, responses: Iterable[bytes], is_lane: bool) -> None:
        try:
            for message in responses:
                self._handle(message)
        except grpc.RpcError as failure:
            # A lane finds no call if that has failed already, and its own stream says why.
            if not (is_lane and failure.code() == grpc.StatusCode.NOT_FOUND):
                self._fail(translate(failure))
        except Exception as error:
            self._fail(errors.Error(f"the call broke off: {error!r}"))
        else:
            with self._changed:
                self._ended |= not is_lane
                self._changed.notify_all()

    def _handle(self, message: bytes) -> None:
        if (piece := _wire.output_piece(message)) is not None:
            which, offset, data = piece
            self._outputs[which][offset : offset + len(data)] = data
            with self._changed:
                self._missing[which] -= len(data)
                if not self._missing[which]:
                    self._changed.notify_all()
            return
        response = compute_pb2.ComputeResponse.FromString(message)
        if response.HasField("accepted"):
            self._awaited_teachers = []
            for lane in self._lanes:
                self._open(lane, self._lane_messages(response.accepted.call_id), is_lane=True)
        elif response.HasField("series"):
            self.series.append(response.series)
        elif response.HasField("summary"):
            with self._changed:
                self.summary = response.summary
                self._changed.notify_all()
