"""GPT-2 and SmolLM2 work together, and tokenizers that lose bytes are refused."""

import huggingface_hub
import pytest
import transformers
from tokenizers import normalizers

import lossd
from tests.tokenizer_kinds import byte_level, text
from tests.tokenizers.definitions import read, scored_text, shifted, spans_in, spans_of_text

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def on_the_hub(name):
    """A hub that cannot be reached is a failure, unless HF_HUB_OFFLINE says that there is none."""
    if huggingface_hub.is_offline_mode():
        try:
            transformers.AutoTokenizer.from_pretrained(name)
        except OSError:
            pytest.skip(f"HF_HUB_OFFLINE is set, and the tokenizer of {name} is not cached")
    return name


@pytest.fixture(scope="module")
def pair():
    return lossd.TokenizerPair(on_the_hub(GPT2), on_the_hub(SMOL))


def test_a_number_is_one_span_and_begins_in_the_class_of_a_space(pair):
    ids = pair.student("In 201 days").input_ids
    alignment = pair.align(ids, ids[1:])
    assert pair.teacher.convert_ids_to_tokens(alignment.span_labels.tolist()) == list("Ġ201")
    assert alignment.span_weights.tolist() == [1, 0]
    assert pair.classes[ids[1]] == pair.teacher_classes[alignment.span_labels[0]] != 0
    assert pair.classes[ids[1]] != pair.classes[ids[2]]


def test_the_spans_are_those_of_the_definition(pair):
    sample = text(0, 60)
    ids, teacher_ids = pair.student(sample).input_ids, pair.teacher(sample).input_ids
    alignment = pair.align(ids, ids[1:])
    assert read(alignment) == teacher_ids
    assert spans_in(alignment) == spans_of_text(pair.student, ids, pair.teacher, teacher_ids)


def test_a_byte_that_smollm2_lacks_costs_only_its_row(pair):
    ids = pair.student("The sky \x04 is blue").input_ids
    assert scored_text(pair, ids[1:], pair.align(ids, ids[1:])) == b" sky  is blue"


def test_gpt2_reads_smollm2s_chat_as_text(pair):
    back = lossd.TokenizerPair(pair.teacher, pair.student)
    chat = [{"role": "user", "content": "When?"}, {"role": "assistant", "content": "In 2019."}]
    ids = back.student.apply_chat_template(chat, return_dict=False)
    prompt = back.student.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
    alignment = back.align(ids, labels := shifted(ids, len(prompt)))
    assert back.teacher.decode(read(alignment)) == "When?\n\nIn 2019.<|endoftext|>"
    assert scored_text(back, labels, alignment) == b"In 2019.$"


def test_gpt2_and_distilgpt2_are_the_same(pair):
    assert lossd.TokenizerPair(on_the_hub("distilbert/distilgpt2"), pair.student).is_same


@pytest.mark.parametrize(
    "name, why",
    [("google-bert/bert-base-uncased", "capitals"), ("google-t5/t5-small", "white space")],
)
def test_a_tokenizer_that_loses_bytes_is_refused_by_name(name, why):
    with pytest.raises(lossd.InvalidArgument, match=f"teacher's tokenizer, {name},.*{why}"):
        lossd.TokenizerPair(byte_level(), on_the_hub(name))


def test_nfkc_is_refused():
    student = byte_level()
    student.backend_tokenizer.normalizer = normalizers.NFKC()
    with pytest.raises(lossd.InvalidArgument, match=r"student's tokenizer.*compatible characters"):
        lossd.TokenizerPair(student, byte_level())


def test_what_is_no_tokenizer_is_refused(tmp_path):
    with pytest.raises(lossd.InvalidArgument, match="dict, cannot give back"):
        lossd.TokenizerPair(byte_level(), {"a": 0})
    with pytest.raises(lossd.InvalidArgument, match=f"{tmp_path}.*cannot be loaded"):
        lossd.TokenizerPair(byte_level(), tmp_path)
