from lossd.v1 import compute_pb2 as _compute_pb2
from lossd.v1 import objective_pb2 as _objective_pb2
from lossd.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DistributionObjective(_message.Message):
    __slots__ = ("jsd", "kl", "tvd", "cross_entropy")
    JSD_FIELD_NUMBER: _ClassVar[int]
    KL_FIELD_NUMBER: _ClassVar[int]
    TVD_FIELD_NUMBER: _ClassVar[int]
    CROSS_ENTROPY_FIELD_NUMBER: _ClassVar[int]
    jsd: DistributionJsd
    kl: DistributionKl
    tvd: DistributionTvd
    cross_entropy: DistributionCrossEntropy
    def __init__(self, jsd: _Optional[_Union[DistributionJsd, _Mapping]] = ..., kl: _Optional[_Union[DistributionKl, _Mapping]] = ..., tvd: _Optional[_Union[DistributionTvd, _Mapping]] = ..., cross_entropy: _Optional[_Union[DistributionCrossEntropy, _Mapping]] = ...) -> None: ...

class DistributionJsd(_message.Message):
    __slots__ = ("reduction", "beta")
    REDUCTION_FIELD_NUMBER: _ClassVar[int]
    BETA_FIELD_NUMBER: _ClassVar[int]
    reduction: str
    beta: float
    def __init__(self, reduction: _Optional[str] = ..., beta: _Optional[float] = ...) -> None: ...

class DistributionKl(_message.Message):
    __slots__ = ("reduction", "log_target", "eps", "logits")
    REDUCTION_FIELD_NUMBER: _ClassVar[int]
    LOG_TARGET_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    LOGITS_FIELD_NUMBER: _ClassVar[int]
    reduction: str
    log_target: bool
    eps: float
    logits: bool
    def __init__(self, reduction: _Optional[str] = ..., log_target: bool = ..., eps: _Optional[float] = ..., logits: bool = ...) -> None: ...

class DistributionTvd(_message.Message):
    __slots__ = ("reduction", "logits")
    REDUCTION_FIELD_NUMBER: _ClassVar[int]
    LOGITS_FIELD_NUMBER: _ClassVar[int]
    reduction: str
    logits: bool
    def __init__(self, reduction: _Optional[str] = ..., logits: bool = ...) -> None: ...

class DistributionCrossEntropy(_message.Message):
    __slots__ = ("reduction", "label_smoothing", "z_loss", "softcap")
    REDUCTION_FIELD_NUMBER: _ClassVar[int]
    LABEL_SMOOTHING_FIELD_NUMBER: _ClassVar[int]
    Z_LOSS_FIELD_NUMBER: _ClassVar[int]
    SOFTCAP_FIELD_NUMBER: _ClassVar[int]
    reduction: str
    label_smoothing: float
    z_loss: float
    softcap: float
    def __init__(self, reduction: _Optional[str] = ..., label_smoothing: _Optional[float] = ..., z_loss: _Optional[float] = ..., softcap: _Optional[float] = ...) -> None: ...

class DistributionHeader(_message.Message):
    __slots__ = ("objective", "student", "teacher", "labels", "ignore_index", "class_weights", "denominators", "rows", "block_rows", "grad_dtype", "elements_dtype", "upstream_scale", "piece_bytes")
    OBJECTIVE_FIELD_NUMBER: _ClassVar[int]
    STUDENT_FIELD_NUMBER: _ClassVar[int]
    TEACHER_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    IGNORE_INDEX_FIELD_NUMBER: _ClassVar[int]
    CLASS_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    DENOMINATORS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_ROWS_FIELD_NUMBER: _ClassVar[int]
    GRAD_DTYPE_FIELD_NUMBER: _ClassVar[int]
    ELEMENTS_DTYPE_FIELD_NUMBER: _ClassVar[int]
    UPSTREAM_SCALE_FIELD_NUMBER: _ClassVar[int]
    PIECE_BYTES_FIELD_NUMBER: _ClassVar[int]
    objective: DistributionObjective
    student: _tensor_pb2.TensorSpec
    teacher: _tensor_pb2.TensorSpec
    labels: bytes
    ignore_index: int
    class_weights: bytes
    denominators: _objective_pb2.Denominators
    rows: _tensor_pb2.RowRange
    block_rows: int
    grad_dtype: _tensor_pb2.DType
    elements_dtype: _tensor_pb2.DType
    upstream_scale: float
    piece_bytes: int
    def __init__(self, objective: _Optional[_Union[DistributionObjective, _Mapping]] = ..., student: _Optional[_Union[_tensor_pb2.TensorSpec, _Mapping]] = ..., teacher: _Optional[_Union[_tensor_pb2.TensorSpec, _Mapping]] = ..., labels: _Optional[bytes] = ..., ignore_index: _Optional[int] = ..., class_weights: _Optional[bytes] = ..., denominators: _Optional[_Union[_objective_pb2.Denominators, _Mapping]] = ..., rows: _Optional[_Union[_tensor_pb2.RowRange, _Mapping]] = ..., block_rows: _Optional[int] = ..., grad_dtype: _Optional[_Union[_tensor_pb2.DType, str]] = ..., elements_dtype: _Optional[_Union[_tensor_pb2.DType, str]] = ..., upstream_scale: _Optional[float] = ..., piece_bytes: _Optional[int] = ...) -> None: ...

class DistributionBlock(_message.Message):
    __slots__ = ("student", "teacher")
    STUDENT_FIELD_NUMBER: _ClassVar[int]
    TEACHER_FIELD_NUMBER: _ClassVar[int]
    student: bytes
    teacher: bytes
    def __init__(self, student: _Optional[bytes] = ..., teacher: _Optional[bytes] = ...) -> None: ...

class ComputeDistributionRequest(_message.Message):
    __slots__ = ("header", "block")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    header: DistributionHeader
    block: DistributionBlock
    def __init__(self, header: _Optional[_Union[DistributionHeader, _Mapping]] = ..., block: _Optional[_Union[DistributionBlock, _Mapping]] = ...) -> None: ...

class ComputeDistributionResponse(_message.Message):
    __slots__ = ("grad", "elements", "series", "summary")
    GRAD_FIELD_NUMBER: _ClassVar[int]
    ELEMENTS_FIELD_NUMBER: _ClassVar[int]
    SERIES_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    grad: bytes
    elements: bytes
    series: _compute_pb2.Series
    summary: _compute_pb2.Summary
    def __init__(self, grad: _Optional[bytes] = ..., elements: _Optional[bytes] = ..., series: _Optional[_Union[_compute_pb2.Series, _Mapping]] = ..., summary: _Optional[_Union[_compute_pb2.Summary, _Mapping]] = ...) -> None: ...
