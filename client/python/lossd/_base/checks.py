"""A call's small inputs, and the checks of their shapes and dtypes that both routes make."""

import math
from collections.abc import Mapping

from lossd._base.arrays import Array, dtype_name
from lossd.errors import InvalidArgument

Shape = tuple[int, ...]

LABELS = ("labels", "nll_labels")
CLASSES = ("classes", "teacher_classes")
SPANS = ("span_positions", "span_weights", "span_log_probs")
ACROSS = (*CLASSES, *SPANS)
PER_ROW = (
    *LABELS,
    "row_weights",
    "entropy_weights",
    "reference_log_probs",
    "old_log_probs",
    "sampling_ratios",
    *SPANS,
)
PER_SEQUENCE = (
    "desirable",
    "advantages",
    "kl_baseline",
    "reference_sequence_log_probs",
    "sequence_sampling_ratios",
)
SMALL_INPUTS = (*PER_ROW, *PER_SEQUENCE, "sequence_offsets", "class_weights", *CLASSES)
TOP_K = ("teacher_top_ids", "teacher_top_log_probs")
INTEGERS = (*LABELS, "sequence_offsets", "desirable", "teacher_top_ids", *CLASSES, "span_positions")


def check_integers(name: str, array: Array) -> None:
    if name in INTEGERS and name != "desirable" and math.prod(array.shape):
        dtype = dtype_name(array.dtype)
        if not dtype.startswith(("int", "uint", "bool")):
            raise InvalidArgument(f"{name} is {dtype}, but must be integers")


def check_rows(name: str, shape: Shape, rows: Shape, has_width: bool = False) -> None:
    """An array of that shape must have an entry, or a vector, for each of those rows."""
    given = tuple(shape[:-1] if has_width else shape)
    flat = len(given) == 1 or (len(rows) == 1 and len(given) > 0)
    if given != rows and not (flat and math.prod(given) == math.prod(rows)):
        raise InvalidArgument(
            f"{name} has shape {tuple(shape)}, but hidden has rows of shape {rows}; "
            "it needs one entry for each row, and labels are not shifted"
        )


def check_inputs(hidden: Shape, vocab: int, inputs: Mapping[str, Array]) -> None:
    """Of a fused loss, given the shape of its hidden states. It reads no array's contents."""
    hidden = tuple(hidden)
    if len(hidden) < 2:
        raise InvalidArgument(
            f"hidden has shape {hidden}, but must be [rows, hidden] or [batch, length, hidden]"
        )
    rows = hidden[:-1]
    for name, array in inputs.items():
        shape = tuple(array.shape)
        check_integers(name, array)
        if name == "labels" and math.prod(rows) != math.prod(shape) == vocab:
            raise InvalidArgument(
                f"labels has {vocab} entries, one for each row of the weight, but hidden has "
                f"shape {hidden}; the two may have changed places"
            )
        if name in PER_ROW or name in TOP_K:
            check_rows(name, shape, rows, has_width=name in TOP_K)
        elif name in SMALL_INPUTS and len(shape) != 1:
            column = name in PER_SEQUENCE and shape[1:] == (1,)
            if not column and not (name == "kl_baseline" and math.prod(shape) == 1):
                raise InvalidArgument(f"{name} has {len(shape)} axes, but must be a vector")


def check_rows_stand_alone(span_weights: Array | None) -> None:
    """For a caller that is to differentiate each row's value."""
    if span_weights is not None:
        raise InvalidArgument(
            "per-token values have no gradients of their own where a span's rows share a term; use "
            "fused_loss, or a TokenizerPair with span_weight=0"
        )


def check_head(weight: Array, bias: Array | None) -> None:
    shape = tuple(weight.shape)
    if len(shape) != 2:
        raise InvalidArgument(f"the weight has shape {shape}, but must be [vocab, hidden]")
    if bias is not None and tuple(bias.shape) != shape[:1]:
        raise InvalidArgument(
            f"the bias has shape {tuple(bias.shape)}, but the weight {shape}; "
            "they must be [vocab] and [vocab, hidden]"
        )


def check_distributions(student: Array, teacher: Array | None, labels: Array | None) -> None:
    """Of a loss on full distributions."""
    shape = tuple(student.shape)
    if len(shape) < 2 or not shape[-1]:
        raise InvalidArgument(f"student has shape {shape}, but must be [rows..., vocab]")
    if labels is not None:
        check_integers("labels", labels)
        if tuple(labels.shape) not in (shape[:-1], (math.prod(shape[:-1]),)):
            raise InvalidArgument(
                f"labels has shape {tuple(labels.shape)}, but student has shape {shape}; it needs "
                "one label for each row, and labels are not shifted"
            )
    if teacher is not None and tuple(teacher.shape) != shape:
        raise InvalidArgument(
            f"teacher has shape {tuple(teacher.shape)}, but student has shape {shape}"
        )


def check_base(base: Array, weight: Array) -> None:
    if len(base.shape) != 2 or base.shape[0] != weight.shape[0]:
        raise InvalidArgument(
            f"the base has shape {tuple(base.shape)}, but the weight {tuple(weight.shape)}; they "
            "need the same number of rows"
        )
