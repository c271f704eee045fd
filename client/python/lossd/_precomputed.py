"""Fills the server's cache with a teacher's states that were computed earlier."""

import functools
from collections.abc import Iterable, Iterator

from lossd import _wire, errors
from lossd._arrays import Array, Host, as_bytes, float_dtype, kind_of
from lossd._link import SERVICE, Deadline, Link
from lossd._tokens import integers
from lossd.head import Head, HeadInfo
from lossd.v1 import teacher_pb2

# States are held until the server has confirmed them, so that they can be sent again.
_BYTES_PER_STREAM = 64 << 20

_Sequence = tuple[list[int], Host]


def put_states(
    link: Link, spec: teacher_pb2.TeacherSpec, head: Head, states: Iterable[tuple[Array, Array]]
) -> None:
    def send(sequences: list[_Sequence], deadline: Deadline) -> None:
        head.upload_if_missing(deadline)
        teach = link.channels()[0].stream_stream(SERVICE + "Teach")
        list(teach(_messages(spec, sequences), timeout=deadline.remaining()))

    held: list[_Sequence] = []
    held_bytes = 0
    for number, pair in enumerate(states):
        if held_bytes >= _BYTES_PER_STREAM:
            link.retry(functools.partial(send, held))
            held, held_bytes = [], 0
        held.append(_checked(number, pair, head.info))
        held_bytes += held[-1][1].nbytes
    link.retry(functools.partial(send, held))


@errors.reading_arguments()
def _checked(number: int, pair: tuple[Array, Array], head: HeadInfo) -> _Sequence:
    token_ids, hidden = pair
    ids, kind = integers("token_ids", token_ids), kind_of(hidden)
    hidden = kind.adopt(hidden)
    if ids.ndim != 1 or not len(ids) or tuple(hidden.shape) != (len(ids), head.hidden):
        raise errors.InvalidArgument(
            f"sequence {number} has token_ids of shape {ids.shape} and states of shape "
            f"{tuple(hidden.shape)}, but they must be [tokens] and [tokens, {head.hidden}]"
        )
    if ids.min() < 0 or ids.max() >= head.vocab:
        raise errors.InvalidArgument(f"sequence {number} has a token outside [0, {head.vocab})")
    dtype = float_dtype(f"sequence {number}", hidden.dtype)
    if head.dtype not in (dtype, "float32"):
        raise errors.InvalidArgument(f"sequence {number} is {dtype}, but the head {head.dtype}")
    return ids.tolist(), kind.to_host(hidden, head.dtype).copy()  # The caller may reuse its array.


def _messages(spec: teacher_pb2.TeacherSpec, sequences: list[_Sequence]) -> Iterator[bytes]:
    yield teacher_pb2.TeachRequest(spec=spec).SerializeToString()
    for ids, hidden in sequences:
        for request in _wire.states_pieces(ids, as_bytes(hidden)):
            yield request.SerializeToString()
