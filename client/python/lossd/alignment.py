"""A batch in a teacher's own tokens, and how those line up with the student's."""

from dataclasses import dataclass

from lossd._base.arrays import Host


@dataclass(frozen=True, kw_only=True, eq=False)
class Alignment:
    """What `TokenizerPair.align` returns, and a divergence takes as `alignment`.

    A span is a stretch of text between two neighbouring byte boundaries that both tokenisations
    have. A row, the student's or the teacher's, is in the span of the token that it predicts. An
    entry is an index into the flattened `input_ids`. All arrays are NumPy's.
    """

    input_ids: Host
    """What the teacher reads: [sequences, length] in int64, padded on the right. Each sequence has
    at least one token."""
    attention_mask: Host
    """0 for padding."""
    scored: Host
    """True at the teacher's rows that are in a span. Only their states are needed. If there is no
    span at all, it is true at the first entry alone."""

    classes: Host
    """The class of each of the student's tokens."""
    teacher_classes: Host
    """The class of each of the teacher's tokens."""

    span_positions: Host
    """For each of the student's rows, in the labels' shape: 0 if it begins a span, k if it comes k
    rows into one, and -1 if it is ignored or in none. A span has at most 64 of them; of a longer
    one only the first is kept, with no weight."""
    span_weights: Host
    """Likewise, in float32: the pair's span_weight at the first row of a span that is not one token
    on each side, and otherwise 0."""
    teacher_rows: Host
    """Likewise: the entry of the teacher's first row in the same span. For a row in no span it is
    any entry that is `scored`."""

    span_entries: Host
    """The entries of all the teacher's rows in spans that have a weight, as a rising vector."""
    span_labels: Host
    """The teacher's token that each of those predicts."""
    span_starts: Host
    """For each of those, the student's first row in its span, in the flattened labels."""
