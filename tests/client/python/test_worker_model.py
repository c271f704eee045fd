"""What a worker makes of a model, before any server is involved."""

import copy
import types

import numpy as np
import pytest
import torch
import transformers

import lossd
from lossd.worker import Worker, load_model, load_tokenizer
from lossd.worker._runner import Job, Runner, count_for_batch
from lossd.worker._version import Version
from tests.bounds import assert_within
from tests.client.python.worker_support import random_tokens, save, tiny, tokenizer

SMALL_LOGITS = {"initializer_range": 0.02}


def version(model, words=None):
    return Worker("teacher", model, words or tokenizer()).version


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "change",
    [lambda z: 30 * torch.tanh(z / 30), lambda z: 1.05 * z, lambda z: z[..., :-1]],
    ids=["softcap", "scale", "cut"],
)
def test_a_forward_that_was_replaced_by_one_with_other_logits_is_refused_even_if_they_are_small(
    change, dtype, tensor_device
):
    model = tiny(**SMALL_LOGITS).to(tensor_device, dtype)
    assert len(version(model)) == 16
    forward = model.forward
    model.forward = lambda **inputs: types.SimpleNamespace(logits=change(forward(**inputs).logits))
    with pytest.raises(lossd.InvalidArgument, match="does not reproduce its logits"):
        version(model)


@pytest.mark.parametrize(
    "make, words",
    [
        (lambda: tiny(is_causal=False), "not causal"),
        (
            lambda: tiny("bert", is_decoder=True),
            "BertLMHeadModel: its head is more than one linear",
        ),
        (lambda: tiny().model, "no language-model head"),
    ],
)
def test_a_model_of_another_form_is_refused(make, words):
    with pytest.raises(lossd.InvalidArgument, match=words):
        version(make())


def test_a_quantised_head_is_refused_by_name():
    model = tiny()
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.char(), requires_grad=False)
    with pytest.raises(lossd.InvalidArgument, match=r"lm_head\.weight, is quantised.*int8"):
        version(model)


def test_the_version_follows_all_that_decides_the_logits(tensor_device):
    model = tiny().to(tensor_device)
    nudged = copy.deepcopy(model)
    nudged.model.layers[1].mlp.up_proj.weight.data[7, 3] += 1e-6
    others = [nudged, tiny(rms_norm_eps=1e-3).to(tensor_device), copy.deepcopy(model).bfloat16()]
    versions = [version(model), *map(version, others), version(model, tokenizer("u"))]
    assert len(set(versions)) == len(versions)


def test_the_version_does_not_follow_where_or_how_the_model_was_saved(tmp_path):
    model = tiny()
    folders = [save(model, tmp_path / "one"), save(model, tmp_path / "many", max_shard_size="20KB")]
    config = tmp_path / "many" / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "many" / "generation_config.json").unlink()
    loaded = {version(load_model(each, device="cpu"), load_tokenizer(each)) for each in folders}
    assert loaded == {version(model)}


def test_a_checkpoint_without_a_head_is_refused_and_not_given_a_random_one(tmp_path):
    with pytest.raises(lossd.InvalidArgument, match=r"lacks 1 of its weights.*lm_head\.weight"):
        load_model(save(tiny().model, tmp_path))


def test_a_model_does_not_fetch_kernels_from_the_hub(tmp_path, tensor_device):
    assert not load_model(save(tiny(), tmp_path), device=str(tensor_device)).use_kernels


def test_a_folder_without_a_tokenizer_has_none(tmp_path):
    tiny().save_pretrained(tmp_path)
    assert load_tokenizer(str(tmp_path)) is None


def test_mistakes_in_loading_name_their_cause(tmp_path):
    with pytest.raises(lossd.NotFound, match="neither a folder nor a model"):
        load_model(str(tmp_path / "mistyped"))
    with pytest.raises(lossd.NotFound, match=r"no config\.json"):
        load_model(str(tmp_path))
    with pytest.raises(lossd.InvalidArgument, match="must be cpu, cuda"):
        load_model(str(tmp_path), device="gpu")
    with pytest.raises(lossd.InvalidArgument, match="PyTorch sees"):
        load_model(str(tmp_path), device="cuda:99")
    transformers.T5Config().save_pretrained(tmp_path)
    with pytest.raises(lossd.InvalidArgument, match="t5 model, and not a causal"):
        load_model(str(tmp_path))
    save(tiny(), tmp_path)
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(lossd.InvalidArgument, match="cannot read the model"):
        load_model(str(tmp_path))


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
    """For each sequence, its states or the reason for its failure."""
    outcomes = {}
    jobs = [Job(s.int().numpy(), lambda job, o: outcomes.update({id(job): o})) for s in sequences]
    runner.run(jobs, stopping=lambda: False)
    results = []
    for job in jobs:
        states = outcomes[id(job)]
        if not isinstance(states, str):
            states = states[0].read(states[1], len(job.tokens))
        results.append(states)
    return results


def assert_as_if_alone(model, sequences, results):
    for tokens, states in zip(sequences, results, strict=True):
        alone = model.model(input_ids=tokens[None].to(model.device)).last_hidden_state[0]
        assert_within(states, alone, 1e-4)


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


def test_all_spreads_a_model_over_the_gpus_and_never_falls_back_to_the_cpu(tmp_path, monkeypatch):
    model, maps = tiny(), []

    def load(*_, device_map, **__):
        maps.append(device_map)
        return model, {"missing_keys": []}

    folder = save(model, tmp_path)
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", load)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    load_model(folder, device="all")
    assert maps == ["balanced"]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(lossd.InvalidArgument, match="sees no GPU"):
        load_model(folder, device="all")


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
