"""Bytes, classes and spans, by brute force from their definitions. It shares no code with lossd."""

import collections
import itertools
import re

import numpy as np
from transformers.convert_slow_tokenizer import bytes_to_unicode

IGNORED = -100
BYTE_OF = {letter: byte for byte, letter in bytes_to_unicode().items()}
Span = collections.namedtuple("Span", "row length teacher_row teacher_length")


def bytes_of(tokenizer):
    """By id, with None for a special token."""
    added = tokenizer.added_tokens_decoder
    has_fallback = "<0x00>" in tokenizer.get_vocab()

    def one(token, id_):
        if id_ in added:
            return None if added[id_].special else token.encode()
        if not has_fallback:
            return bytes(BYTE_OF[letter] for letter in token)
        if re.fullmatch("<0x..>", token):
            return bytes.fromhex(token[3:5])
        return token.replace("▁", " ").encode()

    return {id_: one(token, id_) for token, id_ in tokenizer.get_vocab().items()}


def longest_prefix(token, shared):
    if set(token) & {0xC0, 0xC1, *range(0xF5, 0x100)}:
        return None
    prefixes = [token[:length] for length in range(1, len(token) + 1)]
    return max((prefix for prefix in prefixes if prefix in shared), key=len, default=None)


def boundaries(tokenizer, ids):
    """For each token but a BOS, and then for the end: its index, by the bytes that are left.

    Counting from the end makes a dummy space before the text shift nothing.
    """
    table = bytes_of(tokenizer)
    texts = [at for at, id_ in enumerate(ids) if table[id_] is not None]
    return {sum(len(table[id_]) for id_ in ids[at:]): at for at in [*texts, len(ids)]}


def spans_of_text(student, ids, teacher, teacher_ids):
    own, other = boundaries(student, ids), boundaries(teacher, teacher_ids)
    return [
        Span(own[a] - 1, own[b] - own[a], other[a] - 1, other[b] - other[a])
        for a, b in itertools.pairwise(sorted(own.keys() & other.keys(), reverse=True))
        if own[a] and other[a]
    ]


def spans_in(alignment):
    """As the arrays tell them, once they are seen to agree with each other."""
    positions, weights, rows = (
        it.reshape(-1)
        for it in (alignment.span_positions, alignment.span_weights, alignment.teacher_rows)
    )
    ids, scored = alignment.input_ids.reshape(-1), alignment.scored.reshape(-1)
    assert ids.dtype == np.int64 and weights.dtype == np.float32 and scored.dtype == bool
    assert alignment.attention_mask[:, 0].all() and (np.diff(alignment.attention_mask) <= 0).all()
    assert alignment.attention_mask[alignment.scored].all() and scored[rows].all()
    assert (np.diff(alignment.span_entries) > 0).all() and not weights[positions != 0].any()
    assert (ids[alignment.span_entries + 1] == alignment.span_labels).all()
    assert set(alignment.span_starts) == set(np.flatnonzero(weights))
    spans = []
    for row, position in enumerate(positions.tolist()):
        if position == 0:
            entries = alignment.span_entries[alignment.span_starts == row].tolist() or [rows[row]]
            assert entries == list(range(rows[row], rows[row] + len(entries)))
            spans.append(Span(row, 1, int(rows[row]), len(entries)))
        elif position > 0:
            assert (row, position) == (spans[-1].row + position, spans[-1].length)
            assert rows[row] == spans[-1].teacher_row
            spans[-1] = spans[-1]._replace(length=position + 1)
    used = {it.teacher_row + at for it in spans for at in range(it.teacher_length)}
    assert set(np.flatnonzero(scored)) == (used or {0})
    return spans


def scored_text(pair, labels, alignment):
    """The bytes of the spans, which must be the same on both sides, with $ for a stop token."""
    own, other = bytes_of(pair.student), bytes_of(pair.teacher)
    labels, ids, pieces = np.ravel(labels), alignment.input_ids.reshape(-1), []
    for span in spans_in(alignment):
        tokens = labels[span.row :][: span.length]
        if own[tokens[0]] is None:
            assert span.length == span.teacher_length == 1
            pieces.append(b"$")
        else:
            pieces.append(b"".join(own[id_] for id_ in tokens))
            theirs = ids[span.teacher_row + 1 :][: span.teacher_length]
            assert pieces[-1] == b"".join(other[id_] for id_ in theirs)
    return b"".join(pieces)


def shifted(ids, first=1):
    """Labels for the tokens from `first` on."""
    return [*(id_ if at >= first else IGNORED for at, id_ in enumerate(ids[1:], 1)), IGNORED]


def read(alignment, sequence=0):
    return alignment.input_ids[sequence][alignment.attention_mask[sequence] == 1].tolist()
