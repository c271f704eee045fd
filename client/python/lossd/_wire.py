"""Frames tensor bytes as protobuf messages by hand.

Message objects would copy every byte twice more, holding the interpreter's lock meanwhile. The
lock is what bounds a Python client's rate, so the one copy that remains here runs without it.
"""

import ctypes
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from lossd.v1 import accumulator_pb2, compute_pb2, distribution_pb2, head_pb2, teacher_pb2

Bytes = NDArray[np.uint8]

# Large, since each message passes the lock from thread to thread several times.
PIECE_BYTES = 4 << 20
_STATES_PIECE_BYTES = 1 << 20

_new_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
_address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(
    ("PyBytes_AsString", ctypes.pythonapi)
)


def keep_messages_on_the_heap() -> None:
    """Stops malloc from returning each message's pages to the kernel, to fault them in again.

    glibc raises its thresholds for that to the largest block that has been freed, up to 32 MiB.
    This makes a large call a third faster, and touches no memory.
    """
    np.empty(31 << 20, np.uint8)


def _varint(value: int) -> bytes:
    digits = bytearray()
    while value > 0x7F:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    digits.append(value)
    return bytes(digits)


def _read_varint(message: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while message[at] > 0x7F:
        value |= (message[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
    return value | message[at] << shift, at + 1


def _opening(field: int, length: int) -> bytes:
    """What precedes a length-delimited field's contents."""
    return _varint(field << 3 | 2) + _varint(length)


def _join(prefix: bytes, data: Bytes) -> bytes:
    """prefix + data. The C API lets a new bytes object be filled before anyone else sees it."""
    message: bytes = _new_bytes(None, len(prefix) + len(data))
    start = _address_of(message)
    (ctypes.c_char * len(prefix)).from_address(start).raw = prefix
    ctypes.memmove(start + len(prefix), data.ctypes.data, len(data))
    return message


def _fields(message: bytes, at: int = 0) -> dict[int, int]:
    """A message's integers by field number and, for a field of bytes, where they start."""
    fields = {}
    while at < len(message):
        tag, at = _read_varint(message, at)
        value, at = _read_varint(message, at)
        fields[tag >> 3], at = (at, at + value) if tag & 7 == 2 else (value, at)
        fields[-(tag >> 3)] = at  # Under the negated number, where the field ends.
    return fields


def piece_bytes_for(traffic_bytes: int) -> int:
    """Smaller in a smaller call, where the wait for the first and last piece counts for more."""
    return min(max(traffic_bytes // 40 >> 20 << 20, 1 << 20), PIECE_BYTES)


def pieces(data: Bytes, size: int = PIECE_BYTES) -> list[tuple[int, Bytes]]:
    """The offset and the bytes of each message."""
    return [(at, data[at : at + size]) for at in range(0, len(data), size)]


def input_piece(which: int, offset: int, data: Bytes) -> bytes:
    """A ComputeRequest."""
    inner = compute_pb2.InputPiece(input=which, offset=offset).SerializeToString()  # type: ignore[arg-type]
    inner += _opening(compute_pb2.InputPiece.DATA_FIELD_NUMBER, len(data))
    outer = _opening(compute_pb2.ComputeRequest.PIECE_FIELD_NUMBER, len(inner) + len(data))
    return _join(outer + inner, data)


def weight_piece(data: Bytes) -> bytes:
    """A PutHeadRequest."""
    return _join(_opening(head_pb2.PutHeadRequest.WEIGHT_FIELD_NUMBER, len(data)), data)


def states_pieces(token_ids: list[int], states: Bytes) -> Iterator[teacher_pb2.TeachRequest]:
    """A teacher's states for one sequence, as message objects. Only the first has the tokens."""
    for offset, data in pieces(states, _STATES_PIECE_BYTES):
        request = teacher_pb2.TeachRequest()
        request.states.token_ids.extend(() if offset else token_ids)
        request.states.data = data.tobytes()
        yield request


def distribution_block(fields: dict[int, Bytes]) -> bytes:
    """A ComputeDistributionRequest, from its block's contents by field number."""
    parts: list[bytes | memoryview] = []
    for number, data in fields.items():
        parts += [_opening(number, len(data)), data.data]
    block = distribution_pb2.ComputeDistributionRequest.BLOCK_FIELD_NUMBER
    return b"".join([_opening(block, sum(map(len, parts))), *parts])


def _data(message: bytes, fields: dict[int, int], number: int) -> Bytes:
    return np.frombuffer(message, np.uint8)[fields[number] : fields[-number]]


def output_piece(message: bytes) -> tuple[int, int, Bytes] | None:
    """The output, offset and data of a ComputeResponse; None if it holds no piece."""
    start = _fields(message).get(compute_pb2.ComputeResponse.PIECE_FIELD_NUMBER)
    if start is None:
        return None
    piece, fields = compute_pb2.OutputPiece, _fields(message, start)
    return (
        fields[piece.OUTPUT_FIELD_NUMBER],
        fields.get(piece.OFFSET_FIELD_NUMBER, 0),
        _data(message, fields, piece.DATA_FIELD_NUMBER),
    )


def distribution_piece(message: bytes) -> tuple[int, Bytes] | None:
    """The field number and data of a ComputeDistributionResponse; None if it holds no piece."""
    response, fields = distribution_pb2.ComputeDistributionResponse, _fields(message)
    for number in (response.GRAD_FIELD_NUMBER, response.ELEMENTS_FIELD_NUMBER):
        if number in fields:
            return number, _data(message, fields, number)
    return None


def accumulator_piece(message: bytes) -> Bytes:
    """The data of a ReadAccumulatorResponse."""
    number = accumulator_pb2.ReadAccumulatorResponse.DATA_FIELD_NUMBER
    return _data(message, _fields(message), number)
