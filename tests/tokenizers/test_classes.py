"""A token's class is the longest prefix of its bytes that both vocabularies have."""

import itertools

import numpy as np
import pytest

import lossd
from tests.tokenizer_kinds import byte_level, sentencepiece
from tests.tokenizers.definitions import bytes_of, longest_prefix
from tests.tokenizers.pairs import pair_of


def classes(pair, token, teacher_token=None):
    return (
        pair.classes[pair.student.get_vocab()[token]],
        pair.teacher_classes[pair.teacher.get_vocab()[teacher_token or token]],
    )


@pytest.mark.parametrize(
    "kinds",
    [*itertools.product(["bytes", "bytes-bos", "pieces-never", "unigram"], repeat=2)],
    ids=str,
)
def test_tokens_share_a_class_just_if_they_share_their_longest_prefix(kinds):
    pair = pair_of(*kinds)
    tables = bytes_of(pair.student), bytes_of(pair.teacher)
    shared = set(tables[0].values()) & set(tables[1].values())
    found = {
        (longest_prefix(token, shared), numbers[id_])
        for table, numbers in zip(tables, (pair.classes, pair.teacher_classes), strict=True)
        for id_, token in table.items()
        if token is not None
    }
    assert len(found) == len(dict(found)) == len({number for _, number in found})
    assert (None, 0) in found
    assert set(pair.classes) == set(pair.teacher_classes) == set(range(pair.classes.max() + 1))
    assert (len(pair.classes), len(pair.teacher_classes)) == tuple(map(len, tables))


def test_the_tables_are_read_only():
    pair = pair_of("bytes", "pieces")
    for table in pair.classes, pair.teacher_classes:
        assert table.dtype == np.int64 and not table.flags.writeable


def test_a_fallback_byte_is_in_its_letters_class():
    pair = pair_of("bytes", "pieces")
    assert len({*classes(pair, "a"), *classes(pair, "a", "<0x61>")}) == 1


def test_stop_tokens_are_one_class_and_shared_special_tokens_one_each():
    pair = pair_of("bytes", "pieces", "chatml", "turns")
    stops = {*classes(pair, "<|im_end|>", "<end_of_turn>"), *classes(pair, "<|endoftext|>", "</s>")}
    (stop,), (pad,) = stops, set(classes(pair, "<pad>"))
    assert (pair.classes == stop).sum() == (pair.teacher_classes == stop).sum() == 2
    assert (pair.classes == pad).sum() == (pair.teacher_classes == pad).sum() == 1
    assert classes(pair, "<|im_start|>", "<s>") == (0, 0)


def test_a_special_token_that_stops_the_other_side_is_a_stop_token():
    teacher = byte_level(1, "chatml")
    teacher.eos_token = "<|im_end|>"
    pair = lossd.TokenizerPair(byte_level(0), teacher)
    stops = {*classes(pair, "<|endoftext|>"), *classes(pair, "<|endoftext|>", "<|im_end|>")}
    assert len(stops) == 1 and stops != {0}


def test_stop_tokens_that_one_side_lacks_are_in_class_0():
    pair = lossd.TokenizerPair(byte_level(eos=None), sentencepiece())
    assert pair.teacher_classes[pair.teacher.eos_token_id] == 0


@pytest.mark.parametrize(
    "student, teacher, is_same",
    [
        ({}, {}, True),
        ({"template": "inst"}, {"template": "inst"}, True),
        ({"template": "inst"}, {}, True),
        ({}, {"bos": None}, False),
        ({}, {"dummy": "never"}, False),
    ],
)
def test_equal_vocabularies_keep_every_token_apart(student, teacher, is_same):
    pair = lossd.TokenizerPair(sentencepiece(**student), sentencepiece(**teacher))
    assert pair.classes.tolist() == list(range(1, len(pair.student) + 1))
    assert pair.teacher_classes.tolist() == pair.classes.tolist()
    assert pair.is_same is is_same


def test_another_template_or_vocabulary_is_not_the_same():
    teacher = byte_level(0, "chatml")
    teacher.chat_template = teacher.chat_template.replace("kind", "brief")
    assert not lossd.TokenizerPair(byte_level(0, "chatml"), teacher).is_same
    assert not pair_of("bytes", "bytes").is_same
