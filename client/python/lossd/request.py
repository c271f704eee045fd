"""What a loss is asked, on either route."""

import dataclasses
import difflib
import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, ParamSpec, Protocol, TypeVar, cast, overload

from lossd._aligned import aligned_inputs, teachers_scores
from lossd._base.arrays import Array, float_dtype, kind_of
from lossd._base.checks import ACROSS, SMALL_INPUTS, TOP_K
from lossd.accumulator import Accumulator
from lossd.alignment import Alignment
from lossd.errors import InvalidArgument, reading_arguments
from lossd.head import BorrowedHead, Head
from lossd.objectives import Denominators, Objective, denominator_inputs
from lossd.teacher import TeacherStates

# lossd.torch and lossd.jax set these from the arrays, and from what is being differentiated.
SET_BY_AUTODIFF = frozenset(
    {"head", "teacher_head", "accumulator", "dtype", "upstream_scale"}
    | {"grad_input", "grad_weight", "grad_bias", "grad_input_dtype", "grad_weight_dtype"}
)


class Wanted(NamedTuple):
    """The dtype of each gradient, or None."""

    input: str | None
    weight: str | None
    bias: str | None


@dataclass
class Request:
    """The arguments of `compute`. docs/losses.md says which inputs each loss takes.

    Passing None is the same as leaving an argument out.
    """

    objective: Objective
    _: KW_ONLY
    hidden: Array = None
    """Required: the hidden states, as [rows, hidden] or [sequences, length, hidden]."""
    head: Head | BorrowedHead | None = None
    """Required: the head of the model in training, from `put_head` or `get_head`."""
    teacher_hidden: Array | TeacherStates | None = None
    """The hidden states of a teacher or a reference model. A TeacherStates needs no head."""
    teacher_head: Head | BorrowedHead | None = None
    teacher_top_ids: Array | None = None
    """[rows..., k], a teacher's top tokens, in place of its states and head. -1 fills a row."""
    teacher_top_log_probs: Array | None = None
    """Those tokens' log-probabilities, already at the loss's temperature. An error about top tokens
    counts only the rows that are not ignored."""
    cut_vocab: bool | None = None
    """Cuts vocabularies that differ to their shared prefix."""
    alignment: Alignment | None = None
    """For a teacher with another tokenizer. teacher_hidden is then of its input_ids."""
    labels: Array | None = None
    """One token id for each row. They are not shifted."""
    ignore_index: int | None = None
    """The label of a row that takes no part. Default -100."""
    denominator: Denominators | float | None = None
    """Replaces the call's own counts. Where only one applies, it may be a number."""

    dtype: object = None
    """Casts both hidden states, as autocast would."""
    precision: str | None = None
    """By default "exact"; or "fast" for GEMMs in 8 bits."""
    grad_input: bool | None = None
    """Whether to compute the gradient by `hidden`. Default True."""
    grad_weight: bool | None = None
    """Whether to compute the weight's gradient. Default False, or True with an accumulator."""
    grad_bias: bool | None = None
    """Default: as grad_weight, if the head has a bias."""
    grad_input_dtype: object = None
    """Default: that of hidden."""
    grad_weight_dtype: object = None
    """Of grad_weight and grad_bias. Default: the head's."""
    upstream_scale: float | None = None
    """Multiplies the gradients, but not the loss."""
    accumulator: Accumulator | None = None
    """Takes grad_weight and grad_bias, which are then not returned."""

    row_weights: Array | None = None
    """For each row, a factor of its term in a divergence, cross-entropy or LogProbs."""
    entropy_weights: Array | None = None
    """For each row, the multiple of its entropy to add to a divergence or LogProbs."""
    class_weights: Array | None = None
    """[vocab], for cross-entropy."""
    sequence_offsets: Array | None = None
    """For packed rows: [sequences + 1], rising from 0 to the number of rows."""
    nll_labels: Array | None = None
    """Replace the labels in a paired loss's likelihood term. Rejected sequences' are unused."""
    reference_log_probs: Array | None = None
    """For each row, the reference's log-probability, in place of a teacher."""
    reference_sequence_log_probs: Array | None = None
    """The same summed over each sequence, for DPO and KTO."""
    desirable: Array | None = None
    """For KTO: whether each sequence is desirable."""
    kl_baseline: Array | None = None
    """For KTO: one number, or one for each sequence. Default 0."""
    advantages: Array | None = None
    """For GRPO: one for each sequence."""
    old_log_probs: Array | None = None
    """For GRPO: each row's log-probability under the policy that sampled it."""
    sampling_ratios: Array | None = None
    """For GRPO: each row's correction for the inference engine's sampling."""
    sequence_sampling_ratios: Array | None = None
    """The same for whole sequences."""

    classes: Array | None = None
    """This and the next four are what `alignment` stands for. Give them in its place where it
    cannot be used, as in lossd.jax, with a row of teacher_hidden for each of the student's."""
    teacher_classes: Array | None = None
    span_positions: Array | None = None
    span_weights: Array | None = None
    span_log_probs: Array | None = None
    """At a span's first row, the teacher's log-probability of its tokens in the span."""

    def __post_init__(self) -> None:
        check_objective(self.objective)
        for name in ("hidden", "head"):
            if getattr(self, name) is None:
                raise InvalidArgument(f"{name} is required")
        if isinstance(self.teacher_hidden, TeacherStates):
            if self.teacher_head is not None:
                raise InvalidArgument(
                    "a teacher by name has its own head; give no teacher_head or weight with it"
                )
        elif (self.teacher_hidden is None) != (self.teacher_head is None):
            raise InvalidArgument(
                "a teacher's or reference's hidden states and head must be given together"
            )

    def resolved(self, route: Any) -> "Request":
        """With the inputs that its alignment stands for. The route scores the teacher's spans."""
        if self.alignment is None:
            return self
        if not isinstance(self.alignment, Alignment):
            raise InvalidArgument("alignment must be what TokenizerPair.align returned")
        if self.labels is None or self.teacher_hidden is None:
            raise InvalidArgument(
                "alignment needs teacher_hidden, and the labels that it was made of"
            )
        for name in ACROSS:
            if getattr(self, name) is not None:
                raise InvalidArgument(f"alignment takes the place of {name}")
        score = teachers_scores(route, kind_of(self.hidden), self.teacher_head, self.dtype)
        inputs = aligned_inputs(self.alignment, self.teacher_hidden, score)
        return dataclasses.replace(self, alignment=None, **inputs)

    def inputs(self) -> dict[str, Array]:
        """Those that a route reads on the host."""
        named = {name: getattr(self, name) for name in (*SMALL_INPUTS, *TOP_K)}
        given = {name: value for name, value in named.items() if value is not None}
        return given | denominator_inputs(self.denominator)

    def settings(self) -> dict[str, object]:
        """Its part of a call's spec."""
        scale = self.upstream_scale
        return {
            "ignore_index": self.ignore_index,
            "cut_vocab": self.cut_vocab,
            "precision": self.precision,
            "upstream_scale": None if scale is None else float(scale),
        }

    def wanted(self, hidden_dtype: object, head_dtype: object, has_bias: bool) -> Wanted:
        weight = self.accumulator is not None if self.grad_weight is None else self.grad_weight
        bias = weight and has_bias if self.grad_bias is None else self.grad_bias
        of_input = float_dtype("grad_input_dtype", self.grad_input_dtype or hidden_dtype)
        of_head = float_dtype("the gradient's dtype", self.grad_weight_dtype or head_dtype)
        return Wanted(
            of_input if self.grad_input is None or self.grad_input else None,
            of_head if weight else None,
            of_head if bias else None,
        )


KEYWORDS = tuple(field.name for field in dataclasses.fields(Request) if field.kw_only)


def check_objective(objective: object) -> None:
    if not isinstance(objective, Objective):
        raise InvalidArgument(f"the objective is {objective!r}; pass one like lossd.JSD()")


def check_keywords(names: Iterable[str]) -> None:
    for name in names:
        if name not in KEYWORDS:
            close = difflib.get_close_matches(name, KEYWORDS, 1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise InvalidArgument(f"there is no argument {name}{hint}")


_Fields = ParamSpec("_Fields")
_Result = TypeVar("_Result", covariant=True)
_Value = TypeVar("_Value")


class _Method(Protocol[_Fields, _Result]):
    @overload
    def __call__(self, request: Request, /) -> _Result: ...
    @overload
    def __call__(self, *arguments: _Fields.args, **keywords: _Fields.kwargs) -> _Result: ...


def _taking_fields_of(
    make: Callable[_Fields, Request],
) -> Callable[[Callable[[Any, Request], _Value]], _Method[_Fields, _Value]]:
    def decorate(method: Callable[[Any, Request], _Value]) -> _Method[_Fields, _Value]:
        @functools.wraps(method)
        @reading_arguments()
        def call(self: Any, objective: Any, **keywords: Any) -> _Value:
            if isinstance(objective, Request) and not keywords:
                return method(self, objective.resolved(self))
            check_keywords(keywords)
            return method(self, Request(objective, **keywords).resolved(self))

        fields = inspect.signature(Request.__init__)
        returned = inspect.signature(method).return_annotation
        cast(Any, call).__signature__ = fields.replace(return_annotation=returned)
        return cast(_Method[_Fields, _Value], call)

    return decorate


takes_request = _taking_fields_of(Request)
"""For a route's method of a Request, which then also takes the objective and keywords that make
one. The method never sees an alignment."""
