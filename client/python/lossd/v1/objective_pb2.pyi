from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Objective(_message.Message):
    __slots__ = ("jsd", "kl", "tvd", "cosine", "cross_entropy", "log_probs", "dpo", "orpo", "simpo", "cpo", "kto", "grpo")
    JSD_FIELD_NUMBER: _ClassVar[int]
    KL_FIELD_NUMBER: _ClassVar[int]
    TVD_FIELD_NUMBER: _ClassVar[int]
    COSINE_FIELD_NUMBER: _ClassVar[int]
    CROSS_ENTROPY_FIELD_NUMBER: _ClassVar[int]
    LOG_PROBS_FIELD_NUMBER: _ClassVar[int]
    DPO_FIELD_NUMBER: _ClassVar[int]
    ORPO_FIELD_NUMBER: _ClassVar[int]
    SIMPO_FIELD_NUMBER: _ClassVar[int]
    CPO_FIELD_NUMBER: _ClassVar[int]
    KTO_FIELD_NUMBER: _ClassVar[int]
    GRPO_FIELD_NUMBER: _ClassVar[int]
    jsd: Jsd
    kl: Kl
    tvd: Tvd
    cosine: Cosine
    cross_entropy: CrossEntropy
    log_probs: LogProbs
    dpo: Dpo
    orpo: Orpo
    simpo: SimPo
    cpo: Cpo
    kto: Kto
    grpo: Grpo
    def __init__(self, jsd: _Optional[_Union[Jsd, _Mapping]] = ..., kl: _Optional[_Union[Kl, _Mapping]] = ..., tvd: _Optional[_Union[Tvd, _Mapping]] = ..., cosine: _Optional[_Union[Cosine, _Mapping]] = ..., cross_entropy: _Optional[_Union[CrossEntropy, _Mapping]] = ..., log_probs: _Optional[_Union[LogProbs, _Mapping]] = ..., dpo: _Optional[_Union[Dpo, _Mapping]] = ..., orpo: _Optional[_Union[Orpo, _Mapping]] = ..., simpo: _Optional[_Union[SimPo, _Mapping]] = ..., cpo: _Optional[_Union[Cpo, _Mapping]] = ..., kto: _Optional[_Union[Kto, _Mapping]] = ..., grpo: _Optional[_Union[Grpo, _Mapping]] = ...) -> None: ...

class Denominators(_message.Message):
    __slots__ = ("sole", "tokens", "sequences", "nll_tokens", "label_weight")
    SOLE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    NLL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LABEL_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    sole: float
    tokens: float
    sequences: float
    nll_tokens: float
    label_weight: float
    def __init__(self, sole: _Optional[float] = ..., tokens: _Optional[float] = ..., sequences: _Optional[float] = ..., nll_tokens: _Optional[float] = ..., label_weight: _Optional[float] = ...) -> None: ...

class Jsd(_message.Message):
    __slots__ = ("temperature", "soft_weight", "hard_weight", "beta")
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    SOFT_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    HARD_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    BETA_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    soft_weight: float
    hard_weight: float
    beta: float
    def __init__(self, temperature: _Optional[float] = ..., soft_weight: _Optional[float] = ..., hard_weight: _Optional[float] = ..., beta: _Optional[float] = ...) -> None: ...

class Kl(_message.Message):
    __slots__ = ("temperature", "soft_weight", "hard_weight", "reverse")
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    SOFT_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    HARD_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    REVERSE_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    soft_weight: float
    hard_weight: float
    reverse: bool
    def __init__(self, temperature: _Optional[float] = ..., soft_weight: _Optional[float] = ..., hard_weight: _Optional[float] = ..., reverse: bool = ...) -> None: ...

class Tvd(_message.Message):
    __slots__ = ("temperature", "soft_weight", "hard_weight")
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    SOFT_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    HARD_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    soft_weight: float
    hard_weight: float
    def __init__(self, temperature: _Optional[float] = ..., soft_weight: _Optional[float] = ..., hard_weight: _Optional[float] = ...) -> None: ...

class Cosine(_message.Message):
    __slots__ = ("temperature", "soft_weight", "hard_weight", "beta")
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    SOFT_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    HARD_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    BETA_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    soft_weight: float
    hard_weight: float
    beta: float
    def __init__(self, temperature: _Optional[float] = ..., soft_weight: _Optional[float] = ..., hard_weight: _Optional[float] = ..., beta: _Optional[float] = ...) -> None: ...

class CrossEntropy(_message.Message):
    __slots__ = ("label_smoothing", "z_loss", "token_scaling", "reduction")
    LABEL_SMOOTHING_FIELD_NUMBER: _ClassVar[int]
    Z_LOSS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_SCALING_FIELD_NUMBER: _ClassVar[int]
    REDUCTION_FIELD_NUMBER: _ClassVar[int]
    label_smoothing: float
    z_loss: float
    token_scaling: bool
    reduction: str
    def __init__(self, label_smoothing: _Optional[float] = ..., z_loss: _Optional[float] = ..., token_scaling: bool = ..., reduction: _Optional[str] = ...) -> None: ...

class LogProbs(_message.Message):
    __slots__ = ("temperature",)
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    def __init__(self, temperature: _Optional[float] = ...) -> None: ...

class Dpo(_message.Message):
    __slots__ = ("beta", "loss_type", "label_smoothing", "discopop_tau", "average_log_prob", "nll_weight")
    BETA_FIELD_NUMBER: _ClassVar[int]
    LOSS_TYPE_FIELD_NUMBER: _ClassVar[int]
    LABEL_SMOOTHING_FIELD_NUMBER: _ClassVar[int]
    DISCOPOP_TAU_FIELD_NUMBER: _ClassVar[int]
    AVERAGE_LOG_PROB_FIELD_NUMBER: _ClassVar[int]
    NLL_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    beta: float
    loss_type: str
    label_smoothing: float
    discopop_tau: float
    average_log_prob: bool
    nll_weight: float
    def __init__(self, beta: _Optional[float] = ..., loss_type: _Optional[str] = ..., label_smoothing: _Optional[float] = ..., discopop_tau: _Optional[float] = ..., average_log_prob: bool = ..., nll_weight: _Optional[float] = ...) -> None: ...

class Orpo(_message.Message):
    __slots__ = ("beta", "nll_weight")
    BETA_FIELD_NUMBER: _ClassVar[int]
    NLL_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    beta: float
    nll_weight: float
    def __init__(self, beta: _Optional[float] = ..., nll_weight: _Optional[float] = ...) -> None: ...

class SimPo(_message.Message):
    __slots__ = ("beta", "gamma", "label_smoothing", "nll_weight")
    BETA_FIELD_NUMBER: _ClassVar[int]
    GAMMA_FIELD_NUMBER: _ClassVar[int]
    LABEL_SMOOTHING_FIELD_NUMBER: _ClassVar[int]
    NLL_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    beta: float
    gamma: float
    label_smoothing: float
    nll_weight: float
    def __init__(self, beta: _Optional[float] = ..., gamma: _Optional[float] = ..., label_smoothing: _Optional[float] = ..., nll_weight: _Optional[float] = ...) -> None: ...

class Cpo(_message.Message):
    __slots__ = ("beta", "label_smoothing", "average_log_prob", "nll_weight")
    BETA_FIELD_NUMBER: _ClassVar[int]
    LABEL_SMOOTHING_FIELD_NUMBER: _ClassVar[int]
    AVERAGE_LOG_PROB_FIELD_NUMBER: _ClassVar[int]
    NLL_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    beta: float
    label_smoothing: float
    average_log_prob: bool
    nll_weight: float
    def __init__(self, beta: _Optional[float] = ..., label_smoothing: _Optional[float] = ..., average_log_prob: bool = ..., nll_weight: _Optional[float] = ...) -> None: ...

class Kto(_message.Message):
    __slots__ = ("beta", "desirable_weight", "undesirable_weight", "average_log_prob")
    BETA_FIELD_NUMBER: _ClassVar[int]
    DESIRABLE_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    UNDESIRABLE_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    AVERAGE_LOG_PROB_FIELD_NUMBER: _ClassVar[int]
    beta: float
    desirable_weight: float
    undesirable_weight: float
    average_log_prob: bool
    def __init__(self, beta: _Optional[float] = ..., desirable_weight: _Optional[float] = ..., undesirable_weight: _Optional[float] = ..., average_log_prob: bool = ...) -> None: ...

class Grpo(_message.Message):
    __slots__ = ("loss_type", "beta", "temperature", "epsilon_low", "epsilon_high", "delta", "importance_sampling_level", "use_bias_correction_kl", "max_completion_length", "sapo_temperature_pos", "sapo_temperature_neg", "vespo_k_pos", "vespo_lambda_pos", "vespo_k_neg", "vespo_lambda_neg")
    LOSS_TYPE_FIELD_NUMBER: _ClassVar[int]
    BETA_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    EPSILON_LOW_FIELD_NUMBER: _ClassVar[int]
    EPSILON_HIGH_FIELD_NUMBER: _ClassVar[int]
    DELTA_FIELD_NUMBER: _ClassVar[int]
    IMPORTANCE_SAMPLING_LEVEL_FIELD_NUMBER: _ClassVar[int]
    USE_BIAS_CORRECTION_KL_FIELD_NUMBER: _ClassVar[int]
    MAX_COMPLETION_LENGTH_FIELD_NUMBER: _ClassVar[int]
    SAPO_TEMPERATURE_POS_FIELD_NUMBER: _ClassVar[int]
    SAPO_TEMPERATURE_NEG_FIELD_NUMBER: _ClassVar[int]
    VESPO_K_POS_FIELD_NUMBER: _ClassVar[int]
    VESPO_LAMBDA_POS_FIELD_NUMBER: _ClassVar[int]
    VESPO_K_NEG_FIELD_NUMBER: _ClassVar[int]
    VESPO_LAMBDA_NEG_FIELD_NUMBER: _ClassVar[int]
    loss_type: str
    beta: float
    temperature: float
    epsilon_low: float
    epsilon_high: float
    delta: float
    importance_sampling_level: str
    use_bias_correction_kl: bool
    max_completion_length: int
    sapo_temperature_pos: float
    sapo_temperature_neg: float
    vespo_k_pos: float
    vespo_lambda_pos: float
    vespo_k_neg: float
    vespo_lambda_neg: float
    def __init__(self, loss_type: _Optional[str] = ..., beta: _Optional[float] = ..., temperature: _Optional[float] = ..., epsilon_low: _Optional[float] = ..., epsilon_high: _Optional[float] = ..., delta: _Optional[float] = ..., importance_sampling_level: _Optional[str] = ..., use_bias_correction_kl: bool = ..., max_completion_length: _Optional[int] = ..., sapo_temperature_pos: _Optional[float] = ..., sapo_temperature_neg: _Optional[float] = ..., vespo_k_pos: _Optional[float] = ..., vespo_lambda_pos: _Optional[float] = ..., vespo_k_neg: _Optional[float] = ..., vespo_lambda_neg: _Optional[float] = ...) -> None: ...
