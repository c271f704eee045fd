"""The messages in a stream that a chat template wrote."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from lossd._tokenizers import stream
from lossd._tokenizers.side import Side

THOUGHTS, END_OF_THOUGHTS = "<think>", "</think>"
_DATE = "\ue002"
_EXCHANGE = ("user", "assistant")
_NEXT = {"system": "user", "user": "assistant", "assistant": "user"}


@dataclass(frozen=True)
class Turn:
    role: str
    start: int
    end: int
    """The message is stream[start:end]."""
    stop: int | None
    """The place of the stop token that ends it, if one does."""


def _pattern(frame: str) -> str:
    """Matches a frame with any date, and with or without dummy spaces."""
    pieces = stream.SYMBOLS.split(frame)
    patterns = list(map(re.escape, pieces))
    for at in range(0, len(pieces), 2):
        if pieces[at].startswith(" ") and at:
            patterns[at] = f"{stream.DUMMY}? ?{re.escape(pieces[at][1:])}"
        elif pieces[at] and at:
            patterns[at] = f"{stream.DUMMY}?{patterns[at]}"
    if len(pieces) > 1 and not pieces[0].strip(stream.BLANKS):  # A model may stop without these.
        patterns[0] = f"(?:{patterns[0]})?"
    return "".join(patterns).replace(stream.of_text(_DATE), "[\x00-\xff]{0,40}?")


class ChatParser:
    """Knows a template's delimiters from chats of placeholders. Immutable."""

    def __init__(self, side: Side, stops: Iterable[int]) -> None:
        symbols = re.escape("".join(map(stream.of_special, stops)))
        self._stop = re.compile(f"[{stream.BLANKS}]*([{symbols}])" if symbols else "(?!)")
        self._heads: dict[re.Pattern[str], str] = {}
        """What may come before the first message, with that message's role."""
        self._after: dict[str, set[str]] = {role: set() for role in _NEXT}
        """What may come between a message of that role and the next."""
        self._tails: set[str] = set()
        prefix = "".join(map(stream.of_special, side.encoder.prefix))
        for first in ((), ("system",)):
            for roles in (("user",), _EXCHANGE, (*_EXCHANGE, "user"), _EXCHANGE * 2):
                self._learn(side, (*first, *roles), prefix)
        self._delimiters = {
            role: re.compile("|".join(map(_pattern, _longest_first(frames))) or "(?!)")
            for role, frames in self._after.items()
        }
        self._endings = self._tails.union(*self._after.values())

    def _learn(self, side: Side, roles: tuple[str, ...], prefix: str) -> None:
        prompts = roles[-1] == "user"
        if (texts := side.template.frames(roles, prompts, _DATE)) is None:
            return
        if prompts and END_OF_THOUGHTS not in texts[-1]:  # Thoughts begin within the message.
            texts = [*texts[:-1], texts[-1].partition(THOUGHTS)[0]]
        head, *frames = map(side.vocabulary.markup, texts)
        if not prompts:
            self._tails.add(frames.pop())
        for role, frame in zip(roles, frames, strict=False):
            if frame:
                self._after[role].add(frame)

        head = head.lstrip(prefix).removeprefix(" ")
        pattern = f"[{re.escape(prefix)}]*" if prefix else ""
        pattern += f"{stream.DUMMY}? ?{_pattern(head)}"
        if not head.strip(stream.BLANKS):  # Only what follows can tell a chat from plain text.
            if self._stop.match(frames[0]) or not stream.SYMBOLS.search(frames[0]):
                return
            pattern += f"(?=[\x00-\xff]*?{_pattern(frames[0])})"
        self._heads.setdefault(re.compile(pattern), roles[0])

    def parse(self, text: str) -> list[Turn] | None:
        """None if it is not a chat. The template's default system prompt is not a turn."""
        heads = [(role, at.end()) for it, role in self._heads.items() if (at := it.match(text))]
        if not heads:
            return None
        role, start = max(heads, key=lambda head: head[1])
        turns = []
        while found := self._delimiters[role].search(text, start):
            stop = self._stop.match(text, *found.span())
            turns.append(Turn(role, start, found.start(), stop.start(1) if stop else None))
            role, start = _NEXT[role], found.end()
        return [*turns, self._last(text, role, start)]

    def _last(self, text: str, role: str, start: int) -> Turn:
        """It may be cut short, or end in any stop token and a part of a delimiter."""
        reach = 2 * max(map(len, self._endings), default=0) + 8
        for found in self._stop.finditer(text, max(start, len(text) - reach)):
            stop = found.start(1)
            rest = text[stop + 1 :].replace(stream.DUMMY, "")
            is_blank = not stream.SYMBOLS.sub("", rest).strip(stream.BLANKS)
            if is_blank or any(text[stop] + rest in ending for ending in self._endings):
                blanks = {it.partition(text[stop])[0] for it in self._tails if text[stop] in it}
                own = max((len(it) for it in blanks if text.endswith(it, start, stop)), default=0)
                return Turn(role, start, stop - own, stop)
        tails = (it for it in self._tails if it.strip(stream.BLANKS) and text.endswith(it, start))
        return Turn(role, start, len(text) - max(map(len, tails), default=0), None)


def _longest_first(frames: Iterable[str]) -> list[str]:
    return sorted(frames, key=lambda frame: (-len(frame), frame))
