"""The pairs that several modules test."""

import functools

import lossd
from tests.tokenizer_kinds import byte_level, sentencepiece

KINDS = {
    "bytes": byte_level,
    "bytes-bos": functools.partial(byte_level, bos="<|begin|>", nfc=True, added=["<think>"]),
    "pieces": sentencepiece,
    "pieces-always": functools.partial(sentencepiece, dummy="always"),
    "pieces-legacy": functools.partial(sentencepiece, dummy="legacy"),
    "pieces-never": functools.partial(sentencepiece, dummy="never", added=["<think>"]),
    "unigram": functools.partial(sentencepiece, unigram=True),
}


@functools.cache
def pair_of(student, teacher, template=None, teacher_template=None):
    return lossd.TokenizerPair(KINDS[student](0, template), KINDS[teacher](1, teacher_template))
