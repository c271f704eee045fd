"""Text to tokens, each with the bytes that it stands for."""

import json
import re
from typing import Any

import numpy as np

from lossd._base.arrays import Host
from lossd._tokenizers import stream
from lossd._tokenizers.vocabulary import Vocabulary

NOWHERE = -1

_PROBES = {
    "loses capitals": "Hello",
    "changes white space": "a b  c\n\n\td\r\n e ",
    "changes accents or compatible characters": "café ﬁ ² \uff21",
    "has no tokens for some characters": "你好, 🙂 \U00020000 {x_1} \\ ~ 2019",
}
_INVALID = re.compile("[\udc80-\udcff]")
_MARK = "\U0010fffd"


def _without_dummy(step: Any) -> Any:
    """A normaliser or pre-tokenizer, as in tokenizer.json, that puts no space before a text."""
    if isinstance(step, list):
        return [_without_dummy(each) for each in step]
    if not isinstance(step, dict):
        return step
    if step.get("type") == "Prepend":
        return {"type": "Sequence", "normalizers": []}
    off = {"prepend_scheme": "never", "add_prefix_space": False}
    return {key: off[key] if key in off else _without_dummy(it) for key, it in step.items()}


class Encoder:
    """Shares a tokenizer's model, but not its truncation and padding, which any call may change.

    Thread-safe.
    """

    def __init__(self, tokenizer: Any, vocabulary: Vocabulary) -> None:
        from tokenizers import Tokenizer, models

        backend, self._vocabulary = tokenizer.backend_tokenizer, vocabulary
        natural: Any = Tokenizer(models.BPE())
        natural.normalizer, natural.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        self.steps = natural.to_str()
        """The normaliser and the pre-tokenizer, for comparison."""
        self._bare: Any = Tokenizer.from_str(json.dumps(_without_dummy(json.loads(self.steps))))
        self._bare.model = natural.model = backend.model

        self._specials = {id_: text for text, id_ in vocabulary.specials.items()}
        added = {id_: it for id_, it in vocabulary.added.items() if id_ not in self._specials}
        self._bare.add_tokens(list(added.values()))
        self._renumbered = {self._bare.token_to_id(it.content): id_ for id_, it in added.items()}
        self._exceptions = frozenset([*self._specials, *self._renumbered])
        self._byte_ids = {it: id_ for id_, it in enumerate(vocabulary.spellings) if len(it) == 1}

        def spelt(text: str, skip: int = 0) -> str:
            return vocabulary.spell(np.array(natural.encode(text).ids[skip:], np.int64))[0]

        self.dummy_first = spelt("a") == " a"
        """Whether it puts a space before a text."""
        self.dummy_doubles = spelt(" a") == "  a"
        """Whether it does so before a space too."""
        natural.add_special_tokens([_MARK])
        self.dummy_later = spelt(_MARK + "a", skip=1) == " a"
        """Whether it does so after a special token."""

        natural.post_processor = backend.post_processor
        whole = natural.encode("a")
        self.prefix: list[int] = whole.ids[: [*whole.special_tokens_mask, 0].index(0)]
        """The special tokens with which it begins a text."""

    def fault(self) -> str | None:
        """Why its tokens do not give back a text's bytes, if they do not."""
        for reason, text in _PROBES.items():
            piece = stream.of_text(text)
            if self._vocabulary.spell(self.encode(piece)[0])[0] != piece:
                return f"it {reason}, and writes {text!r} as {self._bare.encode(text).tokens}"
        return None

    def encode(self, piece: str) -> tuple[Host, Host, Host]:
        """The ids of a stream with no symbols, and where each starts and ends in it.

        It adds no space, and gives no special token for text. A token that does not have the
        piece's own bytes, as after normalisation, starts and ends NOWHERE.
        """
        text = piece.encode("latin-1").decode(errors="surrogateescape")
        tokens = self._bare.encode(_INVALID.sub("\ufffd", text))
        own, sources = tokens.ids, None
        if not self._exceptions.isdisjoint(own):
            own, sources = self._as_text(own, text)
        ids = np.array(own, np.int64)
        spelt, bounds = self._vocabulary.spell(ids)
        if spelt == piece:
            return ids, bounds[:-1], bounds[1:]
        offsets = np.array(tokens.offsets, np.int64).reshape(-1, 2)
        return ids, *self._placed(
            own, offsets if sources is None else offsets[sources], text, piece
        )

    def _as_text(self, found: list[int], text: str) -> tuple[list[int], list[int]]:
        """With the tokenizer's own ids for added tokens, and the index in `found` of each.

        A Unigram model finds special tokens among its pieces, and those are spelt out.
        """
        spelt = {id_: self._specials[id_] for id_ in {*found} if id_ in self._specials}
        spelt = {id_: stream.of_text(it) for id_, it in spelt.items() if it in text}
        ids, sources = [], []
        for at, id_ in enumerate(found):
            if id_ in self._renumbered:
                own = [self._renumbered[id_]]
            elif id_ in spelt:
                own = [self._byte_ids[byte] for byte in spelt[id_] if byte in self._byte_ids]
            else:
                own = [id_]
            ids += own
            sources += [at] * len(own)
        return ids, sources

    def _placed(self, ids: list[int], offsets: Host, text: str, piece: str) -> tuple[Host, Host]:
        """Finds each token's bytes within the characters that the tokenizer says it came from."""
        codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
        widths = 1 + np.searchsorted([0x80, 0x800, 0x10000], codes, "right")
        widths[(codes >= 0xDC80) & (codes <= 0xDCFF)] = 1
        ranges = np.concatenate([[0], np.cumsum(widths)])[np.minimum(offsets, len(codes))]
        starts, ends = np.full((2, len(ids)), NOWHERE)
        reached = 0
        for at, (id_, (low, high)) in enumerate(zip(ids, ranges.tolist(), strict=True)):
            spelling, start = self._vocabulary.spellings[id_], max(low, reached)
            if start < high and piece.startswith(spelling, start):
                reached = start + len(spelling)
                starts[at], ends[at] = start, reached
        return starts, ends
