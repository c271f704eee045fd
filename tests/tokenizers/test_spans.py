"""Plain text is cut at the byte boundaries that both tokenisations have."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lossd
from tests.tokenizer_kinds import PHRASES, byte_level, sentencepiece, text
from tests.tokenizers.definitions import (
    IGNORED,
    Span,
    bytes_of,
    read,
    scored_text,
    shifted,
    spans_in,
    spans_of_text,
)
from tests.tokenizers.pairs import KINDS, pair_of

kinds = st.sampled_from(list(KINDS))
# A leading space cannot be told from a dummy one, and an added token would be given one.
texts = st.lists(st.sampled_from([*PHRASES, *" " * 20, "\r\n", "\t", "\x00", "𠀀"])).map(
    lambda pieces: "".join(pieces).lstrip(" ") or "x"
)


def encoded(tokenizer, piece):
    return tokenizer(piece, add_special_tokens=False).input_ids


@settings(max_examples=200)
@given(kinds, kinds, texts, st.integers(1, 8))
def test_the_spans_are_those_of_the_definition(student, teacher, sample, first):
    pair = pair_of(student, teacher)
    ids, teacher_ids = pair.student(sample).input_ids, pair.teacher(sample).input_ids
    alignment = pair.align(ids, shifted(ids, first))
    expected = spans_of_text(pair.student, ids, pair.teacher, teacher_ids)
    expected = [span for span in expected if span.row + 1 >= first]
    assert spans_in(alignment) == expected
    assert read(alignment) == teacher_ids or len(ids) <= first
    uneven = [span.row for span in expected if (span.length, span.teacher_length) != (1, 1)]
    assert np.flatnonzero(alignment.span_weights).tolist() == uneven


@settings(max_examples=200)
@given(kinds, kinds, st.sampled_from([None, "chatml", "inst"]), st.data())
def test_any_tokens_give_spans_with_equal_bytes_and_then_recover(student, teacher, template, data):
    pair = pair_of(student, teacher, template, "turns")
    last = len(pair.student) - 1
    noise = data.draw(st.lists(st.integers(0, last) | st.integers(last - 5, last), max_size=30))
    head = [{"role": "user", "content": "why"}]
    ids = pair.student.apply_chat_template(head, return_dict=False) if template else []
    ids = [*ids, *noise, *encoded(pair.student, "a\n7 is the answer")]
    assert scored_text(pair, ids[1:], pair.align(ids, ids[1:])).endswith(b" is the answer")


@pytest.mark.parametrize("teacher", ["bytes", "pieces"])
def test_tokens_that_are_not_the_tokenizers_choice_are_aligned(teacher):
    pair = pair_of("bytes", teacher)
    ids = pair.student.convert_tokens_to_ids(list("TheĠskyĠisĠblue"))
    alignment = pair.align(ids, ids[1:])
    assert read(alignment) == pair.teacher("The sky is blue").input_ids
    assert scored_text(pair, ids[1:], alignment).endswith(b" sky is blue")


@pytest.mark.parametrize(
    "teacher, odd",
    [
        ("bytes-bos", "e\u0301".encode()),  # NFC joins these.
        ("pieces", "▁".encode()),
        ("bytes", b"\xff"),
        ("pieces", b"\x9f\x99"),
        ("unigram", b"<0x41>"),
    ],
)
def test_only_the_rows_that_do_not_come_back_go_unscored(teacher, odd):
    pair = pair_of("bytes-bos", teacher)
    ids_of = {token: id_ for id_, token in bytes_of(pair.student).items()}
    before, after = encoded(pair.student, "a\n你好 7"), encoded(pair.student, "7 🙂 sky")
    ids = [*before, *(ids_of[bytes([byte])] for byte in odd), *after]
    scored = scored_text(pair, ids[1:], pair.align(ids, ids[1:]))
    assert scored.decode() == "\n你好 77 🙂 sky"


@pytest.mark.parametrize("teacher", ["bytes", "pieces", "unigram"])
def test_text_that_spells_a_special_token_stays_text(teacher):
    pair = pair_of("bytes", teacher, None, "turns")
    sample = "a\n</s> <end_of_turn> <s> b"
    ids = pair.student(sample).input_ids
    alignment = pair.align(ids, ids[1:])
    assert None not in [bytes_of(pair.teacher)[id_] for id_ in read(alignment)[1:]]
    assert scored_text(pair, ids[1:], alignment).decode() == sample[1:]


def test_added_tokens_have_their_texts_bytes():
    student = byte_level(0, added=["<think>", "né à"])
    pair = lossd.TokenizerPair(student, sentencepiece(1, dummy="never", added=["à", "<think>"]))
    ids = student(sample := "a<think>né à").input_ids
    alignment = pair.align(ids, ids[1:])
    assert read(alignment) == pair.teacher(sample).input_ids
    assert scored_text(pair, ids[1:], alignment).decode() == sample[1:]


def test_documents_that_follow_each_other_keep_their_stop_tokens():
    pair = pair_of("pieces", "bytes-bos")
    ids, expected = (
        [id_ for each in ("7 sky", "7 air") for id_ in [*it(each).input_ids, it.eos_token_id]]
        for it in (pair.student, pair.teacher)
    )
    alignment = pair.align(ids, ids[1:])
    assert read(alignment) == expected
    assert scored_text(pair, ids[1:], alignment) == b"7 sky$7 air$"


def test_an_id_past_the_vocabulary_is_left_out():
    pair = pair_of("bytes", "pieces-never")
    ids = [*encoded(pair.student, "7 sky"), len(pair.student) + 3, *encoded(pair.student, " air")]
    alignment = pair.align(ids, ids[1:])
    assert read(alignment) == pair.teacher("7 sky air").input_ids
    assert scored_text(pair, ids[1:], alignment) == b" sky air"


@pytest.mark.parametrize("length", [64, 65])
def test_a_span_of_more_than_64_rows_keeps_its_first(length):
    teacher = byte_level(merges=0, added=["x" * length])
    pair = lossd.TokenizerPair(byte_level(merges=0), teacher, span_weight=0.5)
    ids = pair.student("a" + "x" * length + "b").input_ids
    alignment = pair.align(ids, ids[1:])
    kept = length if length <= 64 else 1
    assert spans_in(alignment) == [Span(0, kept, 0, 1), Span(length, 1, 1, 1)]
    assert alignment.span_weights[0] == (0.5 if length <= 64 else 0)


@pytest.mark.parametrize("label", [IGNORED, 5])
@pytest.mark.parametrize("row, expected", [(0, [-1, -1, -1, 0]), (2, [0, -1, -1, 0])])
def test_a_row_without_the_next_token_as_its_label_is_in_no_span(label, row, expected):
    pair = lossd.TokenizerPair(byte_level(merges=0), byte_level(merges=0, added=["xyz"]))
    ids = pair.student("axyzb").input_ids
    labels = np.array(ids[1:])
    labels[row] = label
    alignment = pair.align(ids, labels)
    assert alignment.span_positions.tolist() == expected and not alignment.span_weights.any()


def test_a_weight_of_0_leaves_the_spans_and_lists_no_entries():
    pair = pair_of("bytes", "pieces")
    ids = pair.student(text(0)).input_ids
    usual = pair.align(ids, ids[1:])
    plain = lossd.TokenizerPair(pair.student, pair.teacher, span_weight=0).align(ids, ids[1:])
    assert (plain.span_positions == usual.span_positions).all() and usual.span_entries.size
    assert not plain.span_weights.any() and not plain.span_entries.size


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@pytest.mark.parametrize("template", [None, "chatml"])
def test_the_same_tokenizer_reads_the_same_ids_and_scores_every_row(kind, template):
    pair = lossd.TokenizerPair(KINDS[kind](0, template), KINDS[kind](0, template))
    ids = np.random.default_rng(0).integers(len(pair.student), size=41)
    alignment = pair.align(ids[:-1], ids[1:])
    assert read(alignment) == ids[:-1].tolist()
    assert spans_in(alignment) == [Span(row, 1, row, 1) for row in range(40)]
