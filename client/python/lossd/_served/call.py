"""A fused loss through a server, from its request to its result."""

import contextlib
import dataclasses
import math
from concurrent.futures import Future
from typing import Any

import numpy as np

from lossd import _core
from lossd._base import report, spec
from lossd._base.arrays import Array, Kind, adopted, float_dtype, kind_of, to_host
from lossd._base.checks import Shape, check_inputs, check_rows
from lossd._base.host_inputs import HostInputs
from lossd._base.threads import spawn
from lossd._base.transfers import Incoming, outgoing, tensor_of
from lossd.accumulator import Accumulator, GradientLayout, GradientRoom, HeadGradient
from lossd.errors import FailedPrecondition, InvalidArgument, reading_arguments
from lossd.head import Head
from lossd.objectives import LogProbs
from lossd.request import Request
from lossd.result import Result
from lossd.teacher import TeacherStates
from lossd.v1 import compute_pb2

_NO_GRADIENT = HeadGradient(None, None)


def unpack(answer: Any, kind: Kind, rows: Shape) -> Result:
    """The binding's answer as a Result without gradients. It makes one copy to the device."""
    flat, names, sums, timings = answer
    on_device = kind.from_host(np.frombuffer(flat, np.float32))
    names = spec.ReportNames(*map(tuple, names))
    times = compute_pb2.Timings.FromString(timings)
    return dataclasses.replace(
        report.unpack(on_device, names, rows, lambda ids: kind.cast(ids, "int64")),
        sums=np.reshape(sums, (-1, 2)),
        timings={field.name: getattr(times, field.name) for field in times.DESCRIPTOR.fields},
    )


def _head(name: str, head: object) -> Head:
    if not isinstance(head, Head):
        raise InvalidArgument(f"{name} must be what Client.put_head returned")
    return head


def _outgoing_rows(
    name: str, hidden: Array, head: Head, shape: Shape, snapshot: bool
) -> _core.HostTensor:
    own = float_dtype(name, hidden.dtype)
    # Widening loses nothing. Any other difference is the server's to refuse.
    widened = adopted(hidden, "float32" if head.info.dtype == "float32" else own)
    return outgoing(widened, shape, snapshot=snapshot)


class Call:
    """A request as the C++ client takes it, with memory for the gradients that will come back.

    The constructor queues every copy from the caller's device.
    """

    def __init__(self, request: Request, snapshot: bool = False) -> None:
        """With `snapshot` it copies rows that are on the host, so the caller may change them."""
        head, hidden = _head("head", request.head), adopted(request.hidden, request.dtype)
        kind, inputs = kind_of(hidden), {n: adopted(it) for n, it in request.inputs().items()}
        check_inputs(hidden.shape, head.info.vocab, inputs)
        self._kind, self._shape = kind, tuple(hidden.shape)
        self.rows, count = self._shape[:-1], math.prod(hidden.shape[:-1])
        shape = self._shape if hidden.ndim <= 3 else (count, hidden.shape[-1])
        dtype = float_dtype("hidden", hidden.dtype)
        wanted = request.wanted(dtype, head.info.dtype, head.info.has_bias)
        settings = {"grad_weight": wanted.weight, "grad_bias": bool(wanted.bias)}
        text = spec.describe(
            request.objective, {**request.settings(), **settings, "inputs": ",".join(inputs)}
        )
        fetched = HostInputs.of(kind, inputs)  # First, or it would wait for the rows.

        tensors = {"hidden": _outgoing_rows("hidden", hidden, head, shape, snapshot)}
        teacher, positions = request.teacher_hidden, None
        if isinstance(teacher, TeacherStates):
            check_rows("teacher_hidden", teacher.shape, self.rows, has_width=True)
            positions = np.ascontiguousarray(teacher.index.reshape(-1))
        elif teacher is not None:
            teacher = adopted(teacher, request.dtype)
            check_rows("teacher_hidden", teacher.shape, self.rows, has_width=True)
            teacher_head = _head("teacher_head", request.teacher_head)
            flat = (count, teacher.shape[-1])
            tensors["teacher_hidden"] = _outgoing_rows(
                "teacher_hidden", teacher, teacher_head, flat, snapshot
            )

        self._grad_input = Incoming(kind, shape, wanted.input) if wanted.input else None
        self._accumulator = request.accumulator
        if not isinstance(self._accumulator, Accumulator | None):
            raise InvalidArgument("accumulator must be what Client.accumulator returned")
        self.layout = GradientLayout(head.info, kind, bool(wanted.weight), bool(wanted.bias))
        returned = self.layout
        if self._accumulator is not None:
            returned = dataclasses.replace(returned, weight=False, bias=False)
        self.gradient_room = GradientRoom(returned, wanted.weight or wanted.bias)
        outputs = {
            "grad_input": tensor_of(self._grad_input),
            "grad_weight": self.gradient_room.weight,
            "grad_bias": self.gradient_room.bias,
        }
        tensors |= {name: tensor for name, tensor in outputs.items() if tensor is not None}
        if self._grad_input is not None:
            self._grad_input.begin()

        objective = request.objective.to_proto().SerializeToString()
        self.native = _core.Request(objective, text, *fetched, tensors, positions)
        self.native.head = head.native
        if isinstance(teacher, TeacherStates):
            self.native.teacher_tokens = teacher.for_a_server()
        elif teacher is not None:
            self.native.teacher_head = teacher_head.native
        if self._accumulator is not None:
            self.native.accumulator = self._accumulator.native

    def contributing(self) -> contextlib.AbstractContextManager[None]:
        if self._accumulator is None:
            return contextlib.nullcontext()
        return self._accumulator.contributing(self.layout)

    def result(self, answer: Any, head_gradient: HeadGradient = _NO_GRADIENT) -> Result:
        arrived = self._grad_input
        return dataclasses.replace(
            unpack(answer, self._kind, self.rows),
            grad_input=arrived and arrived.end().reshape(self._shape),
            **head_gradient._asdict(),
        )

    def compute(self, client: _core.Client) -> Result:
        with self.contributing():
            self.gradient_room.begin()
            return self.result(client.compute(self.native), self.gradient_room.end())

    def submit(self, client: _core.Client) -> Future[Result]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.contributing())
            self.gradient_room.begin()
            submitted, contributing = client.submit(self.native), stack.pop_all()

        def wait() -> Result:
            with contributing:
                return self.result(submitted.wait(), self.gradient_room.end())

        return spawn(wait)


class OpenCall:
    """A call whose loss and grad_input are known, and whose head gradient waits for backward().

    Meanwhile the server keeps what it needs, if it has room and until the call expires; otherwise
    backward() sends the rows again. Dropping the object, or close(), frees the server's part.
    """

    def __init__(self, client: _core.Client, request: Request) -> None:
        call = Call(request, snapshot=True)
        self._call: Call | None = call
        self._on_sequences = request.objective.on_sequences
        self._native = client.forward(call.native)
        self.result: Result = call.result(self._native.result())
        """Its grad_input is for an upstream gradient of 1."""

    def __enter__(self) -> "OpenCall":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._native.close()
        self._call = None

    @reading_arguments()
    def backward(self, scale: float = 1.0, row_scales: Array | None = None) -> HeadGradient:
        """grad_weight and grad_bias times the upstream gradient; None if they were accumulated.

        `row_scales` multiplies each row's term, in a loss that is a sum over rows. Call once.
        """
        if (call := self._call) is None:
            raise FailedPrecondition("this call has been closed, or has had its backward")
        scales = None
        if row_scales is not None:
            if self._on_sequences:
                raise InvalidArgument("row_scales has no meaning for a loss on sequences")
            host = to_host(row_scales).astype(np.float32)
            check_rows("row_scales", host.shape, call.rows)
            scales = outgoing(host.reshape(-1))
        with contextlib.closing(self), call.contributing():
            call.gradient_room.begin()
            self._native.backward(float(scale), scales)
            return call.gradient_room.end()


def score_teacher(
    client: _core.Client, objective: LogProbs, states: TeacherStates, labels: Array, ignore: int
) -> Result:
    text = spec.describe(objective, {"inputs": "labels", "ignore_index": ignore})
    request = _core.Request(
        objective.to_proto().SerializeToString(),
        text,
        *HostInputs.of(kind_of(labels), {"labels": labels}),
        {},
        np.ascontiguousarray(states.index.reshape(-1)),
    )
    request.teacher_tokens = states.for_a_server()
    return unpack(client.compute(request), kind_of(labels), tuple(labels.shape))
