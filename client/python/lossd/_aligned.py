"""Turns an alignment into the inputs that either route takes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lossd._base.arrays import Array, Host, Kind, adopted, to_host
from lossd.alignment import Alignment
from lossd.errors import InvalidArgument
from lossd.objectives import LogProbs
from lossd.teacher import TeacherStates

Score = Callable[[Any, Host], Host]
"""The teacher's log-probabilities of labels, given its states."""


def teachers_scores(route: Any, kind: Kind, head: object, dtype: object) -> Score:
    def score(states: Array | TeacherStates, labels: Host) -> Host:
        if isinstance(states, TeacherStates):
            results = [
                route.score_teacher(LogProbs(), part, kind.from_host(np.where(own, labels, -1)), -1)
                for part, own in states.by_teacher()
            ]
        else:
            given = {"hidden": states, "head": head, "labels": labels, "dtype": dtype}
            results = [route.compute(LogProbs(), **given, grad_input=False)]
        summed: Host = np.sum([to_host(each.per_row["log_prob"]) for each in results], axis=0)
        return summed

    return score


def aligned_inputs(
    alignment: Alignment, states: Array | TeacherStates, score: Score
) -> dict[str, Any]:
    """A Request's fields. `states` are the teacher's, of the alignment's input_ids."""
    states = states if isinstance(states, TeacherStates) else adopted(states)
    if tuple(states.shape[:-1]) != alignment.input_ids.shape:
        raise InvalidArgument(
            f"teacher_hidden has shape {tuple(states.shape)}, but must have a row for each of the "
            f"alignment's input_ids, of shape {alignment.input_ids.shape}"
        )
    entries = states.reshape(alignment.input_ids.size, states.shape[-1])
    positions = alignment.span_positions
    inputs = {
        "teacher_hidden": entries[alignment.teacher_rows],
        "classes": alignment.classes,
        "teacher_classes": alignment.teacher_classes,
        "span_positions": positions,
    }
    if len(alignment.span_entries):
        of_tokens = score(entries[alignment.span_entries], alignment.span_labels)
        of_spans = np.bincount(alignment.span_starts, of_tokens, positions.size)
        inputs["span_log_probs"] = of_spans.astype(np.float32).reshape(positions.shape)
        inputs["span_weights"] = alignment.span_weights
    return inputs
