"""A loss from its arguments to its result, over as many attempts as it takes."""

import contextlib
import uuid
import weakref
from collections.abc import Callable

from lossd import errors
from lossd._arrays import Array, Host, float_dtype, wire_dtype
from lossd._batch import Batch
from lossd._inputs import SMALL_INPUTS, TOP_K
from lossd._link import Busy, Deadline, Link, check_process
from lossd._streams import Streams
from lossd.accumulator import Accumulator, GradientLayout, HeadGradient
from lossd.arguments import Arguments, checked
from lossd.head import Head
from lossd.objectives import Objective, fill_denominators
from lossd.result import Result, assemble
from lossd.teacher import find_teacher
from lossd.teacher_states import TeacherStates
from lossd.v1 import accumulator_pb2, compute_pb2

_HEAD_OUTPUTS = (compute_pb2.OUTPUT_GRAD_WEIGHT, compute_pb2.OUTPUT_GRAD_BIAS)
_NO_GRADIENT = HeadGradient(None, None)


class Operation:
    """Its constructor does all the reading of the caller's device memory."""

    @errors.reading_arguments()
    def __init__(self, link: Link, objective: Objective, arguments: Arguments) -> None:
        check_process()
        given = checked(objective, arguments, Head)
        self.link = link
        self._heads: list[Head] = [given[n] for n in ("head", "teacher_head") if n in given]
        head = self._heads[0].info
        self._header = compute_pb2.ComputeHeader(
            objective=objective.to_proto(),
            head=head.ref(),
            ignore_index=given.get("ignore_index", -100),
            cut_vocab=given.get("cut_vocab", False),
            precision=given.get("precision"),
        )
        fill_denominators(self._header.denominators, given.get("denominator"))
        self.upstream_scale = float(given["upstream_scale"]) if "upstream_scale" in given else None

        states = given.get("teacher_hidden")
        teachers = states.teachers if isinstance(states, TeacherStates) else []
        self._teachers = [teacher.info for teacher in teachers]
        heads = [each.info for each in self._heads] + [each.head for each in self._teachers]
        self.batch = Batch(
            given["hidden"],
            {name: given[name] for name in SMALL_INPUTS if name in given},
            objective.on_sequences,
            head,
            min(each.vocab for each in heads) if self._header.cut_vocab else head.vocab,
            self._header.ignore_index,
        )
        own_dtype = self.batch.add_hidden("hidden", given["hidden"], head, given.get("dtype"))
        if "teacher_head" in given:
            teacher = given["teacher_head"].info
            self._header.teacher_head.CopyFrom(teacher.ref())
            self.batch.add_hidden(
                "teacher_hidden", given["teacher_hidden"], teacher, given.get("dtype")
            )
        elif states is not None:
            self._header.teacher_states.CopyFrom(self.batch.select_states(states))
        for name in given.keys() & TOP_K:
            self.batch.add_top(name, given[name])

        self._grad_input_dtype = None
        if given.get("grad_input", True):
            wanted = given.get("grad_input_dtype", own_dtype)
            self._grad_input_dtype = float_dtype("grad_input_dtype", wanted)
        self.accumulator: Accumulator | None = given.get("accumulator")
        weight = bool(given.get("grad_weight", self.accumulator is not None))
        bias = bool(given.get("grad_bias", weight and head.has_bias))
        self.layout = GradientLayout(head, self.batch.rows.kind, weight, bias)
        self._grad_weight_dtype = given.get("grad_weight_dtype")
        self.on_sequences = objective.on_sequences
        self._id = uuid.uuid4().hex

    def contribution(self) -> accumulator_pb2.Contribution | None:
        return self.accumulator.contribution(self._id) if self.accumulator else None

    def counted(self) -> contextlib.AbstractContextManager[None]:
        """To be held while the head's gradient is on its way to the accumulator."""
        if self.accumulator is None:
            return contextlib.nullcontext()
        return self.accumulator.contributing(self.layout)

    def run(self) -> Result:
        attempt = self.attempt(Streams.wait_for_end, scale=self.upstream_scale)
        return attempt.result(attempt.head_gradient())

    def attempt(
        self,
        wait: Callable[[Streams, Deadline], None],
        *,
        grad_input: bool = True,
        head_gradient: bool = True,
        scale: float | None = None,
        await_backward: bool = False,
        inputs: dict[str, Host] | None = None,
    ) -> "Attempt":
        """Sends the call until `wait` succeeds, restoring heads and awaiting teachers if lost."""

        def once(deadline: Deadline) -> Attempt:
            header = compute_pb2.ComputeHeader(upstream_scale=scale, await_backward=await_backward)
            header.MergeFrom(self._header)
            outputs = self._ask(header, grad_input, head_gradient)
            streams = Streams(self.link, header, inputs or self.batch.tensors, outputs)
            wait(streams, deadline)
            return Attempt(self, streams, outputs)

        deadline = Deadline(self.link.timeout)
        for _ in range(3):  # More than once, since a head can be lost again at once.
            try:
                return self.link.retry(once, deadline)
            except (errors.NotFound, errors.FailedPrecondition):
                for head in self._heads:
                    head.upload_if_missing(deadline)
                for teacher in self._teachers:
                    find_teacher(self.link, teacher.name, teacher.version, deadline)
        return self.link.retry(once, deadline)

    def _ask(
        self, header: compute_pb2.ComputeHeader, grad_input: bool, head_gradient: bool
    ) -> dict[int, Host]:
        """Adds the outputs to the header, and returns fresh memory for those that come back."""
        outputs: dict[int, Host] = {}
        if grad_input and self._grad_input_dtype is not None:
            shape = self.batch.tensors["hidden"].shape
            outputs[compute_pb2.OUTPUT_GRAD_INPUT] = self.batch.rows.kind.staging(
                shape, self._grad_input_dtype
            )
        if head_gradient and (contribution := self.contribution()) is not None:
            header.contribution.CopyFrom(contribution)
            for which, wanted in zip(_HEAD_OUTPUTS, self.layout.wanted, strict=True):
                if wanted:
                    header.outputs.add(output=which)
        elif head_gradient:
            parts = zip(_HEAD_OUTPUTS, self.layout.staging(self._grad_weight_dtype), strict=True)
            outputs.update({which: host for which, host in parts if host is not None})
        for output, host in outputs.items():
            header.outputs.add(output=output, dtype=wire_dtype(host.dtype))
        return outputs


class Attempt:
    """An attempt that has got as far as its caller waited for."""

    def __init__(self, operation: Operation, streams: Streams, outputs: dict[int, Host]) -> None:
        self.streams = streams
        self._rows, self._layout = operation.batch.rows, operation.layout
        self._outputs = outputs

    def head_gradient(self) -> HeadGradient:
        weight, bias = (self._outputs.get(which) for which in _HEAD_OUTPUTS)
        return self._layout.from_host((weight, bias))

    def result(self, head_gradient: HeadGradient = _NO_GRADIENT) -> Result:
        assert self.streams.summary is not None
        grad_input = self._outputs.get(compute_pb2.OUTPUT_GRAD_INPUT)
        return assemble(
            self._rows, self.streams.summary, self.streams.series, grad_input, head_gradient
        )


class OpenCall:
    """A call whose loss and grad_input are known, and whose head gradient waits for backward().

    Meanwhile the server keeps what it needs, if it has room and until the call expires; otherwise
    backward() sends the rows again. Dropping the object, or close(), frees the server's part.
    """

    def __init__(self, operation: Operation) -> None:
        if operation.upstream_scale is not None:
            raise errors.InvalidArgument("pass the upstream scale to backward(), not to forward()")
        self._operation: Operation | None = operation
        self._held: Attempt | None = None
        self._contribution = operation.contribution()
        if any(operation.layout.wanted):
            try:
                self._held = operation.attempt(Streams.wait_for_forward, await_backward=True)
                weakref.finalize(self, self._held.streams.cancel)
            except errors.ResourceExhausted as error:
                if isinstance(error, Busy):
                    raise
        first = self._held or operation.attempt(Streams.wait_for_end, head_gradient=False)
        self.result: Result = first.result()
        """Its grad_input is for an upstream gradient of 1."""

    def __enter__(self) -> "OpenCall":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self._held is not None:
            self._held.streams.cancel()
        self._held = self._operation = None

    def backward(self, scale: float = 1.0, row_scales: Array | None = None) -> HeadGradient:
        """grad_weight and grad_bias times the upstream gradient; None if they were accumulated.

        `row_scales` multiplies each row's term, in a loss that is a sum over rows. Call once.
        """
        check_process()
        operation = self._operation
        if operation is None:
            raise errors.FailedPrecondition("this call has been closed, or has had its backward")
        if row_scales is not None and operation.on_sequences:
            raise errors.InvalidArgument("row_scales has no meaning for a loss on sequences")
        rows = None if row_scales is None else operation.batch.select("row_scales", row_scales)
        with contextlib.closing(self):
            if not any(operation.layout.wanted):
                return _NO_GRADIENT
            with operation.counted():
                return self._finish(operation, float(scale), rows).head_gradient()

    def _finish(self, operation: Operation, scale: float, rows: Host | None) -> Attempt:
        # A forward pass that was made in an earlier step named that step's sum.
        if (held := self._held) is not None and operation.contribution() == self._contribution:
            row_scales = None if rows is None else rows.tobytes()
            held.streams.send_backward(compute_pb2.Backward(scale=scale, row_scales=row_scales))
            with contextlib.suppress(errors.Unavailable, errors.DeadlineExceeded):
                held.streams.wait_for_end(Deadline(operation.link.timeout))
                return held

        inputs = dict(operation.batch.tensors)
        if rows is not None:
            inputs["row_weights"] = inputs.get("row_weights", 1) * rows
            if "entropy_weights" in inputs:
                inputs["entropy_weights"] = inputs["entropy_weights"] * rows
        return operation.attempt(Streams.wait_for_end, grad_input=False, scale=scale, inputs=inputs)
