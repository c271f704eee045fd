from lossd.v1 import head_pb2 as _head_pb2
from lossd.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class TeacherRef(_message.Message):
    __slots__ = ("name", "version", "tokenizer", "head_version")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    HEAD_VERSION_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: bytes
    tokenizer: bytes
    head_version: bytes
    def __init__(self, name: _Optional[str] = ..., version: _Optional[bytes] = ..., tokenizer: _Optional[bytes] = ..., head_version: _Optional[bytes] = ...) -> None: ...

class TeacherSequence(_message.Message):
    __slots__ = ("teacher", "token_ids", "scored")
    TEACHER_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    SCORED_FIELD_NUMBER: _ClassVar[int]
    teacher: int
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    scored: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, teacher: _Optional[int] = ..., token_ids: _Optional[_Iterable[int]] = ..., scored: _Optional[_Iterable[int]] = ...) -> None: ...

class TeacherTokens(_message.Message):
    __slots__ = ("teachers", "sequences")
    TEACHERS_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    teachers: _containers.RepeatedCompositeFieldContainer[TeacherRef]
    sequences: _containers.RepeatedCompositeFieldContainer[TeacherSequence]
    def __init__(self, teachers: _Optional[_Iterable[_Union[TeacherRef, _Mapping]]] = ..., sequences: _Optional[_Iterable[_Union[TeacherSequence, _Mapping]]] = ...) -> None: ...

class TeacherStates(_message.Message):
    __slots__ = ("tokens", "positions")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    tokens: TeacherTokens
    positions: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tokens: _Optional[_Union[TeacherTokens, _Mapping]] = ..., positions: _Optional[_Iterable[int]] = ...) -> None: ...

class PrefetchRequest(_message.Message):
    __slots__ = ("tokens",)
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    tokens: TeacherTokens
    def __init__(self, tokens: _Optional[_Union[TeacherTokens, _Mapping]] = ...) -> None: ...

class PrefetchResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ReadTeacherHeadRequest(_message.Message):
    __slots__ = ("teacher", "rows", "piece_bytes")
    TEACHER_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    PIECE_BYTES_FIELD_NUMBER: _ClassVar[int]
    teacher: TeacherRef
    rows: _tensor_pb2.RowRange
    piece_bytes: int
    def __init__(self, teacher: _Optional[_Union[TeacherRef, _Mapping]] = ..., rows: _Optional[_Union[_tensor_pb2.RowRange, _Mapping]] = ..., piece_bytes: _Optional[int] = ...) -> None: ...

class ReadTeacherHeadResponse(_message.Message):
    __slots__ = ("norm", "bias", "weight")
    NORM_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    norm: bytes
    bias: bytes
    weight: bytes
    def __init__(self, norm: _Optional[bytes] = ..., bias: _Optional[bytes] = ..., weight: _Optional[bytes] = ...) -> None: ...

class ReadTeacherStatesRequest(_message.Message):
    __slots__ = ("tokens", "piece_bytes")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    PIECE_BYTES_FIELD_NUMBER: _ClassVar[int]
    tokens: TeacherTokens
    piece_bytes: int
    def __init__(self, tokens: _Optional[_Union[TeacherTokens, _Mapping]] = ..., piece_bytes: _Optional[int] = ...) -> None: ...

class ReadTeacherStatesResponse(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class TeacherSpec(_message.Message):
    __slots__ = ("name", "version", "head", "tokenizer", "input_vocab", "max_length", "stored")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    HEAD_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    INPUT_VOCAB_FIELD_NUMBER: _ClassVar[int]
    MAX_LENGTH_FIELD_NUMBER: _ClassVar[int]
    STORED_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: bytes
    head: _head_pb2.HeadRef
    tokenizer: bytes
    input_vocab: int
    max_length: int
    stored: bool
    def __init__(self, name: _Optional[str] = ..., version: _Optional[bytes] = ..., head: _Optional[_Union[_head_pb2.HeadRef, _Mapping]] = ..., tokenizer: _Optional[bytes] = ..., input_vocab: _Optional[int] = ..., max_length: _Optional[int] = ..., stored: bool = ...) -> None: ...

class Pull(_message.Message):
    __slots__ = ("max_tokens",)
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    max_tokens: int
    def __init__(self, max_tokens: _Optional[int] = ...) -> None: ...

class StatesPiece(_message.Message):
    __slots__ = ("token_ids", "data", "scored")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    SCORED_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    scored: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ..., scored: _Optional[_Iterable[int]] = ...) -> None: ...

class SequenceFailure(_message.Message):
    __slots__ = ("token_ids", "reason", "scored")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    SCORED_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    reason: str
    scored: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., reason: _Optional[str] = ..., scored: _Optional[_Iterable[int]] = ...) -> None: ...

class Commit(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class TeachRequest(_message.Message):
    __slots__ = ("spec", "pull", "states", "failure", "commit")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    PULL_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    spec: TeacherSpec
    pull: Pull
    states: StatesPiece
    failure: SequenceFailure
    commit: Commit
    def __init__(self, spec: _Optional[_Union[TeacherSpec, _Mapping]] = ..., pull: _Optional[_Union[Pull, _Mapping]] = ..., states: _Optional[_Union[StatesPiece, _Mapping]] = ..., failure: _Optional[_Union[SequenceFailure, _Mapping]] = ..., commit: _Optional[_Union[Commit, _Mapping]] = ...) -> None: ...

class Registered(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Work(_message.Message):
    __slots__ = ("sequences",)
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    sequences: _containers.RepeatedCompositeFieldContainer[TeacherSequence]
    def __init__(self, sequences: _Optional[_Iterable[_Union[TeacherSequence, _Mapping]]] = ...) -> None: ...

class TeachResponse(_message.Message):
    __slots__ = ("registered", "work")
    REGISTERED_FIELD_NUMBER: _ClassVar[int]
    WORK_FIELD_NUMBER: _ClassVar[int]
    registered: Registered
    work: Work
    def __init__(self, registered: _Optional[_Union[Registered, _Mapping]] = ..., work: _Optional[_Union[Work, _Mapping]] = ...) -> None: ...

class ListTeachersRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class TeacherInfo(_message.Message):
    __slots__ = ("spec", "head", "workers", "shared", "readable", "incarnation")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    HEAD_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    READABLE_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    spec: TeacherSpec
    head: _head_pb2.HeadSpec
    workers: int
    shared: bool
    readable: bool
    incarnation: int
    def __init__(self, spec: _Optional[_Union[TeacherSpec, _Mapping]] = ..., head: _Optional[_Union[_head_pb2.HeadSpec, _Mapping]] = ..., workers: _Optional[int] = ..., shared: bool = ..., readable: bool = ..., incarnation: _Optional[int] = ...) -> None: ...

class ListTeachersResponse(_message.Message):
    __slots__ = ("teachers", "dropped")
    TEACHERS_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    teachers: _containers.RepeatedCompositeFieldContainer[TeacherInfo]
    dropped: _containers.RepeatedCompositeFieldContainer[TeacherRef]
    def __init__(self, teachers: _Optional[_Iterable[_Union[TeacherInfo, _Mapping]]] = ..., dropped: _Optional[_Iterable[_Union[TeacherRef, _Mapping]]] = ...) -> None: ...

class DropTeacherRequest(_message.Message):
    __slots__ = ("name", "version")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: bytes
    def __init__(self, name: _Optional[str] = ..., version: _Optional[bytes] = ...) -> None: ...

class DropTeacherResponse(_message.Message):
    __slots__ = ("dropped",)
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    dropped: int
    def __init__(self, dropped: _Optional[int] = ...) -> None: ...
