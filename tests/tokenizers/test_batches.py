"""Every layout of a batch gives each sequence the spans that it has alone."""

import concurrent.futures
import pickle
import subprocess
import sys
import types

import numpy as np
import pytest
import torch

import lossd
from tests.tokenizer_kinds import byte_level, sentencepiece, text
from tests.tokenizers.definitions import IGNORED, Span, read, scored_text, shifted, spans_in
from tests.tokenizers.pairs import pair_of


@pytest.fixture
def pair():
    return pair_of("bytes", "pieces")


@pytest.fixture
def sequences(pair):
    return [pair.student(text(seed, 3 + 4 * seed)).input_ids for seed in range(3)]


def assert_as_alone(pair, alignment, sequences, first_rows):
    expected = []
    for number, (ids, row) in enumerate(zip(sequences, first_rows, strict=True)):
        alone, entry = pair.align(ids, shifted(ids, 2)), number * alignment.input_ids.shape[1]
        assert read(alignment, number) == read(alone)
        expected += [Span(a + row, b, c + entry, d) for a, b, c, d in spans_in(alone)]
    assert expected and spans_in(alignment) == expected


@pytest.mark.parametrize("array", [np.array, torch.tensor])
@pytest.mark.parametrize("lacks_column", [False, True])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padded(pair, sequences, side, lacks_column, array):
    width = max(map(len, sequences))
    starts = [width - len(ids) if side == "left" else 0 for ids in sequences]

    def padded(rows, value):
        pairs = zip(starts, rows, strict=True)
        return array([([value] * start + row + [value] * width)[:width] for start, row in pairs])

    labels = padded([shifted(ids, 2) for ids in sequences], IGNORED)[:, : width - lacks_column]
    mask = padded([[1] * len(ids) for ids in sequences], 0)
    alignment = pair.align(padded(sequences, 9), labels, mask)
    assert alignment.span_positions.shape == alignment.teacher_rows.shape == labels.shape
    rows = [number * labels.shape[1] + start for number, start in enumerate(starts)]
    assert_as_alone(pair, alignment, sequences, rows)


@pytest.mark.parametrize("shape", [(-1,), (1, -1)])
def test_packed(pair, sequences, shape):
    offsets = np.cumsum([0, *map(len, sequences)])
    ids = np.concatenate(sequences).reshape(shape)
    labels = np.concatenate([shifted(it, 2) for it in sequences]).reshape(shape)
    assert_as_alone(
        pair, pair.align(ids, labels, sequence_offsets=offsets), sequences, offsets[:-1]
    )


def test_the_last_label_need_not_be_among_the_ids(pair, sequences):
    ids = sequences[1]
    assert spans_in(pair.align(ids[:-1], ids[1:])) == spans_in(pair.align(ids, ids[1:]))


def test_a_span_is_cut_at_a_hole_in_the_mask():
    pair = lossd.TokenizerPair(byte_level(merges=0), byte_level(merges=0, added=["xy"]))
    a, x, y, b = pair.student("axyb").input_ids
    alignment = pair.align([a, 0, x, y, b], [x, 0, y, b, -1], [1, 0, 1, 1, 1], ignore_index=-1)
    assert spans_in(alignment) == [Span(0, 1, 0, 1), Span(3, 1, 1, 1)]


@pytest.mark.parametrize("shape", [(2, 3), (2, 1), (2, 0), (0, 3), (0,)])
def test_a_batch_with_nothing_to_score_has_one_entry(pair, shape):
    alignment = pair.align(np.ones(shape, int), np.full(shape, IGNORED))
    assert spans_in(alignment) == [] and alignment.span_positions.shape == shape


@pytest.mark.parametrize("teacher", ["pieces", "pieces-legacy", "bytes"])
@pytest.mark.parametrize("form", ["lists", "array", "mapping", "function"])
def test_prompts_replace_all_up_to_the_first_scored_row(form, teacher):
    pair = pair_of("bytes", teacher)
    starts = [pair.student(it).input_ids for it in ("why", "7 sky")]
    rests = [pair.student(it).input_ids for it in ("blue air", " is 42")]
    ids = [*starts[0], *rests[0], *starts[1], *rests[1]]
    labels = [it for a, b in zip(starts, rests, strict=True) for it in shifted(a + b, len(a))]
    prompts = {
        "lists": [[5, 6, 7], None],
        "array": np.array([[5, 6, 7], [-1, -1, -1]]),
        "mapping": {"input_ids": [[5, 6, 7], [1, 1, 1]], "attention_mask": [[1] * 3, [0] * 3]},
        "function": lambda own: [5, 6, 7] if own == starts[0] else [],
    }[form]
    offsets = [0, len(starts[0] + rests[0]), len(ids)]
    alignment = pair.align(ids, labels, sequence_offsets=offsets, prompts=prompts)
    assert read(alignment)[:3] == [5, 6, 7] and spans_in(alignment)[0].teacher_row == 2
    assert read(alignment, 1) == pair.teacher("7 sky is 42").input_ids
    assert scored_text(pair, labels, alignment) == b"blue air is 42"


def test_prompts_with_the_same_tokenizer():
    pair = lossd.TokenizerPair(byte_level(), byte_level())
    alignment = pair.align([1, 2, 3, 4], [IGNORED, 3, 4, 5], prompts=[7, 8, 9])
    assert read(alignment) == [7, 8, 9, 3, 4]
    assert spans_in(alignment) == [Span(row, 1, row + 1, 1) for row in (1, 2, 3)]


@pytest.mark.parametrize(
    "change, says",
    [
        ({"input_ids": [1.0, 2.0, 3.0]}, "input_ids is float64"),
        ({"input_ids": [[[1, 2, 3]]]}, "input_ids has shape"),
        ({"input_ids": [1, -2, 3]}, "input_ids has -2"),
        ({"input_ids": [[1], [2, 3]]}, "wrong type"),
        ({"labels": [2]}, "labels has shape"),
        ({"attention_mask": [1, 1]}, "attention_mask has shape"),
        ({"attention_mask": [1, 2, 2]}, "only 0 and 1"),
        ({"sequence_offsets": [0, 2]}, "sequence_offsets"),
        ({"sequence_offsets": [0, 2, 1, 3]}, "sequence_offsets"),
        ({"prompts": [[1], [2]]}, "2 prompts for 1 sequences"),
    ],
)
def test_a_wrong_argument_is_named(pair, change, says):
    with pytest.raises(lossd.InvalidArgument, match=says):
        pair.align(**{"input_ids": [1, 2, 3], "labels": [2, 3], **change})


@pytest.mark.parametrize("weight", [-1, float("nan"), float("inf")])
def test_a_wrong_weight_is_refused(pair, weight):
    with pytest.raises(lossd.InvalidArgument, match="span_weight"):
        lossd.TokenizerPair(pair.student, pair.teacher, span_weight=weight)


def test_a_folder_a_processor_and_a_pickle_give_the_same_pair(tmp_path):
    pair = pair_of("bytes", "pieces", "chatml", "turns")
    pair.teacher.save_pretrained(tmp_path)
    held = byte_level(0, "chatml")
    processor = types.SimpleNamespace(tokenizer=held, chat_template=held.chat_template)
    held.chat_template = None
    other = pickle.loads(pickle.dumps(lossd.TokenizerPair(processor, tmp_path)))
    chat = [{"role": "user", "content": "why"}, {"role": "assistant", "content": text(0)}]
    ids = pair.student.apply_chat_template(chat, return_dict=False)
    assert spans_in(other.align(ids, ids[1:])) == spans_in(pair.align(ids, ids[1:]))
    assert (other.classes == pair.classes).all() and not other.classes.flags.writeable


def test_threads_that_also_truncate_with_the_tokenizer_do_not_disturb_it(pair):
    fresh = lossd.TokenizerPair(byte_level(0), sentencepiece(1))
    batches = [pair.student(text(seed)).input_ids for seed in range(40)]
    fresh.teacher("sky", truncation=True, padding="max_length", max_length=3)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda ids: spans_in(fresh.align(ids, ids[1:])), batches))
    assert found == [spans_in(pair.align(ids, ids[1:])) for ids in batches]


def test_importing_lossd_imports_no_tokenizer():
    heavy = "{'torch', 'transformers', 'tokenizers', 'jinja2'}"
    code = f"import sys, lossd; print({heavy} & {{*sys.modules}})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
