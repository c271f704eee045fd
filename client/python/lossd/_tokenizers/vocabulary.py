"""The bytes of each of a tokenizer's tokens, and which tokens are special."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from lossd._base.arrays import Host
from lossd._tokenizers import stream

# Byte-level BPE writes a printable byte as itself, and the others, in order, from U+0100 on.
_UNPRINTABLE = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_BYTE_OF_LETTER = {byte: byte for byte in range(256)} | dict(enumerate(_UNPRINTABLE, 0x100))
_FALLBACK = {f"<0x{byte:02X}>": chr(byte) for byte in range(256)}


def _byte_level(token: str) -> str:
    spelling = token.translate(_BYTE_OF_LETTER)
    return spelling if spelling.isascii() or max(spelling) <= "\xff" else stream.of_text(token)


def _sentencepiece(token: str) -> str:
    return _FALLBACK.get(token) or stream.of_text(token.replace("▁", " "))


class Vocabulary:
    """A snapshot of a tokenizer's tokens. Immutable."""

    def __init__(self, tokenizer: Any, turn_end: str) -> None:
        """`turn_end` is what the chat template writes after an assistant's message."""
        backend = tokenizer.backend_tokenizer
        self.ids: dict[str, int] = backend.get_vocab(with_added_tokens=True)
        self.added: dict[int, Any] = backend.get_added_tokens_decoder()
        self.bos: int | None = tokenizer.bos_token_id
        self.pad: int | None = tokenizer.pad_token_id

        ends = [id_ for id_, it in self.added.items() if turn_end.lstrip().startswith(it.content)]
        ends = sorted(ends, key=lambda id_: len(self.added[id_].content))[-1:]
        self.stops = [id_ for id_ in (tokenizer.eos_token_id, *ends) if id_ is not None]
        """The end of a text, and then the end of a turn."""

        special = {id_ for id_, it in self.added.items() if it.special}
        special.update(tokenizer.all_special_ids, self.stops)
        self.specials = {token: id_ for token, id_ in self.ids.items() if id_ in special}

        steps = (backend.pre_tokenizer, backend.decoder)
        is_byte_level = any("ByteLevel" in repr(step) for step in steps)
        spell = _byte_level if is_byte_level else _sentencepiece
        self.spellings = [stream.NO_TEXT] * (max(self.ids.values(), default=-1) + 1)
        """Each id as a stream."""
        for token, id_ in self.ids.items():
            self.spellings[id_] = spell(token) or stream.NO_TEXT
        if is_byte_level:  # Added tokens are matched before bytes become letters.
            for id_, it in self.added.items():
                self.spellings[id_] = stream.of_text(it.content)
        for id_ in special:
            self.spellings[id_] = stream.of_special(id_)
        self._table = np.array([*self.spellings, stream.NO_TEXT], object)
        self._lengths = np.fromiter(map(len, self._table), np.int64, len(self._table))
        self._special_texts = re.compile(_any_of(self.specials))

    def __len__(self) -> int:
        return len(self.spellings)

    def spell(self, ids: Host) -> tuple[str, Host]:
        """The tokens as a stream, and the place of each in it, followed by the end."""
        known = np.minimum(ids, len(self))
        bounds = np.zeros(len(ids) + 1, np.int64)
        np.cumsum(self._lengths[known], out=bounds[1:])
        return "".join(self._table[known].tolist()), bounds

    def markup(self, text: str) -> str:
        """A template's own text as a stream, in which a special token's text is that token."""
        pieces = self._special_texts.split(text)
        for at in range(1, len(pieces), 2):
            id_ = self.specials[pieces[at]]
            pieces[at] = stream.of_special(id_)
            if id_ in self.added and self.added[id_].lstrip:
                pieces[at - 1] = pieces[at - 1].rstrip()
            if id_ in self.added and self.added[id_].rstrip:
                pieces[at + 1] = pieces[at + 1].lstrip()
        pieces[::2] = map(stream.of_text, pieces[::2])
        return "".join(pieces)


def _any_of(texts: Iterable[str]) -> str:
    longest_first = sorted(texts, key=len, reverse=True)
    return f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})"
