"""What a worker makes of a model, before any server is involved."""

import copy
import types

import pytest
import torch
import transformers

import lossd
from lossd.worker import Worker, load_model, load_tokenizer
from tests.client.python.worker_support import save, tiny, tokenizer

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
