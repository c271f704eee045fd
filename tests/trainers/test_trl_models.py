"""Under lossd.trl a model that is its own teacher or reference agrees with it."""

import copy
import math

import pytest

pytest.importorskip("trl")

import peft
import torch

import lossd
import lossd.trl
from lossd.worker import Worker
from tests import bounds
from tests.client.python.worker_support import with_logits
from tests.trainers import models, trl_runs

LAST = torch.tensor([models.VOCAB + 1, models.VOCAB + 7])  # Of no token.
MODELS = {
    "absolute": lambda: models.build("absolute"),
    "recurrent": lambda: models.build("recurrent"),
    "unread-keys": lambda: models.build("unread-keys"),
    "cut": lambda: with_logits(models.build("padded"), lambda z: z[..., : models.VOCAB] / 24),
    "masked": lambda: with_logits(models.build("padded"), lambda z: z.index_fill(-1, LAST, -1e38)),
}
# What a trainer's first step logs if the two agree.
AGREEMENT = {
    "distillation": {"loss": 0},
    "dpo": {"loss": math.log(2), "rewards/chosen": 0},
    "kto": {"loss": 0.5, "kl": 0},
    "grpo": {"kl": 0},
}


def teacher_argument(name, teacher):
    return {"teacher_model" if name == "distillation" else "ref_model": teacher}


@pytest.fixture(scope="module", params=MODELS)
def kind(request, served):
    """It is also the name of a teacher."""
    with Worker(request.param, MODELS[request.param](), models.tokenizer(), address=served.address):
        served.teacher(request.param, None, wait=30)
        yield request.param


def assert_agrees(trainer, name):
    head = trainer.model.get_output_embeddings().weight
    before = head.detach().clone()
    trainer.train()
    for key, value in AGREEMENT[name].items():
        assert trainer.state.log_history[0][key] == pytest.approx(value, abs=1e-5), key
    assert name == "distillation" or not head.equal(before)


@pytest.mark.parametrize(
    ("name", "in_process"),
    [*((name, False) for name in AGREEMENT), ("distillation", True), ("dpo", True)],
)
def test_a_model_agrees_with_itself_by_name(served, tmp_path, kind, name, in_process):
    teacher = served.teacher(kind, models.tokenizer())
    keywords = teacher_argument(name, teacher) | {"options": {"max_steps": 1}}
    client = lossd.Engine() if in_process else served
    trainer = trl_runs.build(lossd.trl, name, tmp_path, MODELS[kind](), client=client, **keywords)
    assert_agrees(trainer, name)


@pytest.mark.parametrize("kind", MODELS)
def test_grpo_scores_a_padded_sequence_as_the_model_does_it_alone(tmp_path, kind):
    model, (ids, mask, _) = MODELS[kind](), models.padded_batch()
    own = copy.deepcopy(model)
    options = {"beta": 0.0, "temperature": 1.0}
    trainer = trl_runs.build(lossd.trl, "grpo", tmp_path, model, options=options)
    log_probs, entropy, _ = trainer._get_per_token_logps_and_entropies(
        model, ids, mask, 4, compute_entropy=True
    )
    for row, live in enumerate(mask.bool()):
        tokens, count = ids[row, live], int(live[-4:].sum())
        alone = torch.distributions.Categorical(logits=own(tokens[None]).logits[0, :-1].double())
        bounds.assert_loss(log_probs[row, live[-4:]], alone.log_prob(tokens[1:])[-count:])
        bounds.assert_loss(entropy[row, live[-4:]], alone.entropy()[-count:])


@pytest.mark.parametrize("name", ["dpo", "kto"])
def test_a_collator_may_pad_on_the_left(served, tmp_path, name):
    model = models.build("absolute")
    with Worker(f"left-{name}", copy.deepcopy(model), models.tokenizer(), address=served.address):
        teacher = served.teacher(f"left-{name}", None, wait=30)
        trainer = trl_runs.build(lossd.trl, name, tmp_path, model, ref_model=teacher)
        collate = trainer.data_collator

        def pad_left(samples):
            batch = collate(samples)
            per_token = [key for key in batch if key.endswith(("_ids", "_mask"))]
            return batch | {key: torch.nn.functional.pad(batch[key], (3, 0)) for key in per_token}

        trainer.data_collator = pad_left
        assert_agrees(trainer, name)


def test_a_head_that_peft_trains_as_a_copy_moves_as_under_stock_trl(client, tmp_path):
    def config():
        return peft.LoraConfig(r=2, target_modules=["v_proj"], modules_to_save=["lm_head"])

    trl_runs.assert_same_run(
        *(
            trl_runs.train(each, "dpo", tmp_path, teacher=None, peft_config=config())
            for each in (client, None)
        )
    )


@pytest.mark.parametrize("name", trl_runs.CLASSES)
def test_a_teacher_that_is_given_must_have_the_trainers_tokenizer(served, teachers, tmp_path, name):
    keywords = teacher_argument(name, served.teacher("capped", None))
    keywords["processing_class"] = models.tokenizer(models.WORDS[::-1])
    with pytest.raises(lossd.InvalidArgument, match="'capped' has another tokenizer"):
        trl_runs.build(lossd.trl, name, tmp_path, models.build("llama"), **keywords)


@pytest.mark.parametrize("role", ["model", "ref_model"])
def test_a_model_whose_logits_lossd_cannot_form_is_refused_before_a_step(tmp_path, role):
    given = {"model": models.build("llama"), "ref_model": models.build("llama")}
    with_logits(given[role], lambda z: z.clamp(-5, 5))
    with pytest.raises(lossd.InvalidArgument, match="the logits of LlamaForCausalLM"):
        trl_runs.build(lossd.trl, "dpo", tmp_path, **given)
