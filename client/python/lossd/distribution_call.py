"""Client.compute_distribution. Each connection takes a range of the live rows, as its own call."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from lossd import _wire
from lossd._arrays import Array, Host, as_bytes, float_dtype, kind_of, wire_dtype
from lossd._batch import _small
from lossd._link import SERVICE, Deadline, Link, split_rows
from lossd._threads import run_all
from lossd.distribution import Arguments, CrossEntropy, Objective, Result
from lossd.errors import FailedPrecondition, InvalidArgument, reading_arguments
from lossd.objectives import fill_denominators
from lossd.v1 import compute_pb2, distribution_pb2, tensor_pb2

_Request = distribution_pb2.ComputeDistributionRequest
_Response = distribution_pb2.ComputeDistributionResponse
_Block = distribution_pb2.DistributionBlock

_MOST_BLOCK_ROWS = 1 << 16


def _block(inputs: dict[int, Host], rows: slice) -> bytes:
    """A request, framed by hand for the reason that lossd._wire gives."""
    parts: list[Any] = []
    for field, host in inputs.items():
        data = as_bytes(host[rows])
        parts += [_wire._opening(field, len(data)), data.data]
    return b"".join([_wire._opening(_Request.BLOCK_FIELD_NUMBER, sum(map(len, parts))), *parts])


class DistributionCall:
    """Checks its arguments and copies them to the host. run() makes the call."""

    def __init__(
        self, objective: Objective, student: Array, teacher: Array | None, arguments: Arguments
    ) -> None:
        if not isinstance(objective, Objective):
            raise InvalidArgument(
                f"objective is {objective!r}, but must be one of lossd.distribution's: JSD(), "
                "KL(), TVD() or CrossEntropy()"
            )
        for name in arguments.keys() - Arguments.__annotations__.keys():
            known = ", ".join(Arguments.__annotations__)
            raise InvalidArgument(f"there is no argument {name}; the keywords are {known}")
        given: dict[str, Any] = {key: it for key, it in arguments.items() if it is not None}
        with reading_arguments():
            self._kind = kind_of(student)
            self._shape = tuple(self._kind.adopt(student).shape)
            if len(self._shape) < 2 or not self._shape[-1]:
                raise InvalidArgument(
                    f"student has shape {self._shape}, but must be [rows..., vocab]"
                )
            self._header = distribution_pb2.DistributionHeader(
                objective=objective.to_proto(),
                ignore_index=given.get("ignore_index", -100),
                upstream_scale=given.get("upstream_scale"),
            )
            self._live: Host | None = None  # None for all.
            self._series = {"loss": "float32"}
            if isinstance(objective, CrossEntropy):
                self._series |= {"z_loss": "float32", "prediction": "int64"}
            if "labels" in given:
                self._take_labels(given["labels"], isinstance(objective, CrossEntropy))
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

    def _take_labels(self, array: Array, are_classes: bool) -> None:
        labels, vocab = _small("labels", array), self._shape[-1]
        if labels.shape not in (self._shape[:-1], (math.prod(self._shape[:-1]),)):
            raise InvalidArgument(
                f"labels has shape {labels.shape}, but student has shape {self._shape}; it needs "
                "one label for each row, and labels are not shifted"
            )
        labels = labels.reshape(-1)
        live = labels != self._header.ignore_index
        if not live.all():
            self._live = np.flatnonzero(live)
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
            self._header.class_weights = _small("class_weights", given["class_weights"]).tobytes()
        fill_denominators(self._header.denominators, given.get("denominator"))

    def _take_rows(self, name: str, array: Array) -> Host:
        kind = kind_of(array)
        array = kind.adopt(array)
        if tuple(array.shape) != self._shape:
            raise InvalidArgument(
                f"{name} has shape {tuple(array.shape)}, but student has shape {self._shape}"
            )
        dtype = float_dtype(name, array.dtype)
        host = kind.to_host(array, dtype, self._live).reshape(-1, self._shape[-1])
        spec = tensor_pb2.TensorSpec(dtype=wire_dtype(dtype), shape=host.shape)
        getattr(self._header, name).CopyFrom(spec)
        return host

    def _make_room(self, given: dict[str, Any]) -> None:
        """For the results, under the response's field numbers or the series' names."""
        student = self._inputs[_Block.STUDENT_FIELD_NUMBER]
        self._outputs: dict[int | str, Host] = {
            name: np.empty(len(student), dtype) for name, dtype in self._series.items()
        }
        if given.get("grad", True):
            dtype = float_dtype("grad_dtype", given.get("grad_dtype", student.dtype))
            self._header.grad_dtype = wire_dtype(dtype)
            self._outputs[_Response.GRAD_FIELD_NUMBER] = self._kind.staging(student.shape, dtype)
        elif "grad_dtype" in given:
            raise InvalidArgument("grad_dtype has no meaning without a gradient")
        if given.get("elements", False):
            self._header.elements_dtype = tensor_pb2.D_TYPE_FLOAT32
            terms = self._kind.staging(student.shape, "float32")
            self._outputs[_Response.ELEMENTS_FIELD_NUMBER] = terms

    def _messages(self, begin: int, end: int) -> Iterator[bytes]:
        request = _Request(header=self._header)
        request.header.rows.CopyFrom(tensor_pb2.RowRange(begin=begin, end=end))
        yield request.SerializeToString()
        for row in range(begin, end, self._header.block_rows):
            yield _block(self._inputs, slice(row, min(row + self._header.block_rows, end)))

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
            fields = _wire._fields(message)
            if large := fields.keys() & unfilled.keys():
                store(field := large.pop(), _wire._data(message, fields, field))
            elif (response := _Response.FromString(message)).HasField("summary"):
                summary = response.summary
            elif response.series.name in unfilled:
                store(response.series.name, np.frombuffer(response.series.data, np.uint8))
        return summary

    def _restore(self, key: int | str) -> Array | None:
        """An output in the caller's kind and shape."""
        host, rows = self._outputs.get(key), math.prod(self._shape[:-1])
        if host is None:
            return None
        shape = self._shape[:-1] if host.ndim == 1 else self._shape
        if self._live is None:
            return self._kind.from_host(host).reshape(shape)
        if host.ndim == 2:
            return self._kind.scatter(host, self._live, rows).reshape(shape)
        whole = np.full(rows, -1 if key == "prediction" else 0, host.dtype)
        whole[self._live] = host
        return self._kind.from_host(whole).reshape(shape)

    def _assemble(self, summaries: list[compute_pb2.Summary]) -> Result:
        totals = {}
        for name in sorted(summaries[0].metrics):
            parts = [summary.metrics[name] for summary in summaries]
            totals[name] = sum(part.sum for part in parts), sum(part.count for part in parts)
        with np.errstate(over="ignore"):
            loss = np.array(sum(summary.loss for summary in summaries)).astype(np.float32)
        return Result(
            loss=self._kind.from_host(loss),
            grad=self._restore(_Response.GRAD_FIELD_NUMBER),
            elements=self._restore(_Response.ELEMENTS_FIELD_NUMBER),
            per_row={name: self._restore(name) for name in self._series},
            totals=totals,
            live_rows=sum(summary.live_rows for summary in summaries),
        )
