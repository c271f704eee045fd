"""A student and a teacher whose tokenizers differ."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from lossd._base.arrays import Array, Host
from lossd._served.prompts import Prompts, each_prompt
from lossd._tokenizers.batch import Sample, alignment_of, samples_of
from lossd._tokenizers.classes import classes_of
from lossd._tokenizers.side import Side, loaded
from lossd._tokenizers.spans import Spans
from lossd._tokenizers.translator import Translator
from lossd.alignment import Alignment
from lossd.errors import InvalidArgument, reading_arguments

_REMEMBERED_SEQUENCES = 256
_NONE = np.zeros(0, np.int64)


class TokenizerPair:
    """A student's tokenizer and a teacher's, for distillation from one to the other.

    Each must be byte-level BPE, or SentencePiece with byte fallback. One that cannot give back its
    text's bytes raises InvalidArgument. A pair is thread-safe and can be pickled. Make it once the
    tokenizers have their added tokens and chat templates, because it does not see later changes.

    A token's class is the longest prefix of its bytes that is a token in both vocabularies. Stop
    tokens form one class, and each other special token that both have is a class of its own. The
    rest are in class 0. With equal vocabularies, a token's class is its id plus 1.

    Args:
        student: a transformers tokenizer or processor, or a name or folder to load one from.
        teacher: the same for the teacher.
        span_weight: the weight of the term that matches the probabilities of a span that is not one
            token on each side.
    """

    student: Any
    """The student's tokenizer. Of a processor, it is the tokenizer that the processor holds."""
    teacher: Any
    """The teacher's tokenizer."""
    span_weight: float
    classes: Host
    """The class of each of the student's tokens, by id, as a read-only array of int64."""
    teacher_classes: Host
    """The class of each of the teacher's tokens."""
    is_same: bool
    """Whether the vocabularies are equal and the teacher reads exactly the student's ids, so that
    the loss is the ordinary one."""

    @reading_arguments()
    def __init__(self, student: Any, teacher: Any, *, span_weight: float = 1.0) -> None:
        if not (math.isfinite(span_weight) and span_weight >= 0):
            raise InvalidArgument(
                f"span_weight is {span_weight}, but must be finite and at least 0"
            )
        self.__setstate__((loaded("student", student), loaded("teacher", teacher), span_weight))

    def __getstate__(self) -> tuple[Any, Any, float]:
        return *self._given, self.span_weight

    def __setstate__(self, state: tuple[Any, Any, float]) -> None:
        self._given, self.span_weight = state[:2], float(state[2])
        student, teacher = Side("student", *state[0]), Side("teacher", *state[1])
        self.student, self.teacher = student.tokenizer, teacher.tokenizer
        self.classes, self.teacher_classes = classes_of(student.vocabulary, teacher.vocabulary)
        self.classes.flags.writeable = self.teacher_classes.flags.writeable = False
        self.is_same = teacher.reads_as(student)
        self._pad = student.vocabulary.pad
        self._translated = functools.lru_cache(_REMEMBERED_SEQUENCES)(
            functools.partial(_translated, Translator(student, teacher))
        )

    def __repr__(self) -> str:
        names = (it.name_or_path or type(it).__name__ for it in (self.student, self.teacher))
        return f"TokenizerPair({', '.join(map(repr, names))}, span_weight={self.span_weight})"

    @reading_arguments()
    def align(
        self,
        input_ids: Array,
        labels: Array,
        attention_mask: Array | None = None,
        *,
        sequence_offsets: Array | None = None,
        prompts: Prompts | None = None,
        ignore_index: int = -100,
    ) -> Alignment:
        """Writes a student's batch in the teacher's tokens, and lines the two up by their bytes.

        The teacher reads a chat that is in the student's template in its own. If it has none, it
        reads the messages with blank lines between them. Anything else it reads as plain text.

        A row is in no span if it predicts a template's own text, if the teacher has read nothing
        before it, or if the teacher's tokens do not give back its bytes. So is a row whose label is
        not the next token, and one whose span begins before the scored part. If only a span's later
        rows are not scored, its first is kept, with no weight.

        Args:
            input_ids: the student's [batch, length] or [length] tokens.
            labels: shifted, as the losses take them, so that row i has the token after
                input_ids[i]. They may lack the last column.
            attention_mask: 0 for padding, on either side.
            sequence_offsets: cuts packed tokens, taken end to end, into sequences.
            prompts: the teacher's token ids, which it reads in place of each sequence's prompt, in
                any form that a Teacher takes. A function is given the student's prompt.
            ignore_index: the label of a row that is not scored.
        """
        samples, shape = samples_of(
            input_ids, labels, attention_mask, sequence_offsets, ignore_index
        )
        own = [_NONE] * len(samples)
        if prompts is not None:
            own = each_prompt(prompts, [sample.query for sample in samples])
        sequences = list(map(self._spans, samples, own))
        return alignment_of(
            sequences, shape, (self.classes, self.teacher_classes), self.span_weight
        )

    def _spans(self, sample: Sample, prompt: Host) -> tuple[Host, Spans]:
        """Also gives the places of the rows that the spans count."""
        if not (sample.places >= 0).any():
            return _NONE, Spans(_NONE, _NONE, _NONE, _NONE, _NONE)
        first, last = np.flatnonzero(sample.query.scored)[[0, -1]].tolist()
        if self.is_same:
            spans = Spans.one_to_one(sample.ids, first, prompt)
            if len(sample.ids) > len(sample.query):  # The last label is not read.
                spans = dataclasses.replace(spans, teacher_ids=spans.teacher_ids[:-1])
            return sample.places, spans
        # Padding that no mask marks would hide a chat's beginning or end.
        kept = np.flatnonzero(sample.ids != self._pad)
        start, end = kept.min(initial=first), kept.max(initial=last + 1) + 1
        cut = first - start + 1 if len(prompt) else None
        spans = self._translated(sample.ids[start:end].tobytes(), cut, prompt.tobytes())
        return sample.places[start : end - 1], spans


def _translated(translator: Translator, ids: bytes, cut: int | None, prompt: bytes) -> Spans:
    """The prompt takes the place of the tokens before `cut`. Arrays are bytes, to be hashed."""
    draft, bounds = translator.translate(np.frombuffer(ids, np.int64))
    placed = draft.encode(None if cut is None else int(bounds[cut]))
    return Spans.between(bounds, placed, np.frombuffer(prompt, np.int64))
