from lossd.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Contribution(_message.Message):
    __slots__ = ("accumulator", "id")
    ACCUMULATOR_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    accumulator: str
    id: str
    def __init__(self, accumulator: _Optional[str] = ..., id: _Optional[str] = ...) -> None: ...

class ReadAccumulatorRequest(_message.Message):
    __slots__ = ("name", "expected_contributions", "bias", "dtype", "rows", "piece_bytes", "keep_open")
    NAME_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_CONTRIBUTIONS_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    PIECE_BYTES_FIELD_NUMBER: _ClassVar[int]
    KEEP_OPEN_FIELD_NUMBER: _ClassVar[int]
    name: str
    expected_contributions: int
    bias: bool
    dtype: _tensor_pb2.DType
    rows: _tensor_pb2.RowRange
    piece_bytes: int
    keep_open: bool
    def __init__(self, name: _Optional[str] = ..., expected_contributions: _Optional[int] = ..., bias: bool = ..., dtype: _Optional[_Union[_tensor_pb2.DType, str]] = ..., rows: _Optional[_Union[_tensor_pb2.RowRange, _Mapping]] = ..., piece_bytes: _Optional[int] = ..., keep_open: bool = ...) -> None: ...

class ReadAccumulatorResponse(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class DropAccumulatorRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class DropAccumulatorResponse(_message.Message):
    __slots__ = ("dropped",)
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    dropped: bool
    def __init__(self, dropped: bool = ...) -> None: ...
