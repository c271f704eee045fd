"""From a padded or packed batch to its sequences, and from their spans to an Alignment."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lossd._base.arrays import Array, Host
from lossd._base.query import TeacherQuery
from lossd._served.tokens import Layout, integers
from lossd._tokenizers.spans import Spans
from lossd.alignment import Alignment
from lossd.errors import InvalidArgument

MAX_SPAN_ROWS = 64


@dataclass(frozen=True, eq=False)
class Sample:
    """One sequence, without its padding."""

    query: TeacherQuery
    """As given, and scored where it has a label."""
    ids: Host
    """With the last row's label after them, if it has one."""
    places: Host
    """For each row, its index in the flattened labels, or -1 unless its label is the next token."""


def _check(layout: Layout, labels: Host) -> None:
    shape = layout.ids.shape
    if len(shape) not in (1, 2):
        raise InvalidArgument(
            f"input_ids has shape {shape}, but must be [batch, length] or [length]"
        )
    if labels.shape not in (shape, (*shape[:-1], shape[-1] - 1)):
        raise InvalidArgument(
            f"labels has shape {labels.shape}, but must have that of input_ids, {shape}, or lack "
            "its last column"
        )
    if layout.mask is not None and layout.mask.shape != shape:
        raise InvalidArgument(
            f"attention_mask has shape {layout.mask.shape}, but input_ids has {shape}"
        )
    if layout.mask is not None and (layout.mask > 1).any():
        raise InvalidArgument("attention_mask must hold only 0 and 1")
    if (at := layout.offsets) is not None and (
        at.ndim != 1 or not at.size or at[0] or at[-1] != layout.ids.size or (np.diff(at) < 0).any()
    ):
        raise InvalidArgument(
            f"sequence_offsets is {at}, but must rise from 0 to the {layout.ids.size} tokens"
        )
    if (lowest := layout.ids.reshape(-1)[layout.is_read].min(initial=0)) < 0:
        raise InvalidArgument(f"input_ids has {lowest}, but a token's id cannot be negative")


def samples_of(
    input_ids: Array, labels: Array, mask: Array | None, offsets: Array | None, ignore_index: int
) -> tuple[list[Sample], tuple[int, ...]]:
    """Also gives the labels' shape."""
    layout, given = Layout.of(input_ids, mask, offsets, None), integers("labels", labels)
    _check(layout, given)
    wanted, places = np.full(layout.ids.shape, ignore_index), np.full(layout.ids.shape, -1)
    wanted[..., : given.shape[-1]] = given
    places[..., : given.shape[-1]] = np.arange(given.size).reshape(given.shape)

    samples = []
    for start, end in itertools.pairwise(layout.starts.tolist()):
        entries = start + np.flatnonzero(layout.is_read[start:end])
        ids, own, place = (it.reshape(-1)[entries] for it in (layout.ids, wanted, places))
        query = TeacherQuery(ids, own != ignore_index)
        if len(ids) and query.scored[-1] and own[-1] >= 0:
            ids = np.append(ids, own[-1])
        rows = len(ids[1:])
        is_next = query.scored[:rows] & (own[:rows] == ids[1:])
        samples.append(Sample(query, ids, np.where(is_next, place[:rows], -1)))
    return samples, given.shape


def _ranges(starts: Host, lengths: Host) -> tuple[Host, Host]:
    """The members of all those ranges, and the position of each in its range."""
    positions = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    return np.repeat(starts, lengths) + positions, positions


def _scored_spans(places: Host, spans: Spans, first_entry: int) -> Host:
    """Each one's first place, length, first entry and teacher's length, as [4, spans].

    A span is cut to one row on each side if it is too long, or if its other rows are not scored.
    """
    gaps = np.concatenate([[0], np.cumsum(np.diff(places) != 1)])
    is_whole = gaps[spans.rows] == gaps[spans.rows + spans.lengths - 1]
    is_whole &= spans.lengths <= MAX_SPAN_ROWS
    lengths, teacher_lengths = np.where(is_whole, [spans.lengths, spans.teacher_lengths], 1)
    starts = places[spans.rows]
    columns = np.stack([starts, lengths, spans.teacher_rows + first_entry, teacher_lengths])
    return columns[:, starts >= 0]


def alignment_of(
    sequences: Sequence[tuple[Host, Spans]],
    shape: tuple[int, ...],
    classes: tuple[Host, Host],
    span_weight: float,
) -> Alignment:
    """Each sequence is its Sample's places and its spans. `shape` is the labels'."""
    width = max([1, *(len(spans.teacher_ids) for _, spans in sequences)])
    ids, mask = np.zeros((2, max(len(sequences), 1), width), np.int64)
    mask[:, 0] = 1
    found = [np.zeros((4, 0), np.int64)]
    for number, (places, spans) in enumerate(sequences):
        ids[number, : len(spans.teacher_ids)] = spans.teacher_ids
        mask[number, : len(spans.teacher_ids)] = 1
        found.append(_scored_spans(places, spans, number * width))
    starts, lengths, entries, teacher_lengths = np.concatenate(found, axis=1)

    spare = entries[0] if len(entries) else 0
    scored = np.zeros(ids.shape, bool)
    scored.flat[spare] = True
    scored.flat[_ranges(entries, teacher_lengths)[0]] = True

    rows, positions = _ranges(starts, lengths)
    span_positions, teacher_rows = np.full(shape, -1, np.int64), np.full(shape, spare, np.int64)
    span_positions.flat[rows] = positions
    teacher_rows.flat[rows] = np.repeat(entries, lengths)

    has_weight = (lengths + teacher_lengths > 2) & (np.float32(span_weight) > 0)
    span_weights = np.zeros(shape, np.float32)
    span_weights.flat[starts[has_weight]] = span_weight
    span_entries, _ = _ranges(entries[has_weight], teacher_lengths[has_weight])
    return Alignment(
        input_ids=ids,
        attention_mask=mask,
        scored=scored,
        classes=classes[0],
        teacher_classes=classes[1],
        span_positions=span_positions,
        span_weights=span_weights,
        teacher_rows=teacher_rows,
        span_entries=span_entries,
        span_labels=ids.reshape(-1)[span_entries + 1],
        span_starts=np.repeat(starts[has_weight], teacher_lengths[has_weight]),
    )
