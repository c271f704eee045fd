"""How a worker puts sequences into forward passes."""

import copy

import numpy as np
import peft
import pytest
import torch
import transformers

import lossd
from lossd._base.query import TeacherQuery
from lossd._models.transform import transform_of
from lossd.worker._jobs import Job
from lossd.worker._runner import Runner, count_for_batch
from lossd.worker._version import Version
from tests.bounds import assert_within
from tests.client.python import families
from tests.client.python.worker_support import random_tokens, tiny

LENGTHS = (40, 3, 17, 17, 1, 29, 9)


def test_batches_stay_within_their_size_and_hold_little_padding():
    lengths = sorted(np.random.default_rng(0).integers(20, 2000, 200).tolist(), reverse=True)
    total, padded, passes = sum(lengths), 0, 0
    while lengths:
        count = count_for_batch(lengths, 8192, lambda *_: True)
        assert count * lengths[0] <= 8192
        padded, passes, lengths = padded + count * lengths[0], passes + 1, lengths[count:]
    assert padded < 1.06 * total and passes < 1.5 * total / 8192
    assert count_for_batch([9000, 9000], 8192, lambda *_: True) == 1


def runner(model, batch_tokens=1024):
    return Runner(Version("teacher", model, b"", watched=True), batch_tokens)


def run(runner, sequences):
    """For each sequence or query, its states or the reason for its failure."""
    queries = [
        it if isinstance(it, TeacherQuery) else TeacherQuery.of(it.numpy()) for it in sequences
    ]
    outcomes = {}
    runner.run([Job(each, outcomes.__setitem__) for each in queries], stopping=lambda: False)
    results = (outcomes[each]() for each in queries)
    return [it if isinstance(it, str) else torch.tensor(it.astype(np.float32)) for it in results]


def assert_as_if_alone(model, sequences, results, bound=1e-4):
    backbone = transform_of(model).backbone_of(model)
    for tokens, states in zip(sequences, results, strict=True):
        with torch.no_grad():
            alone = backbone(input_ids=tokens[None].to(model.device), use_cache=False)[0][0]
        assert_within(states, alone, bound)


def test_long_rope_gives_a_short_sequence_the_same_states_beside_a_long_one():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    model = tiny("phi3", rope_parameters=rope, original_max_position_embeddings=16)
    sequences = [random_tokens(length, seed=length) for length in (18, 16, 14)]
    assert_as_if_alone(model, sequences, run(runner(model), sequences))


def test_dynamic_rope_gives_a_sequence_the_same_states_whatever_runs_before_or_beside_it():
    model = tiny(rope_parameters={"rope_type": "dynamic", "factor": 4.0}, max_position_embeddings=8)
    fresh, sequences = copy.deepcopy(model), [random_tokens(n, seed=n) for n in (40, 39, 9, 8, 5)]
    for tokens, states in zip(sequences, run(runner(model), sequences), strict=True):
        assert_as_if_alone(copy.deepcopy(fresh), [tokens], [states])


def fail_if(model, condition, error):
    shapes = []

    def check(_, __, keywords):
        shapes.append(tuple(keywords["input_ids"].shape))
        if condition(keywords["input_ids"]):
            raise error

    model.model.register_forward_pre_hook(check, with_kwargs=True)
    return shapes


def test_a_batch_that_runs_out_of_memory_is_halved_and_later_ones_are_smaller(tensor_device):
    model, sequences = tiny().to(tensor_device), list(random_tokens(12, 10))
    ready = runner(model, batch_tokens=80)
    shapes = fail_if(model, lambda ids: ids.numel() > 45, torch.OutOfMemoryError("no memory"))
    results = run(ready, sequences)
    assert shapes == [(8, 10), (4, 10), (4, 10), (4, 10)]
    assert_as_if_alone(model, sequences, results)


def test_a_sequence_that_fails_takes_no_other_with_it():
    model, sequences = tiny(), [random_tokens(n, seed=n) % 50 for n in (9, 10, 11, 12)]
    sequences[1][3], sequences[2][5] = 60, 70
    fail_if(model, lambda ids: (ids == 60).any(), RuntimeError("cannot run 60"))
    model.model.embed_tokens.weight.data[70] = torch.inf
    results = run(runner(model), sequences)
    assert results[1] == "cannot run 60" and "not finite" in results[2]
    assert_as_if_alone(model, sequences[::3], results[::3])


def test_a_model_that_no_longer_runs_ends_the_worker_and_blames_no_sequence():
    ready = runner(model := tiny())
    fail_if(model, lambda ids: True, RuntimeError("the device is lost"))
    with pytest.raises(lossd.Unavailable, match="no longer runs: the device is lost"):
        run(ready, list(random_tokens(2, 5)))


def of_many_lengths():
    return [random_tokens(length, seed=seed) for seed, length in enumerate(LENGTHS)]


def passes_of(model, ready, sequences):
    """The results, and the shapes that the model runs once it has been proved."""
    run(ready, sequences)
    shapes, backbone = [], transform_of(model).backbone_of(model)
    backbone.register_forward_pre_hook(
        lambda _, __, given: shapes.append(tuple(given["input_ids"].shape)), with_kwargs=True
    )
    return run(ready, sequences), list(shapes)


PACKED = {
    "llama": {"num_key_value_heads": 1},
    "gpt2": {},
    "mistral": {"sliding_window": 12},
    "gemma3_text": {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}


@pytest.mark.parametrize("kind", PACKED)
def test_sequences_of_many_lengths_make_one_row_without_padding(kind, tensor_device):
    model, sequences = tiny(kind, **PACKED[kind]).to(tensor_device), of_many_lengths()
    results, shapes = passes_of(model, runner(model), sequences)
    assert shapes == [(1, sum(LENGTHS))]
    assert_as_if_alone(model, sequences, results)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_row_in_bfloat16_is_as_close_as_its_rounding_allows(kind, tensor_device):
    """On a GPU, FlashAttention takes the whole row where there is no window."""
    model = tiny(kind, **PACKED[kind], initializer_range=0.05).to(tensor_device, torch.bfloat16)
    results, shapes = passes_of(model, runner(model), sequences := of_many_lengths())
    assert shapes == [(1, sum(LENGTHS))]
    assert_as_if_alone(model, sequences, results, 2e-2)


def test_a_model_with_lora_is_packed_too():
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model, sequences = peft.get_peft_model(tiny(), config), of_many_lengths()
    results, shapes = passes_of(model, runner(model), sequences)
    assert shapes == [(1, sum(LENGTHS))]
    assert_as_if_alone(model, sequences, results)


def test_a_leak_too_small_for_bfloat16_to_show_still_keeps_sequences_apart():
    model, sequences = tiny().bfloat16(), of_many_lengths()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: out + out.cumsum(1) * 1e-6)
    results, shapes = passes_of(model, runner(model), sequences)
    assert all(length <= max(LENGTHS) for _, length in shapes)
    assert_as_if_alone(model, sequences, results, 5e-2)


def test_attention_in_chunks_never_follows_the_place_in_a_row():
    """The proof's sequences fall within the chunks, and these do not."""
    model = tiny("llama4_text", attention_chunk_size=16, attn_temperature_tuning=False)
    assert_as_if_alone(model, sequences := of_many_lengths(), run(runner(model), sequences))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_only_the_scored_rows_leave_the_device(attention, tensor_device):
    model, sequences = tiny().to(tensor_device), of_many_lengths()
    model.set_attn_implementation(attention)
    queries = [TeacherQuery(it.int().numpy(), np.arange(len(it)) % 3 == 0) for it in sequences]
    whole = run(ready := runner(model), sequences)
    for query, some, every in zip(queries, run(ready, queries), whole, strict=True):
        assert some.equal(every[query.scored])


APART = "bart bloom deepseek_v32 doge gpt_oss jamba lfm2_moe mamba qwen3_next recurrent_gemma zaya"


def assert_family_runs_as_if_alone(kind, **options):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip("needs a later transformers")
    config = families.shrunk(transformers.CONFIG_MAPPING[kind]())
    config.update(
        {name: 12 for name in ("index_topk", "keep_window_size") if hasattr(config, name)}
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, **options).eval()
    assert_as_if_alone(model, sequences := of_many_lengths(), run(runner(model), sequences))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", APART.split())
def test_a_model_that_would_mix_a_rows_sequences_gets_a_row_for_each(kind):
    """Recurrences, convolutions, positions of their own, and masks that follow the tokens."""
    if kind == "doge" and families.IS_OLDER:
        pytest.skip("under sdpa an older Doge has no causal mask, and so is refused as a teacher")
    assert_family_runs_as_if_alone(kind)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["deepseek_v32", "doge"])
def test_padding_never_sways_which_keys_eager_attention_keeps(kind):
    assert_family_runs_as_if_alone(kind, attn_implementation="eager")
