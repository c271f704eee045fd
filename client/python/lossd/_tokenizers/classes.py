"""The classes by which two vocabularies' distributions are summed."""

import re

import numpy as np

from lossd._base.arrays import Host
from lossd._tokenizers.vocabulary import Vocabulary

_NOT_TEXT = re.compile("[^\x00-\xbf\xc2-\xf4]")
"""A symbol, or a byte that UTF-8 never has."""


def is_equal(one: Vocabulary, other: Vocabulary) -> bool:
    return one.ids == other.ids


def stops_of(own: Vocabulary, other: Vocabulary) -> set[int]:
    """Its stop tokens, with the special tokens that are the other's. Empty if a side has none."""
    if not own.stops or not other.stops:
        return set()
    theirs = {text for text, id_ in other.specials.items() if id_ in other.stops}
    return {*own.stops, *(own.specials[text] for text in theirs & own.specials.keys())}


def classes_of(student: Vocabulary, teacher: Vocabulary) -> tuple[Host, Host]:
    """By id, for each side. Every class but 0 has tokens on both."""
    if is_equal(student, teacher):
        return np.arange(len(student)) + 1, np.arange(len(teacher)) + 1

    theirs = set(teacher.spellings)
    texts = dict.fromkeys(it for it in student.spellings if it in theirs)
    shared = [text for text in texts if not _NOT_TEXT.search(text)]
    numbers = {text: number for number, text in enumerate(shared, 1)}
    specials = [
        text
        for text in sorted(student.specials.keys() & teacher.specials.keys())
        if student.specials[text] not in student.stops
        and teacher.specials[text] not in teacher.stops
    ]

    def class_of(spelling: str) -> int:
        if _NOT_TEXT.search(spelling):
            return 0
        while spelling and spelling not in numbers:
            spelling = spelling[:-1]
        return numbers.get(spelling, 0)

    def table(own: Vocabulary, other: Vocabulary) -> Host:
        classes = np.array([numbers.get(it) or class_of(it) for it in own.spellings], np.int64)
        for number, text in enumerate(specials, len(shared) + 1):
            classes[own.specials[text]] = number
        classes[list(stops_of(own, other))] = len(shared) + len(specials) + 1
        return classes

    return table(student, teacher), table(teacher, student)
