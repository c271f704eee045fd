"""From a student's sequence to the stream that its teacher reads."""

import re

from lossd._base.arrays import Host
from lossd._tokenizers import stream
from lossd._tokenizers.chats import END_OF_THOUGHTS, THOUGHTS, ChatParser, Turn
from lossd._tokenizers.classes import stops_of
from lossd._tokenizers.draft import Draft
from lossd._tokenizers.encoder import NOWHERE
from lossd._tokenizers.side import Side

_BREAK = "\n\n"


def _symbols(ids: list[int] | set[int]) -> str:
    return "".join(map(stream.of_special, ids))


class Translator:
    """Immutable."""

    def __init__(self, student: Side, teacher: Side) -> None:
        self._student, self._teacher = student, teacher
        own, other = student.vocabulary, teacher.vocabulary
        self._stops = _symbols(stops_of(own, other))
        self._teacher_stops = _symbols(stops_of(other, own))
        self._eos = _symbols(other.stops[:1]) if self._stops else ""
        self._shared = {
            stream.of_special(id_): stream.of_special(other.specials[text])
            for text, id_ in own.specials.items()
            if text in other.specials
        }
        self._prefix = _symbols(student.encoder.prefix)
        self._teacher_prefix = _symbols(teacher.encoder.prefix)
        has_other_bos = own.bos is not None and self._teacher_prefix
        self._openers = self._prefix + (stream.of_special(own.bos or 0) if has_other_bos else "")
        self._chats = ChatParser(student, {*own.stops, *stops_of(own, other)})
        self._thoughts = own.markup(THOUGHTS)
        # What a template writes for a message that has no thoughts begins with one of these.
        tags = (re.escape(other.markup(tag)) for tag in (THOUGHTS, END_OF_THOUGHTS))
        self._no_thoughts = re.compile("|".join(tags))

        places = ["^"] * student.encoder.dummy_first
        if student.encoder.dummy_later:
            places.append("(?<=[^\x00-\xff])")
        elif student.encoder.dummy_first and self._prefix:
            places.append(f"(?<={re.escape(self._prefix[-1])})")
        self._dummies = re.compile(f"(?:{'|'.join(places)}) ") if places else None

    def translate(self, ids: Host) -> tuple[Draft, Host]:
        """Also gives the place of each token in the student's stream, followed by the end."""
        text, bounds = self._student.vocabulary.spell(ids)
        if self._dummies:
            text = self._dummies.sub(stream.DUMMY, text)
        if turns := self._chats.parse(text):
            return self._chat(text, turns), bounds
        draft = Draft(self._teacher.encoder, is_chat=False)
        draft.add(self._teacher_prefix)
        self._copy(draft, text, len(text) - len(text.lstrip(self._openers)), len(text), False)
        return draft, bounds

    def _copy(self, draft: Draft, text: str, start: int, end: int, is_message: bool) -> None:
        """Leaves out the special tokens for which the teacher has nothing."""
        for number, piece in enumerate(stream.SYMBOLS.split(text[start:end])):
            if number % 2 == 0:
                draft.add(piece, start)
            elif piece in self._stops:  # One that the teacher read would end the message.
                own = stream.UNREAD_STOP if is_message else self._shared.get(piece, self._eos)
                draft.add(own, start)
            elif piece in self._shared:
                draft.add(self._shared[piece], start)
            elif piece in self._prefix and not is_message:
                draft.add(self._teacher_prefix)
            start += len(piece)

    def _frames(self, roles: tuple[str, ...]) -> list[str] | None:
        """In the teacher's template. A system prompt that it cannot take opens the next message."""
        template = self._teacher.template
        texts = template.frames(roles)
        if texts is None and roles[0] == "system" and roles[1:]:
            rest = template.frames(roles[1:])
            texts = rest and [rest[0], _BREAK, *rest[1:]]
        return list(map(self._teacher.vocabulary.markup, texts)) if texts else None

    def _chat(self, text: str, turns: list[Turn]) -> Draft:
        frames = self._frames(tuple(turn.role for turn in turns))
        draft = Draft(self._teacher.encoder, is_chat=frames is not None)
        trims = frames is not None and self._teacher.template.trims
        before, *afters = frames or [self._teacher_prefix, *[_BREAK] * len(turns[1:]), self._eos]
        for turn, after in zip(turns, afters, strict=True):
            start, end = turn.start, turn.end
            message = text[start:end]
            if trims and turn.role != "assistant":
                start = end - len(message.lstrip(stream.BLANKS + stream.DUMMY))
                end = start + len(text[start:end].rstrip(stream.BLANKS))
            if turn.role == "assistant" and message.startswith(self._thoughts):
                before = self._no_thoughts.split(before)[0]
            if before.endswith(" ") and text.endswith(" ", 0, start):
                before, start = before[:-1], start - 1  # Both join it to the first word.
            draft.add(before)
            self._copy(draft, text, start, end, True)
            if turn is turns[-1] and turn.stop is None:
                return draft
            before = self._end_turn(draft, turn, after)
        if turns[-1].stop != len(text) - 1:
            draft.add(before)
        return draft

    def _end_turn(self, draft: Draft, turn: Turn, frame: str) -> str:
        """Pairs the student's stop token with the teacher's, and returns the rest of the frame."""
        rest = frame.lstrip(stream.BLANKS)
        if rest and rest[0] in self._teacher_stops:
            draft.add(frame[: -len(rest)])
            draft.add(rest[0], NOWHERE if turn.stop is None else turn.stop)
            return rest[1:]
        if turn.stop is not None and turn.role == "assistant" and self._stops:
            draft.add(stream.UNREAD_STOP, turn.stop)
        return frame
