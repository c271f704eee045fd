from lossd.v1 import accumulator_pb2 as _accumulator_pb2
from lossd.v1 import head_pb2 as _head_pb2
from lossd.v1 import objective_pb2 as _objective_pb2
from lossd.v1 import teacher_pb2 as _teacher_pb2
from lossd.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Input(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    INPUT_UNSPECIFIED: _ClassVar[Input]
    INPUT_HIDDEN: _ClassVar[Input]
    INPUT_TEACHER_HIDDEN: _ClassVar[Input]
    INPUT_LABELS: _ClassVar[Input]
    INPUT_ROW_WEIGHTS: _ClassVar[Input]
    INPUT_ENTROPY_WEIGHTS: _ClassVar[Input]
    INPUT_CLASS_WEIGHTS: _ClassVar[Input]
    INPUT_SEQUENCE_OFFSETS: _ClassVar[Input]
    INPUT_NLL_LABELS: _ClassVar[Input]
    INPUT_REFERENCE_LOG_PROBS: _ClassVar[Input]
    INPUT_REFERENCE_SEQUENCE_LOG_PROBS: _ClassVar[Input]
    INPUT_DESIRABLE: _ClassVar[Input]
    INPUT_KL_BASELINE: _ClassVar[Input]
    INPUT_ADVANTAGES: _ClassVar[Input]
    INPUT_OLD_LOG_PROBS: _ClassVar[Input]
    INPUT_SAMPLING_RATIOS: _ClassVar[Input]
    INPUT_SEQUENCE_SAMPLING_RATIOS: _ClassVar[Input]
    INPUT_TEACHER_TOP_IDS: _ClassVar[Input]
    INPUT_TEACHER_TOP_LOG_PROBS: _ClassVar[Input]
    INPUT_CLASSES: _ClassVar[Input]
    INPUT_TEACHER_CLASSES: _ClassVar[Input]
    INPUT_SPAN_POSITIONS: _ClassVar[Input]
    INPUT_SPAN_WEIGHTS: _ClassVar[Input]
    INPUT_SPAN_LOG_PROBS: _ClassVar[Input]

class Output(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    OUTPUT_UNSPECIFIED: _ClassVar[Output]
    OUTPUT_GRAD_INPUT: _ClassVar[Output]
    OUTPUT_GRAD_WEIGHT: _ClassVar[Output]
    OUTPUT_GRAD_BIAS: _ClassVar[Output]
INPUT_UNSPECIFIED: Input
INPUT_HIDDEN: Input
INPUT_TEACHER_HIDDEN: Input
INPUT_LABELS: Input
INPUT_ROW_WEIGHTS: Input
INPUT_ENTROPY_WEIGHTS: Input
INPUT_CLASS_WEIGHTS: Input
INPUT_SEQUENCE_OFFSETS: Input
INPUT_NLL_LABELS: Input
INPUT_REFERENCE_LOG_PROBS: Input
INPUT_REFERENCE_SEQUENCE_LOG_PROBS: Input
INPUT_DESIRABLE: Input
INPUT_KL_BASELINE: Input
INPUT_ADVANTAGES: Input
INPUT_OLD_LOG_PROBS: Input
INPUT_SAMPLING_RATIOS: Input
INPUT_SEQUENCE_SAMPLING_RATIOS: Input
INPUT_TEACHER_TOP_IDS: Input
INPUT_TEACHER_TOP_LOG_PROBS: Input
INPUT_CLASSES: Input
INPUT_TEACHER_CLASSES: Input
INPUT_SPAN_POSITIONS: Input
INPUT_SPAN_WEIGHTS: Input
INPUT_SPAN_LOG_PROBS: Input
OUTPUT_UNSPECIFIED: Output
OUTPUT_GRAD_INPUT: Output
OUTPUT_GRAD_WEIGHT: Output
OUTPUT_GRAD_BIAS: Output

class InputSpec(_message.Message):
    __slots__ = ("input", "tensor")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    input: Input
    tensor: _tensor_pb2.TensorSpec
    def __init__(self, input: _Optional[_Union[Input, str]] = ..., tensor: _Optional[_Union[_tensor_pb2.TensorSpec, _Mapping]] = ...) -> None: ...

class OutputSpec(_message.Message):
    __slots__ = ("output", "dtype")
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    output: Output
    dtype: _tensor_pb2.DType
    def __init__(self, output: _Optional[_Union[Output, str]] = ..., dtype: _Optional[_Union[_tensor_pb2.DType, str]] = ...) -> None: ...

class ComputeHeader(_message.Message):
    __slots__ = ("objective", "head", "teacher_head", "inputs", "outputs", "denominators", "ignore_index", "cut_vocab", "contribution", "upstream_scale", "await_backward", "lanes", "piece_bytes", "teacher_states", "precision", "states", "joined_series")
    OBJECTIVE_FIELD_NUMBER: _ClassVar[int]
    HEAD_FIELD_NUMBER: _ClassVar[int]
    TEACHER_HEAD_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    DENOMINATORS_FIELD_NUMBER: _ClassVar[int]
    IGNORE_INDEX_FIELD_NUMBER: _ClassVar[int]
    CUT_VOCAB_FIELD_NUMBER: _ClassVar[int]
    CONTRIBUTION_FIELD_NUMBER: _ClassVar[int]
    UPSTREAM_SCALE_FIELD_NUMBER: _ClassVar[int]
    AWAIT_BACKWARD_FIELD_NUMBER: _ClassVar[int]
    LANES_FIELD_NUMBER: _ClassVar[int]
    PIECE_BYTES_FIELD_NUMBER: _ClassVar[int]
    TEACHER_STATES_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    JOINED_SERIES_FIELD_NUMBER: _ClassVar[int]
    objective: _objective_pb2.Objective
    head: _head_pb2.HeadRef
    teacher_head: _head_pb2.HeadRef
    inputs: _containers.RepeatedCompositeFieldContainer[InputSpec]
    outputs: _containers.RepeatedCompositeFieldContainer[OutputSpec]
    denominators: _objective_pb2.Denominators
    ignore_index: int
    cut_vocab: bool
    contribution: _accumulator_pb2.Contribution
    upstream_scale: float
    await_backward: bool
    lanes: int
    piece_bytes: int
    teacher_states: _teacher_pb2.TeacherStates
    precision: str
    states: _teacher_pb2.TeacherStates
    joined_series: bool
    def __init__(self, objective: _Optional[_Union[_objective_pb2.Objective, _Mapping]] = ..., head: _Optional[_Union[_head_pb2.HeadRef, _Mapping]] = ..., teacher_head: _Optional[_Union[_head_pb2.HeadRef, _Mapping]] = ..., inputs: _Optional[_Iterable[_Union[InputSpec, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[OutputSpec, _Mapping]]] = ..., denominators: _Optional[_Union[_objective_pb2.Denominators, _Mapping]] = ..., ignore_index: _Optional[int] = ..., cut_vocab: bool = ..., contribution: _Optional[_Union[_accumulator_pb2.Contribution, _Mapping]] = ..., upstream_scale: _Optional[float] = ..., await_backward: bool = ..., lanes: _Optional[int] = ..., piece_bytes: _Optional[int] = ..., teacher_states: _Optional[_Union[_teacher_pb2.TeacherStates, _Mapping]] = ..., precision: _Optional[str] = ..., states: _Optional[_Union[_teacher_pb2.TeacherStates, _Mapping]] = ..., joined_series: bool = ...) -> None: ...

class Join(_message.Message):
    __slots__ = ("call_id",)
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    call_id: str
    def __init__(self, call_id: _Optional[str] = ...) -> None: ...

class InputPiece(_message.Message):
    __slots__ = ("input", "offset", "data")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    input: Input
    offset: int
    data: bytes
    def __init__(self, input: _Optional[_Union[Input, str]] = ..., offset: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class Backward(_message.Message):
    __slots__ = ("scale", "row_scales")
    SCALE_FIELD_NUMBER: _ClassVar[int]
    ROW_SCALES_FIELD_NUMBER: _ClassVar[int]
    scale: float
    row_scales: bytes
    def __init__(self, scale: _Optional[float] = ..., row_scales: _Optional[bytes] = ...) -> None: ...

class ComputeRequest(_message.Message):
    __slots__ = ("header", "join", "piece", "backward")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    JOIN_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    BACKWARD_FIELD_NUMBER: _ClassVar[int]
    header: ComputeHeader
    join: Join
    piece: InputPiece
    backward: Backward
    def __init__(self, header: _Optional[_Union[ComputeHeader, _Mapping]] = ..., join: _Optional[_Union[Join, _Mapping]] = ..., piece: _Optional[_Union[InputPiece, _Mapping]] = ..., backward: _Optional[_Union[Backward, _Mapping]] = ...) -> None: ...

class Accepted(_message.Message):
    __slots__ = ("call_id",)
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    call_id: str
    def __init__(self, call_id: _Optional[str] = ...) -> None: ...

class OutputPiece(_message.Message):
    __slots__ = ("output", "offset", "data")
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    output: Output
    offset: int
    data: bytes
    def __init__(self, output: _Optional[_Union[Output, str]] = ..., offset: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class Series(_message.Message):
    __slots__ = ("name", "per_sequence", "dtype", "data")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PER_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    name: str
    per_sequence: bool
    dtype: _tensor_pb2.DType
    data: bytes
    def __init__(self, name: _Optional[str] = ..., per_sequence: bool = ..., dtype: _Optional[_Union[_tensor_pb2.DType, str]] = ..., data: _Optional[bytes] = ...) -> None: ...

class Metric(_message.Message):
    __slots__ = ("sum", "count")
    SUM_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    sum: float
    count: float
    def __init__(self, sum: _Optional[float] = ..., count: _Optional[float] = ...) -> None: ...

class Timings(_message.Message):
    __slots__ = ("queue_seconds", "receive_seconds", "compute_seconds", "teacher_seconds")
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RECEIVE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TEACHER_SECONDS_FIELD_NUMBER: _ClassVar[int]
    queue_seconds: float
    receive_seconds: float
    compute_seconds: float
    teacher_seconds: float
    def __init__(self, queue_seconds: _Optional[float] = ..., receive_seconds: _Optional[float] = ..., compute_seconds: _Optional[float] = ..., teacher_seconds: _Optional[float] = ...) -> None: ...

class Summary(_message.Message):
    __slots__ = ("loss", "metrics", "live_rows", "timings", "series")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Metric
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Metric, _Mapping]] = ...) -> None: ...
    LOSS_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    LIVE_ROWS_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    SERIES_FIELD_NUMBER: _ClassVar[int]
    loss: float
    metrics: _containers.MessageMap[str, Metric]
    live_rows: int
    timings: Timings
    series: _containers.RepeatedCompositeFieldContainer[Series]
    def __init__(self, loss: _Optional[float] = ..., metrics: _Optional[_Mapping[str, Metric]] = ..., live_rows: _Optional[int] = ..., timings: _Optional[_Union[Timings, _Mapping]] = ..., series: _Optional[_Iterable[_Union[Series, _Mapping]]] = ...) -> None: ...

class ComputeResponse(_message.Message):
    __slots__ = ("accepted", "piece", "series", "summary")
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    SERIES_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    accepted: Accepted
    piece: OutputPiece
    series: Series
    summary: Summary
    def __init__(self, accepted: _Optional[_Union[Accepted, _Mapping]] = ..., piece: _Optional[_Union[OutputPiece, _Mapping]] = ..., series: _Optional[_Union[Series, _Mapping]] = ..., summary: _Optional[_Union[Summary, _Mapping]] = ...) -> None: ...
