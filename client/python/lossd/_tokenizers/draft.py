"""The stream that a teacher is to read, and where its tokens lie in the student's."""

from dataclasses import dataclass

import numpy as np

from lossd._base.arrays import Host
from lossd._tokenizers import stream
from lossd._tokenizers.encoder import NOWHERE, Encoder

UNREAD = -1


@dataclass(frozen=True, eq=False)
class Placed:
    """The teacher's tokens. An id of UNREAD stands for an UNREAD_STOP."""

    ids: Host
    starts: Host
    ends: Host
    """In the student's stream, or NOWHERE for a token that is not wholly a copy of it."""


class Draft:
    """Parts of a stream, each of them a copy from the student's stream or the teacher's own."""

    def __init__(self, encoder: Encoder, is_chat: bool) -> None:
        self._encoder = encoder
        self._parts: list[tuple[str, int]] = []
        # The symbols after which a text begins anew. A template's BOS is like any special token.
        self._openers = {"", *(() if is_chat else map(stream.of_special, encoder.prefix[-1:]))}

    def add(self, text: str, source: int = NOWHERE) -> None:
        """Appends a part, which is at `source` in the student's stream."""
        if text.startswith(stream.DUMMY) and self._parts and self._parts[-1][0][-1] <= stream.DUMMY:
            text, source = text[1:], source + 1
        if text:
            self._parts.append((text, source))

    def encode(self, cut: int | None = None) -> Placed:
        """With `cut`, only what follows that place in the student's stream, as a continuation."""
        parts = self._parts if cut is None else self._after(cut)
        empty = np.zeros(0, np.int64)
        columns = [(empty, empty, empty)]
        pieces, at = ["", *stream.SYMBOLS.split("".join(text for text, _ in parts))], 0
        for before, piece in zip(pieces[::2], pieces[1::2], strict=True):
            if before:
                id_ = UNREAD if before == stream.UNREAD_STOP else stream.special_of(before)
                columns.append((np.array([id_]), np.array([at]), np.array([at + 1])))
                at += 1
            if piece:
                continues = before == stream.UNREAD_STOP or (cut is not None and not before)
                columns.append(self._text(piece, at, not continues and self._has_dummy(before)))
                at += len(piece)
        ids, starts, ends = map(np.concatenate, zip(*columns, strict=True))

        bounds = np.cumsum([0, *(len(text) for text, _ in parts)])
        part = np.searchsorted(bounds, np.maximum(starts, 0), "right") - 1
        sources = np.array([source for _, source in parts], np.int64)[part]
        is_copy = (starts != NOWHERE) & (sources != NOWHERE) & (ends <= bounds[part + 1])
        starts, ends = np.where(is_copy, np.stack([starts, ends]) + sources - bounds[part], NOWHERE)
        return Placed(ids, starts, ends)

    def _has_dummy(self, before: str) -> bool:
        return self._encoder.dummy_first if before in self._openers else self._encoder.dummy_later

    def _text(self, piece: str, at: int, has_dummy: bool) -> tuple[Host, Host, Host]:
        """The teacher's dummy space has a place only where the student has one too."""
        text = piece.removeprefix(stream.DUMMY)
        if has_dummy and text and (self._encoder.dummy_doubles or text[0] != " "):
            text = " " + text
        ids, starts, ends = self._encoder.encode(text)
        shift = len(piece) - len(text)
        is_placed = (starts != NOWHERE) & (starts + shift >= 0)
        starts, ends = np.where(is_placed, np.stack([starts, ends]) + at + shift, NOWHERE)
        return ids, starts, ends

    def _after(self, cut: int) -> list[tuple[str, int]]:
        for number, (text, source) in enumerate(self._parts):
            if source != NOWHERE and source + len(text) > cut:
                skipped = max(cut - source, 0)
                return [(text[skipped:], source + skipped), *self._parts[number + 1 :]]
        return []
