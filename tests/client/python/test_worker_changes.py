"""A worker whose model changes, or has adapters."""

import copy

import peft
import pytest
import torch

import lossd
from lossd.worker import Worker, load_model, load_tokenizer, read_head
from tests.bounds import assert_loss
from tests.client.python.worker_support import (
    local_losses,
    losses_by_name,
    random_tokens,
    remote_losses,
    save,
    serving,
    tiny,
    tokenizer,
)
from tests.e2e.harness import Server, eventually

TOKENS, OTHER_TOKENS = random_tokens(2, 9), random_tokens(2, 9, seed=1)


@pytest.fixture
def name(request):
    return request.node.name


def follow(model, student):
    for own, other in zip(model.parameters(), student.parameters(), strict=True):
        own.data.lerp_(other.data, 0.5)  # No version counter sees this.


CHANGES = {
    "average": lambda model: follow(model, tiny("gemma2", seed=1)),
    "one-entry": lambda model: model.model.layers[1].mlp.up_proj.weight.data[7, 3].add_(1),
    "head": lambda model: setattr(model.lm_head, "weight", torch.nn.Parameter(torch.randn(96, 32))),
    "config": lambda model: setattr(model.config, "final_logit_softcapping", 5.0),
    "training": lambda model: model.train(),
    "training-in-part": lambda model: model.model.layers[0].train(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_gives_no_states_until_it_is_published(client, name, change):
    model = tiny("gemma2", attention_dropout=0.5)
    with serving(name, model, client.address) as worker:
        first = worker.version
        losses_by_name(client, name, TOKENS)
        CHANGES[change](model)
        with pytest.raises(lossd.Error, match="training mode" if "train" in change else "refresh"):
            losses_by_name(client, name, OTHER_TOKENS)
        assert (worker.refresh() == first) == ("train" in change)
        assert client.teacher(name, tokenizer()).info.version == worker.version
        for tokens in (TOKENS, OTHER_TOKENS):
            assert_loss(losses_by_name(client, name, tokens), local_losses(model, tokens))


def test_a_change_during_a_pass_is_seen(client, name):
    model = tiny()
    with serving(name, model, client.address):
        model.model.layers[0].register_forward_hook(lambda *_: follow(model, model_too))
        model_too = tiny(seed=1)
        with pytest.raises(lossd.Error, match="has changed"):
            losses_by_name(client, name, TOKENS)


def test_a_teacher_follows_its_student_there_and_back_and_leaves_nothing_behind(tmp_path):
    model, students = tiny(), [tiny(seed=seed) for seed in (1, 2, 1, 0, 3)]
    with (
        Server(tmp_path / "a.log", device="cpu") as a,
        Server(tmp_path / "b.log", device="cpu") as b,
        lossd.Client(a.address) as first,
        lossd.Client(b.address) as second,
        serving("average", model, f"{a.address},{b.address}", 2) as worker,
    ):
        old = first.teacher("average", tokenizer())
        for student in students:
            model.load_state_dict(student.state_dict())
            version = worker.refresh()
            for client in (first, second):
                assert [each.version for each in client.list_teachers()] == [version]
                assert sum(each.name == "average" for each in client.list_heads()) == 1
                assert_loss(losses_by_name(client, "average", TOKENS), local_losses(model, TOKENS))
        with pytest.raises(lossd.NotFound, match="dropped"):
            remote_losses(first, TOKENS, teacher_hidden=old(TOKENS))
    with pytest.raises(lossd.FailedPrecondition, match="stopped"):
        worker.refresh()


def test_the_old_version_stays_until_its_last_worker_has_moved_on(client, name):
    staying, moving = tiny(), tiny()
    with (
        serving(name, staying, client.address) as last,
        serving(name, moving, client.address) as worker,
    ):
        old = client.teacher(name, tokenizer())
        eventually(lambda: client.teacher(name, None).info.workers == 2, "both are counted")
        follow(moving, tiny(seed=1))
        worker.refresh()
        assert_loss(losses_by_name(client, name, TOKENS), local_losses(moving, TOKENS))
        losses = remote_losses(client, TOKENS, teacher_hidden=old(TOKENS))
        assert_loss(losses, local_losses(staying, TOKENS))
        follow(staying, tiny(seed=1))
        assert last.refresh() == worker.version
        assert [it.version for it in client.list_teachers() if it.name == name] == [worker.version]


def test_a_server_that_restarts_is_not_given_a_changed_head_for_the_old_version(tmp_path, caplog):
    model = tiny()
    with (
        Server(tmp_path / "log", device="cpu") as server,
        lossd.Client(server.address) as client,
        serving("teacher", model, server.address) as worker,
    ):
        follow(model, tiny(seed=1))
        server.restart()
        eventually(lambda: "has changed" in caplog.text, "it says why it does not register")
        assert client.list_teachers() == []
        worker.refresh()
        assert_loss(losses_by_name(client, "teacher", TOKENS), local_losses(model, TOKENS))


def lora(**options):
    fields = dict(r=2, lora_alpha=4, target_modules=["v_proj"], init_lora_weights=False)
    return peft.LoraConfig(task_type="CAUSAL_LM", **fields | options)


def adapted(config, kind="granite"):
    model = peft.get_peft_model(tiny(kind), copy.deepcopy(config))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    return model.eval()


ADAPTERS = {
    "lora": lambda: adapted(lora()),
    "lora-on-the-head": lambda: adapted(lora(target_modules=["v_proj", "lm_head"]), "phi"),
    "dora-on-the-head": lambda: adapted(lora(target_modules=["lm_head"], use_dora=True)),
    "trained-head": lambda: adapted(lora(modules_to_save=["lm_head", "embed_tokens"])),
    "prompt": lambda: adapted(peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)),
    "prefix": lambda: adapted(peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)),
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_a_peft_model_teaches_its_own_logits(client, name, kind):
    model = ADAPTERS[kind]()
    with serving(name, model, client.address):
        assert_loss(losses_by_name(client, name, TOKENS), local_losses(model, TOKENS))


@pytest.mark.parametrize("kind", ["lora", "prompt"])
def test_an_adapter_that_is_turned_off_is_a_change(client, name, kind):
    model = ADAPTERS[kind]()
    with serving(name, model, client.address):
        with model.disable_adapter(), pytest.raises(lossd.Error, match="has changed"):
            losses_by_name(client, name, OTHER_TOKENS)  # Its second failure may come late.
        assert_loss(losses_by_name(client, name, TOKENS), local_losses(model, TOKENS))


def test_an_adapters_folder_gives_the_version_of_the_model_that_was_saved(tmp_path):
    base = load_model(save(tiny(), tmp_path / "base"), device="cpu")
    models = [peft.get_peft_model(copy.deepcopy(base), lora(lora_alpha=it)) for it in (4, 8)]
    models[1].load_state_dict(models[0].state_dict())
    models[0].save_pretrained(folder := str(tmp_path / "adapter"))
    loaded = Worker("teacher", load_model(folder, device="cpu"), load_tokenizer(folder))
    same, stronger = (Worker("teacher", model, tokenizer()) for model in models)
    assert loaded.version == same.version != stronger.version
    with pytest.raises(lossd.InvalidArgument, match="has an adapter"):
        read_head(folder)
