"""The keyword arguments of compute, submit and forward."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from lossd._arrays import Array
from lossd.accumulator import Accumulator
from lossd.borrowed_head import BorrowedHead
from lossd.errors import InvalidArgument
from lossd.head import Head
from lossd.objectives import Denominators, Objective
from lossd.teacher_states import TeacherStates

# lossd.torch and lossd.jax set these from the arrays, and from what is being differentiated.
SET_BY_AUTODIFF = frozenset(
    {"head", "teacher_head", "accumulator", "dtype", "upstream_scale"}
    | {"grad_input", "grad_weight", "grad_bias", "grad_input_dtype", "grad_weight_dtype"}
)


class _Required(TypedDict):
    hidden: Array
    """[rows, hidden], or [batch, length, hidden], where each of the batch is a sequence."""
    head: Head | BorrowedHead


class Arguments(_Required, total=False):
    """None is the same as leaving one out. docs/losses.md says which inputs each loss takes."""

    teacher_hidden: Array | TeacherStates | None
    """A reference model is a teacher too. A TeacherStates takes no teacher_head."""
    teacher_head: Head | BorrowedHead | None
    teacher_top_ids: Array | None
    """In place of both: [rows..., k], the tokens that the teacher scores; -1 fills a row."""
    teacher_top_log_probs: Array | None
    """Theirs, at the loss's temperature. All other tokens count as one class, in both models."""
    cut_vocab: bool
    """Cuts vocabularies that differ to their shared prefix."""
    labels: Array | None
    ignore_index: int
    """Default -100."""
    denominator: Denominators | float | None
    """A number stands for the only denominator that applies."""

    dtype: object
    """Casts both hidden states, as autocast would."""
    precision: str | None
    """By default "exact"; or "fast" for gradients partly in fp8."""
    grad_input: bool
    """Default True."""
    grad_weight: bool
    """Default False, or True with an accumulator."""
    grad_bias: bool | None
    """Default: as grad_weight, if the head has a bias."""
    grad_input_dtype: object
    """Default: that of hidden."""
    grad_weight_dtype: object
    """Of grad_weight and grad_bias. Default: the head's."""
    upstream_scale: float | None
    """Multiplies the gradients, but not the loss."""
    accumulator: Accumulator | None
    """Takes grad_weight and grad_bias, which are then not returned."""

    row_weights: Array | None
    entropy_weights: Array | None
    class_weights: Array | None
    sequence_offsets: Array | None
    """For packed rows: [sequences + 1], rising from 0 to the number of rows."""
    nll_labels: Array | None
    reference_log_probs: Array | None
    reference_sequence_log_probs: Array | None
    desirable: Array | None
    kl_baseline: Array | None
    advantages: Array | None
    old_log_probs: Array | None
    sampling_ratios: Array | None
    sequence_sampling_ratios: Array | None


_NAMES = tuple(Arguments.__annotations__)


def check_call(objective: Objective, names: Iterable[str]) -> None:
    if not isinstance(objective, Objective):
        raise InvalidArgument(f"the objective is {objective!r}; pass one like lossd.JSD()")
    for name in names:
        if name not in _NAMES:
            close = difflib.get_close_matches(name, _NAMES, 1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise InvalidArgument(f"there is no argument {name}{hint}")


def checked(objective: Objective, arguments: Mapping[str, Any], head: type) -> dict[str, Any]:
    """The arguments that are not None. `head` is the type of this route's heads."""
    check_call(objective, arguments)
    given = {name: value for name, value in arguments.items() if value is not None}
    for name in {"hidden", "head"} - given.keys():
        raise InvalidArgument(f"{name} is required")
    if isinstance(given.get("teacher_hidden"), TeacherStates):
        if "teacher_head" in given:
            raise InvalidArgument("a teacher by name has its own head; drop teacher_head")
    elif ("teacher_hidden" in given) != ("teacher_head" in given):
        raise InvalidArgument("teacher_hidden and teacher_head must be given together")
    for name in given.keys() & {"head", "teacher_head"}:
        if not isinstance(given[name], head):
            owner = "Client" if head is Head else "Engine"
            raise InvalidArgument(f"{name} must be what {owner}.put_head returned")
    return given
