from lossd.v1 import head_pb2 as _head_pb2
from lossd.v1 import teacher_pb2 as _teacher_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class HoldRequest(_message.Message):
    __slots__ = ("heads", "accumulators", "teachers")
    HEADS_FIELD_NUMBER: _ClassVar[int]
    ACCUMULATORS_FIELD_NUMBER: _ClassVar[int]
    TEACHERS_FIELD_NUMBER: _ClassVar[int]
    heads: _containers.RepeatedCompositeFieldContainer[_head_pb2.HeadRef]
    accumulators: _containers.RepeatedScalarFieldContainer[str]
    teachers: _containers.RepeatedCompositeFieldContainer[_teacher_pb2.TeacherRef]
    def __init__(self, heads: _Optional[_Iterable[_Union[_head_pb2.HeadRef, _Mapping]]] = ..., accumulators: _Optional[_Iterable[str]] = ..., teachers: _Optional[_Iterable[_Union[_teacher_pb2.TeacherRef, _Mapping]]] = ...) -> None: ...

class HoldResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
