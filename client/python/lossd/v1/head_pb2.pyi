from lossd.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class NormKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    NORM_KIND_UNSPECIFIED: _ClassVar[NormKind]
    NORM_KIND_RMS: _ClassVar[NormKind]
    NORM_KIND_GEMMA_RMS: _ClassVar[NormKind]
    NORM_KIND_LAYER: _ClassVar[NormKind]
    NORM_KIND_DYT: _ClassVar[NormKind]
NORM_KIND_UNSPECIFIED: NormKind
NORM_KIND_RMS: NormKind
NORM_KIND_GEMMA_RMS: NormKind
NORM_KIND_LAYER: NormKind
NORM_KIND_DYT: NormKind

class HeadRef(_message.Message):
    __slots__ = ("name", "version")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: bytes
    def __init__(self, name: _Optional[str] = ..., version: _Optional[bytes] = ...) -> None: ...

class NormSpec(_message.Message):
    __slots__ = ("kind", "eps", "alpha")
    KIND_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    ALPHA_FIELD_NUMBER: _ClassVar[int]
    kind: NormKind
    eps: float
    alpha: float
    def __init__(self, kind: _Optional[_Union[NormKind, str]] = ..., eps: _Optional[float] = ..., alpha: _Optional[float] = ...) -> None: ...

class HeadSpec(_message.Message):
    __slots__ = ("ref", "weight", "has_bias", "logit_scale", "softcap", "norm", "frozen_columns")
    REF_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    HAS_BIAS_FIELD_NUMBER: _ClassVar[int]
    LOGIT_SCALE_FIELD_NUMBER: _ClassVar[int]
    SOFTCAP_FIELD_NUMBER: _ClassVar[int]
    NORM_FIELD_NUMBER: _ClassVar[int]
    FROZEN_COLUMNS_FIELD_NUMBER: _ClassVar[int]
    ref: HeadRef
    weight: _tensor_pb2.TensorSpec
    has_bias: bool
    logit_scale: float
    softcap: float
    norm: NormSpec
    frozen_columns: int
    def __init__(self, ref: _Optional[_Union[HeadRef, _Mapping]] = ..., weight: _Optional[_Union[_tensor_pb2.TensorSpec, _Mapping]] = ..., has_bias: bool = ..., logit_scale: _Optional[float] = ..., softcap: _Optional[float] = ..., norm: _Optional[_Union[NormSpec, _Mapping]] = ..., frozen_columns: _Optional[int] = ...) -> None: ...

class PutHeadHeader(_message.Message):
    __slots__ = ("spec", "rows", "norm_weight", "norm_bias", "keep", "base")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    NORM_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    NORM_BIAS_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    spec: HeadSpec
    rows: _tensor_pb2.RowRange
    norm_weight: bytes
    norm_bias: bytes
    keep: bool
    base: HeadRef
    def __init__(self, spec: _Optional[_Union[HeadSpec, _Mapping]] = ..., rows: _Optional[_Union[_tensor_pb2.RowRange, _Mapping]] = ..., norm_weight: _Optional[bytes] = ..., norm_bias: _Optional[bytes] = ..., keep: bool = ..., base: _Optional[_Union[HeadRef, _Mapping]] = ...) -> None: ...

class PutHeadRequest(_message.Message):
    __slots__ = ("header", "bias", "weight")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    header: PutHeadHeader
    bias: bytes
    weight: bytes
    def __init__(self, header: _Optional[_Union[PutHeadHeader, _Mapping]] = ..., bias: _Optional[bytes] = ..., weight: _Optional[bytes] = ...) -> None: ...

class PutHeadResponse(_message.Message):
    __slots__ = ("complete",)
    COMPLETE_FIELD_NUMBER: _ClassVar[int]
    complete: bool
    def __init__(self, complete: bool = ...) -> None: ...

class ClaimHeadRequest(_message.Message):
    __slots__ = ("ref",)
    REF_FIELD_NUMBER: _ClassVar[int]
    ref: HeadRef
    def __init__(self, ref: _Optional[_Union[HeadRef, _Mapping]] = ...) -> None: ...

class ClaimHeadResponse(_message.Message):
    __slots__ = ("complete", "granted")
    COMPLETE_FIELD_NUMBER: _ClassVar[int]
    GRANTED_FIELD_NUMBER: _ClassVar[int]
    complete: bool
    granted: bool
    def __init__(self, complete: bool = ..., granted: bool = ...) -> None: ...

class ListHeadsRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class ListHeadsResponse(_message.Message):
    __slots__ = ("heads",)
    HEADS_FIELD_NUMBER: _ClassVar[int]
    heads: _containers.RepeatedCompositeFieldContainer[HeadSpec]
    def __init__(self, heads: _Optional[_Iterable[_Union[HeadSpec, _Mapping]]] = ...) -> None: ...

class DropHeadRequest(_message.Message):
    __slots__ = ("name", "version")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: bytes
    def __init__(self, name: _Optional[str] = ..., version: _Optional[bytes] = ...) -> None: ...

class DropHeadResponse(_message.Message):
    __slots__ = ("dropped",)
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    dropped: int
    def __init__(self, dropped: _Optional[int] = ...) -> None: ...
