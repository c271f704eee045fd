"""The losses and their options. docs/losses.md has the formulas; the server checks the values."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from lossd.errors import InvalidArgument
from lossd.v1 import objective_pb2


def fill_options(message: Any, options: Any) -> None:
    """Copies a dataclass's fields, except those that are None, to the message's of their names."""
    message.SetInParent()
    for field in dataclasses.fields(options):
        value = getattr(options, field.name)
        if value is None:
            continue
        try:
            setattr(message, field.name, value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InvalidArgument(f"{field.name} cannot be {value!r}: {error}") from None


@dataclass(frozen=True, kw_only=True)
class Objective:
    """The base class. An option left at None takes the default of the variants that use it."""

    _field: ClassVar[str]
    on_sequences: ClassVar[bool] = False

    def to_proto(self) -> objective_pb2.Objective:
        message = objective_pb2.Objective()
        fill_options(getattr(message, self._field), self)
        return message


@dataclass(frozen=True, kw_only=True)
class Denominators:
    """What sums are divided by, in place of a call's own counts, so that calls add up."""

    tokens: float | None = None
    sequences: float | None = None
    """In a paired loss, pairs."""
    nll_tokens: float | None = None
    label_weight: float | None = None


@dataclass(frozen=True, kw_only=True)
class Divergence(Objective):
    """The mean of soft_weight * divergence + hard_weight * the labels' cross-entropy."""

    temperature: float = 1.0
    soft_weight: float = 1.0
    hard_weight: float = 0.0


@dataclass(frozen=True, kw_only=True)
class JSD(Divergence):
    """Generalized Jensen-Shannon divergence. beta weights the teacher; 0 and 1 give KL."""

    _field = "jsd"
    beta: float = 0.5


@dataclass(frozen=True, kw_only=True)
class KL(Divergence):
    """KL(teacher || student), or its reverse."""

    _field = "kl"
    reverse: bool = False


@dataclass(frozen=True, kw_only=True)
class TVD(Divergence):
    """Total variation distance."""

    _field = "tvd"


@dataclass(frozen=True, kw_only=True)
class Cosine(Divergence):
    """beta * (1 - the cosine of the two models' logits)."""

    _field = "cosine"
    beta: float = 1.0


@dataclass(frozen=True, kw_only=True)
class CrossEntropy(Objective):
    """Cross-entropy. Its softcap is the head's, and class_weights is an input of the call."""

    _field = "cross_entropy"
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    token_scaling: bool = False
    reduction: Literal["mean", "sum", "none"] = "mean"


@dataclass(frozen=True, kw_only=True)
class LogProbs(Objective):
    """The sum of the labels' log-probabilities, for building a loss of one's own."""

    _field = "log_probs"
    temperature: float = 1.0


@dataclass(frozen=True, kw_only=True)
class DPO(Objective):
    """Direct preference optimization. As in all paired losses, chosen sequences come first.

    Only the types robust and exo_pair take `label_smoothing`. `discopop_tau` defaults to 0.05.
    """

    _field = "dpo"
    on_sequences = True
    beta: float = 0.1
    loss_type: str = "sigmoid"
    label_smoothing: float = 0.0
    discopop_tau: float | None = None
    average_log_prob: bool = False
    nll_weight: float = 0.0


@dataclass(frozen=True, kw_only=True)
class ORPO(Objective):
    """Odds-ratio preference optimization."""

    _field = "orpo"
    on_sequences = True
    beta: float = 0.1
    nll_weight: float = 1.0


@dataclass(frozen=True, kw_only=True)
class SimPO(Objective):
    """Simple preference optimization."""

    _field = "simpo"
    on_sequences = True
    beta: float = 0.1
    gamma: float = 0.5
    label_smoothing: float = 0.0
    nll_weight: float = 0.0


@dataclass(frozen=True, kw_only=True)
class CPO(Objective):
    """Contrastive preference optimization."""

    _field = "cpo"
    on_sequences = True
    beta: float = 0.1
    label_smoothing: float = 0.0
    average_log_prob: bool = False
    nll_weight: float = 1.0


@dataclass(frozen=True, kw_only=True)
class KTO(Objective):
    """Kahneman-Tversky optimization. Needs the input `desirable`."""

    _field = "kto"
    on_sequences = True
    beta: float = 0.1
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0
    average_log_prob: bool = False


@dataclass(frozen=True, kw_only=True)
class GRPO(Objective):
    """The GRPO family. The labels are the sampled tokens. Needs the input `advantages`.

    - `epsilon_low` (0.2), `delta` (no cap) and `importance_sampling_level="sequence"` are for all
      types but cispo, sapo and vespo.
    - `epsilon_high` (0.2, or 5 in cispo, where it is the cap itself) is for all but sapo and vespo.
    - dr_grpo needs `max_completion_length`.
    - sapo's temperatures default to 1 (`_pos`) and 1.05 (`_neg`).
    - vespo's k and lambda default to 2 and 3 (`_pos`), and to 3 and 2 (`_neg`).
    """

    _field = "grpo"
    on_sequences = True
    loss_type: str = "dapo"
    beta: float = 0.04
    temperature: float = 1.0
    epsilon_low: float | None = None
    epsilon_high: float | None = None
    delta: float | None = None
    importance_sampling_level: str = "token"
    use_bias_correction_kl: bool = False
    max_completion_length: int | None = None
    sapo_temperature_pos: float | None = None
    sapo_temperature_neg: float | None = None
    vespo_k_pos: float | None = None
    vespo_lambda_pos: float | None = None
    vespo_k_neg: float | None = None
    vespo_lambda_neg: float | None = None


def denominator_inputs(given: Denominators | Any) -> dict[str, Any]:
    """By their names as small inputs, since they may be on a device and change with each call."""
    if isinstance(given, Denominators):
        named = {field.name: getattr(given, field.name) for field in dataclasses.fields(given)}
    else:
        named = {"sole": given}
    for value in named.values():
        if value is None or isinstance(value, int | float):
            continue
        shape = [len(value)] if isinstance(value, list | tuple) else getattr(value, "shape", ())
        if (count := math.prod(shape)) != 1:
            raise InvalidArgument(f"a denominator is one number, and not {count}")
    return {f"denominator.{name}": value for name, value in named.items() if value is not None}
