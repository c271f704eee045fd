"""Losses on full [rows, vocab] tensors, for compute_distribution.

Such tensors cost far more to ship than to score. Where they come from a linear head, use
Client.compute, which sends hidden states. docs/operators.md has the formulas.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypedDict

from lossd._base.arrays import Array, adopted, float_dtype
from lossd._base.checks import check_distributions
from lossd.errors import InvalidArgument
from lossd.objectives import Denominators, denominator_inputs, fill_options
from lossd.result import means
from lossd.v1 import distribution_pb2

Reduction = Literal["batchmean", "mean", "sum", "none"]
"""Under "none" the loss is the sum, and its terms are in the result."""


@dataclass(frozen=True, kw_only=True)
class Objective:
    """The base class."""

    _field: ClassVar[str]

    def to_proto(self) -> distribution_pb2.DistributionObjective:
        message = distribution_pb2.DistributionObjective()
        fill_options(getattr(message, self._field), self)
        return message


@dataclass(frozen=True, kw_only=True)
class JSD(Objective):
    """The JSD of log-probabilities. beta weights the teacher; 0 is forward KL and 1 reverse KL."""

    _field = "jsd"
    beta: float = 0.5
    reduction: Reduction = "batchmean"


@dataclass(frozen=True, kw_only=True)
class KL(Objective):
    """KL(teacher || student). The student is log-probabilities, and the teacher probabilities."""

    _field = "kl"
    log_target: bool = False
    """The teacher is log-probabilities too."""
    eps: float | None = None
    """The least probability inside the logarithm; 1e-10 by default. Not with log_target."""
    logits: bool = False
    """The student is logits. There are then no elements. Not with log_target."""
    reduction: Reduction = "batchmean"


@dataclass(frozen=True, kw_only=True)
class TVD(Objective):
    """Total variation distance of two probabilities."""

    _field = "tvd"
    logits: bool = False
    """Both are logits. There are then no elements."""
    reduction: Reduction = "batchmean"


@dataclass(frozen=True, kw_only=True)
class CrossEntropy(Objective):
    """The cross-entropy of logits and labels, plus z_loss times the squared log-sum-exp."""

    _field = "cross_entropy"
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    softcap: float | None = None
    reduction: Literal["mean", "sum", "none"] = "mean"


class Arguments(TypedDict, total=False):
    """The keywords of Client.compute_distribution. None means left out."""

    labels: Array
    """One for each row. Cross-entropy needs them; in other losses they only mask."""
    ignore_index: int
    """The label of a row that is not sent. Default -100."""
    class_weights: Array
    denominator: Denominators | float | None
    """In place of the call's own count in a mean."""
    grad: bool
    """Default True."""
    grad_dtype: object
    """Default: the student's."""
    upstream_scale: float | None
    """Multiplies the gradient, but not the loss."""
    elements: bool
    """Also returns a divergence's terms. Default False."""


class Request:
    """The arguments of compute_distribution, checked for either route."""

    def __init__(
        self, objective: Objective, student: Array, teacher: Array | None, keywords: Arguments
    ) -> None:
        if not isinstance(objective, Objective):
            raise InvalidArgument(
                f"objective is {objective!r}, but must be one of lossd.distribution's: JSD(), "
                "KL(), TVD() or CrossEntropy()"
            )
        for name in keywords.keys() - Arguments.__annotations__.keys():
            known = ", ".join(Arguments.__annotations__)
            raise InvalidArgument(f"there is no argument {name}; the keywords are {known}")
        given: dict[str, Any] = {name: it for name, it in keywords.items() if it is not None}
        if "grad_dtype" in given and not given.get("grad", True):
            raise InvalidArgument("grad_dtype has no meaning without a gradient")

        self.objective = objective
        self.student, self.teacher = adopted(student), None if teacher is None else adopted(teacher)
        named: dict[str, Array] = {
            name: given[name] for name in ("labels", "class_weights") if name in given
        }
        named |= denominator_inputs(given.get("denominator"))
        self.inputs = {name: adopted(array) for name, array in named.items()}
        check_distributions(self.student, self.teacher, self.inputs.get("labels"))
        own = float_dtype("student", self.student.dtype)
        if self.teacher is not None:
            float_dtype("teacher", self.teacher.dtype)
        self.grad_dtype = None
        if given.get("grad", True):
            self.grad_dtype = float_dtype("grad_dtype", given.get("grad_dtype", own))
        self.ignore_index: int = given.get("ignore_index", -100)
        self.upstream_scale = float(given["upstream_scale"]) if "upstream_scale" in given else None
        self.elements = bool(given.get("elements"))

    def settings(self) -> dict[str, object]:
        """Its part of a call's spec."""
        return {"inputs": ",".join(self.inputs), "ignore_index": self.ignore_index}


@dataclass(frozen=True)
class Result:
    """What `compute_distribution` returns.

    Its arrays are of the student's library and on its device, and 0 in ignored rows.
    """

    loss: Array
    """A float32 scalar."""
    grad: Array | None
    elements: Array | None
    """float32, shaped like the student, before any reduction."""
    per_row: dict[str, Array]
    """ "loss" before any reduction; for cross-entropy "z_loss" and "prediction" (-1 if ignored)."""
    totals: dict[str, tuple[float, float]]
    """Cross-entropy's "accuracy" and "z_loss" as (sum, live rows), which add up over calls."""
    live_rows: int

    @property
    def metrics(self) -> dict[str, float]:
        """Each metric's mean; 0 where nothing was counted."""
        return means(self.totals)
