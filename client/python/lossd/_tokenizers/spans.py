"""The stretches between the byte boundaries that two tokenisations of one sequence share."""

from dataclasses import dataclass

import numpy as np

from lossd._base.arrays import Host
from lossd._tokenizers.draft import UNREAD, Placed
from lossd._tokenizers.encoder import NOWHERE


@dataclass(frozen=True, eq=False)
class Spans:
    """What the teacher reads for one sequence, and for each span its first row and its length."""

    teacher_ids: Host
    rows: Host
    lengths: Host
    teacher_rows: Host
    teacher_lengths: Host

    @staticmethod
    def between(bounds: Host, teacher: Placed, prompt: Host) -> "Spans":
        """`bounds` has the places of the student's tokens. The teacher's follow `prompt`."""
        token_at = np.full(bounds[-1] + 2, NOWHERE)  # The last is for an index of NOWHERE.
        token_at[bounds] = np.arange(len(bounds))
        opens, closes = token_at[teacher.starts], token_at[teacher.ends]
        # Row i predicts token i + 1, so a sequence's first token begins no span.
        firsts, lasts = np.flatnonzero(opens > 0), np.flatnonzero(closes != NOWHERE)
        firsts = firsts[firsts <= lasts.max(initial=-1)]
        lasts = lasts[np.searchsorted(lasts, firsts)]

        gaps = np.concatenate([[0], np.cumsum(teacher.starts[1:] != teacher.ends[:-1])])
        is_read = teacher.ids != UNREAD
        rows = len(prompt) + (np.cumsum(is_read) - is_read)[firsts] - 1
        is_span = (gaps[firsts] == gaps[lasts]) & (rows >= 0)
        firsts, lasts = firsts[is_span], lasts[is_span]
        return Spans(
            teacher_ids=np.concatenate([prompt, teacher.ids[is_read]]),
            rows=opens[firsts] - 1,
            lengths=closes[lasts] - opens[firsts],
            teacher_rows=rows[is_span],
            teacher_lengths=lasts - firsts + 1,
        )

    @staticmethod
    def one_to_one(ids: Host, first: int, prompt: Host) -> "Spans":
        """For a teacher that reads the same ids, with any `prompt` in place of ids[: first + 1]."""
        rows = np.arange(first, len(ids) - 1)
        prompt = prompt if len(prompt) else ids[: first + 1]
        ones = np.ones_like(rows)
        teacher_ids = np.concatenate([prompt, ids[first + 1 :]])
        return Spans(teacher_ids, rows, ones, rows - first + len(prompt) - 1, ones)
