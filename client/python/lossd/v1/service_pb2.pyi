from lossd.v1 import accumulator_pb2 as _accumulator_pb2
from lossd.v1 import compute_pb2 as _compute_pb2
from lossd.v1 import distribution_pb2 as _distribution_pb2
from lossd.v1 import head_pb2 as _head_pb2
from lossd.v1 import hold_pb2 as _hold_pb2
from lossd.v1 import teacher_pb2 as _teacher_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Mapping as _Mapping, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class GetServerInfoRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetServerInfoResponse(_message.Message):
    __slots__ = ("version", "device", "workspace_bytes", "reserved_bytes")
    class ReservedBytesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    VERSION_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    WORKSPACE_BYTES_FIELD_NUMBER: _ClassVar[int]
    RESERVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    version: str
    device: str
    workspace_bytes: int
    reserved_bytes: _containers.ScalarMap[str, int]
    def __init__(self, version: _Optional[str] = ..., device: _Optional[str] = ..., workspace_bytes: _Optional[int] = ..., reserved_bytes: _Optional[_Mapping[str, int]] = ...) -> None: ...
