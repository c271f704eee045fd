"""The keyword arguments of Client.compute, Client.submit and Client.forward."""

from typing import TypedDict

from lossd._arrays import Array
from lossd.accumulator import Accumulator
from lossd.head import Head
from lossd.objectives import Denominators
from lossd.teacher_states import TeacherStates

# lossd.torch and lossd.jax set these from the arrays, and from what is being differentiated.
SET_BY_AUTODIFF = frozenset(
    {"head", "teacher_head", "accumulator", "dtype", "upstream_scale"}
    | {"grad_input", "grad_weight", "grad_bias", "grad_input_dtype", "grad_weight_dtype"}
)


class _Required(TypedDict):
    hidden: Array
    """[rows, hidden], or [batch, length, hidden], where each of the batch is a sequence."""
    head: Head


class Arguments(_Required, total=False):
    """None is the same as leaving one out. docs/losses.md says which inputs each loss takes."""

    teacher_hidden: Array | TeacherStates | None
    """A reference model is a teacher too. A TeacherStates takes no teacher_head."""
    teacher_head: Head | None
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
