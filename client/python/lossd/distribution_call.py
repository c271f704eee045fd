"""Client.compute_distribution. Each connection takes a range of the live rows, as its own call."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from lossd import _summaries, _wire
from lossd._arrays import Array, Host, as_bytes, float_dtype, kind_of, wire_dtype
from lossd._inputs import check_distributions, small_input
from lossd._link import SERVICE, Deadline, Link, split_rows
from lossd._rows import Rows
from lossd._threads import run_all
from lossd.distribution import Arguments, CrossEntropy, Objective, Result, checked
from lossd.errors import FailedPrecondition, InvalidArgument, reading_arguments
from lossd.objectives import fill_denominators
from lossd.v1 import compute_pb2, distribution_pb2, tensor_pb2

_Request = distribution_pb2.ComputeDistributionRequest
_Response = distribution_pb2.ComputeDistributionResponse
_Block = distribution_pb2.DistributionBlock

_MOST_BLOCK_ROWS = 1 << 16


class DistributionCall:
    """Checks its arguments and copies them to the host. run() makes the call."""

    def __init__(
        self, objective: Objective, student: Array, teacher: Array | None, arguments: Arguments
    ) -> None:
        given = checked(objective, arguments)
        with reading_arguments():
            kind = kind_of(student)
            self._shape = tuple(kind.adopt(student).shape)
            teacher = None if teacher is None else kind_of(teacher).adopt(teacher)
            labels = small_input("labels", given["labels"]) if "labels" in given else None
            check_distributions(kind.adopt(student), teacher, labels)
            self._header = distribution_pb2.DistributionHeader(
                objective=objective.to_proto(),
                ignore_index=given.get("ignore_index", -100),
                upstream_scale=given.get("upstream_scale"),
            )
            self._rows = Rows(self._shape[:-1], kind)
            self._series = {"loss": "float32"}
            if isinstance(objective, CrossEntropy):
                self._series |= {"z_loss": "float32", "prediction": "int64"}
            if labels is not None:
                self._take_labels(labels.reshape(-1), isinstance(objective, CrossEntropy))
            self._take_options(given)
            self._inputs = {_Block.STUDENT_FIELD_NUMBER: self._take_rows("student", student)}
            if teacher is not None:
                self._inputs[_Block.TEACHER_FIELD_NUMBER] = self._take_rows("teacher", teacher)
            self._make_room(given)
        self._streams: list[Any] = []
        self._abandoned = False

    def run(self, link: Link) -> Result:
        traffic = sum(host.nbytes for host in (*self._inputs.values(), *self._outputs.values()))
        self._header.piece_bytes = piece_bytes = _wire.piece_bytes_for(traffic)
        row_bytes = sum(host.itemsize for host in self._inputs.values()) * self._shape[-1]
        self._header.block_rows = min(max(piece_bytes // row_bytes, 1), _MOST_BLOCK_ROWS)
        deadline = Deadline(link.timeout)

        def run_range(rows: tuple[int, int]) -> compute_pb2.Summary:
            return link.retry(lambda left: self._attempt(link, *rows, left), deadline)

        try:
            ranges = split_rows(self._header.student.shape[0], len(link.channels(traffic)))
            return self._assemble(run_all(run_range, ranges))
        finally:  # After an interrupt, the other threads' streams are still open.
            self._abandoned = True
            for stream in self._streams:
                stream.cancel()

    def _take_labels(self, labels: Host, are_classes: bool) -> None:
        vocab = self._shape[-1]
        live = labels != self._header.ignore_index
        self._rows.keep(live)
        if are_classes:
            # The server could only report these with the wrong row numbers.
            for row in np.flatnonzero(live & ((labels < 0) | (labels >= vocab)))[:1]:
                raise InvalidArgument(
                    f"the label of row {row} is {labels[row]}, but must be in [0, {vocab}) or the "
                    f"ignore_index, {self._header.ignore_index}"
                )
            self._header.labels = labels[live].tobytes()

    def _take_options(self, given: dict[str, Any]) -> None:
        if "class_weights" in given:
            self._header.class_weights = small_input(
                "class_weights", given["class_weights"]
            ).tobytes()
        fill_denominators(self._header.denominators, given.get("denominator"))

    def _take_rows(self, name: str, array: Array) -> Host:
        array = kind_of(array).adopt(array)
        dtype = float_dtype(name, array.dtype)
        host = self._rows.to_host(array, dtype)
        spec = tensor_pb2.TensorSpec(dtype=wire_dtype(dtype), shape=host.shape)
        getattr(self._header, name).CopyFrom(spec)
        return host

    def _make_room(self, given: dict[str, Any]) -> None:
        """For the results, under the response's field numbers or the series' names."""
        student, kind = self._inputs[_Block.STUDENT_FIELD_NUMBER], self._rows.kind
        self._outputs: dict[int | str, Host] = {
            name: np.empty(len(student), dtype) for name, dtype in self._series.items()
        }
        if given.get("grad", True):
            dtype = float_dtype("grad_dtype", given.get("grad_dtype", student.dtype))
            self._header.grad_dtype = wire_dtype(dtype)
            self._outputs[_Response.GRAD_FIELD_NUMBER] = kind.staging(student.shape, dtype)
        if given.get("elements", False):
            self._header.elements_dtype = tensor_pb2.D_TYPE_FLOAT32
            self._outputs[_Response.ELEMENTS_FIELD_NUMBER] = kind.staging(student.shape, "float32")

    def _messages(self, begin: int, end: int) -> Iterator[bytes]:
        request = _Request(header=self._header)
        request.header.rows.CopyFrom(tensor_pb2.RowRange(begin=begin, end=end))
        yield request.SerializeToString()
        for row in range(begin, end, self._header.block_rows):
            rows = slice(row, min(row + self._header.block_rows, end))
            yield _wire.distribution_block(
                {field: as_bytes(host[rows]) for field, host in self._inputs.items()}
            )

    def _attempt(self, link: Link, begin: int, end: int, deadline: Deadline) -> compute_pb2.Summary:
        if self._abandoned:
            raise FailedPrecondition("the call was cancelled")
        unfilled = {key: as_bytes(host[begin:end]) for key, host in self._outputs.items()}

        def store(key: int | str, data: _wire.Bytes) -> None:
            unfilled[key][: len(data)] = data
            unfilled[key] = unfilled[key][len(data) :]

        method = link.channels()[0].stream_stream(SERVICE + "ComputeDistribution")
        stream = method(self._messages(begin, end), timeout=deadline.remaining())
        self._streams.append(stream)
        summary = compute_pb2.Summary()
        for message in stream:
            if (piece := _wire.distribution_piece(message)) is not None:
                store(*piece)
            elif (response := _Response.FromString(message)).HasField("summary"):
                summary = response.summary
            elif response.series.name in unfilled:
                store(response.series.name, np.frombuffer(response.series.data, np.uint8))
        return summary

    def _assemble(self, summaries: list[compute_pb2.Summary]) -> Result:
        whole = {key: self._rows.restore(host) for key, host in self._outputs.items()}
        return Result(
            loss=self._rows.kind.from_host(_summaries.loss(summaries)),
            grad=whole.get(_Response.GRAD_FIELD_NUMBER),
            elements=whole.get(_Response.ELEMENTS_FIELD_NUMBER),
            per_row={name: whole[name] for name in self._series},
            totals=_summaries.totals(summaries),
            live_rows=sum(summary.live_rows for summary in summaries),
        )
