"""teacher_tokenizer=, under apply, in a loop and in a Trainer."""

import copy
import pickle
import types

import pytest
import torch
import transformers
from accelerate.state import GradientState

import lossd
import lossd.transformers
from lossd.transformers import PromptCollator, ahead, scored_share
from tests import bounds
from tests.e2e.harness import eventually
from tests.manual import blocks_of
from tests.trainers import across, applied_runs, prompted


def applied(client, name, model=None, **keywords):
    given = dict(teacher=name, tokenizer=across.tokenizer(), client=client)
    given |= {"teacher_tokenizer": across.tokenizer(name)} | keywords
    return lossd.transformers.apply(model or across.build(), **given)


def pair_with(name, **options):
    return lossd.TokenizerPair(across.tokenizer(), across.tokenizer(name), **options)


def packed(samples):
    return transformers.DataCollatorWithFlattening()(samples)


LAYOUTS = {
    "right": across.collate,
    "left": lambda samples: across.collate(samples, "left"),
    "packed": packed,
}


def assert_same(model, loss, expected):
    bounds.assert_loss(loss, expected)
    gradients = (across.gradient(model, it) for it in (loss, expected))
    bounds.assert_gradient(*gradients, torch.float32)


@pytest.mark.both_routes
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["bytes", "pieces"])
def test_the_loss_and_gradients_are_those_of_whole_logits(client, families, name, layout):
    model, samples = applied(client, name), across.samples()
    expected, share = across.expected(model, families[name], pair_with(name), samples)
    assert_same(model, model(**LAYOUTS[layout](samples)).loss, expected)
    assert 0.8 < share < 1  # The template's line break after a turn is not scored.
    assert scored_share(model) == share and scored_share(model) is None


@pytest.mark.both_routes
def test_a_pair_sets_the_span_weight_and_micro_batches_add_up_under_peft(client, families):
    pair, samples = pair_with("pieces", span_weight=30.0), across.samples()
    model = applied(
        client,
        "pieces",
        applied_runs.with_lora(across.build()),
        teacher_tokenizer=pair,
        tokenizer=None,
        objective=lossd.JSD(),
    )
    count = across.labelled(samples)
    loss = sum(model(**across.collate([it]), num_items_in_batch=count).loss for it in samples)
    expected, usual = (
        across.expected(model, families["pieces"], it, samples, across.jsd)[0]
        for it in (pair, pair_with("pieces"))
    )
    assert expected > 1.01 * usual
    assert_same(model, loss, expected)


@pytest.mark.both_routes
def test_with_equal_tokenizers_it_is_the_ordinary_loss(client, families):
    batch = across.collate(across.samples())
    given, ordinary = applied(client, "kin"), applied(client, "kin", teacher_tokenizer=None)
    assert given(**batch).loss == ordinary(**batch).loss > 0
    assert scored_share(given) is None


def test_a_teacher_may_be_given_and_its_tokenizer_loaded(served, families, tmp_path):
    across.tokenizer("bytes").save_pretrained(tmp_path)
    batch, teacher = across.collate(across.samples()), served.teacher("bytes", None)
    expected = applied(served, "bytes")(**batch).loss
    for folder in (tmp_path, str(tmp_path)):
        model = applied(None, "bytes", teacher=teacher, teacher_tokenizer=folder)
        assert model(**batch).loss == expected
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert other(**batch).loss == expected


def test_a_batch_that_was_started_ahead_is_not_run_again(server, served, families, monkeypatch):
    of_an_earlier_trainer = types.SimpleNamespace(end_of_dataloader=True)
    monkeypatch.setattr(GradientState, "dataloader_references", [None, of_an_earlier_trainer])
    model = applied(served, "bytes")
    batches = [across.collate([it], "left") for it in across.samples(12)[9:]]
    before = server.metric("teacher_cache_misses_total")

    def queued():
        return server.metric("teacher_cache_misses_total") - before

    first = next(started := ahead(model, batches))
    eventually(lambda: queued() == 3, "the teacher has all three")
    assert all(model(**it).loss > 0 for it in (first, *started))
    assert queued() == 3


@pytest.mark.parametrize("form", ["text", "messages", "function", "collator"])
def test_a_teachers_prompt_is_in_its_own_tokens(served, families, form):
    own, samples = across.tokenizer("pieces"), across.samples()
    hints = [it["hint"] for it in across.chats()]
    prompts = [own(it).input_ids for it in hints]
    batch = across.collate(samples) | {"hint": hints}
    if form == "messages":
        batch["hint"] = [[{"role": "user", "content": it}] for it in hints]
        prompts = own.apply_chat_template(batch["hint"], add_generation_prompt=True).input_ids
    elif form == "function":
        batch, prompts = across.collate(samples), prompts[:1] * len(samples)
    elif form == "collator":
        hinted = [it | {"hint": hint} for it, hint in zip(samples, hints, strict=True)]
        batch = PromptCollator(across.collate, "hint", own)(hinted)
    source = (lambda _: hints[0]) if form == "function" else "hint"
    model = applied(served, "pieces", teacher_prompt=source)
    expected, _ = across.expected(
        model, families["pieces"], pair_with("pieces"), samples, prompts=prompts
    )
    bounds.assert_loss(model(**batch).loss, expected)


def test_prompts_that_the_students_tokenizer_has_made_are_refused(served, families):
    collate = PromptCollator(transformers.DataCollatorForSeq2Seq(across.tokenizer()), "hint")
    model, (sample,) = applied(served, "pieces", teacher_prompt="hint"), across.samples(1)
    assert model(**collate([sample | {"hint": [1, 70, 80]}])).loss > 0
    with pytest.raises(lossd.InvalidArgument, match="give it the teacher's as tokenizer="):
        model(**collate([sample | {"hint": "The sky"}]))


@pytest.mark.both_routes
def test_a_trainer_trains_on_it_and_logs_the_share(client, families, tmp_path):
    model, samples = applied(client, "bytes"), across.samples()
    expected, share = across.expected(model, families["bytes"], pair_with("bytes"), samples)
    _, other_share = across.expected(model, families["bytes"], pair_with("bytes"), samples[:1])
    options = dict(per_device_train_batch_size=2, gradient_accumulation_steps=2, logging_steps=1)
    options |= dict(optim="sgd", learning_rate=1.0, max_grad_norm=0, eval_on_start=True)
    trainer = transformers.Trainer(
        model,
        prompted.settings(transformers.TrainingArguments, tmp_path, **options),
        across.collate,
        samples,
        {"held": samples[:1]},
    )
    gradient, start = across.gradient(model, expected), across.weights(model)
    trainer.train()
    evaluation, step, _ = trainer.state.log_history
    assert evaluation["eval_held_scored_share"] == other_share != share == step["scored_share"]
    bounds.assert_loss(step["loss"], expected)
    bounds.assert_gradient(start - across.weights(model), gradient, torch.float32)


@pytest.mark.both_routes
def test_a_run_in_which_nothing_can_be_scored_is_stopped(client, families):
    (sample,) = across.samples(1)
    good = across.collate([sample])
    bad = good | {"labels": good["labels"].clone()}
    bad["labels"][:, :-1] = -100  # Only the template's last line break is left.
    model, begun = applied(client, "bytes"), applied(client, "bytes")
    begun(**good)
    with pytest.warns(UserWarning, match="scores nothing in a batch"):
        assert [model(**bad).loss for _ in range(7)] == [0] * 7
        assert [begun(**bad).loss for _ in range(9)] == [0] * 9
    with pytest.raises(lossd.InvalidArgument, match="scored nothing in the first 8 batches"):
        model(**bad)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        (lambda: {"teacher_tokenizer": None}, "'bytes' has another .* as teacher_tokenizer="),
        (
            lambda: {"teacher_tokenizer": across.tokenizer("pieces")},
            "'bytes' has another tokenizer than teacher_tokenizer",
        ),
        (
            lambda: {"teacher_tokenizer": across.tokenizer()},
            "'bytes' has another tokenizer than teacher_tokenizer",
        ),
        (
            lambda: {
                "teacher_tokenizer": pair_with("bytes"),
                "tokenizer": across.tokenizer("bytes"),
            },
            "whose student has another tokenizer",
        ),
        (lambda: {"teacher": None}, "teacher_tokenizer needs teacher="),
        (lambda: {"objective": lossd.Cosine()}, "Cosine compares"),
    ],
)
def test_mistakes_are_named(served, families, keywords, message):
    with pytest.raises(lossd.InvalidArgument, match=message):
        applied(served, "bytes", **keywords())


def test_the_manuals_loop_gives_the_same_loss(served, families):
    model, samples = across.build(), across.samples()
    batch = across.collate(samples)

    def student_side(batch):
        hidden = model.model(batch["input_ids"]).last_hidden_state[:, :-1]
        return dict(hidden=hidden, weight=model.lm_head.weight, labels=batch["labels"][:, 1:])

    given = dict(lossd=lossd, client=served, batch=batch, student_side=student_side)
    given |= dict(tokenizer=across.tokenizer(), other_tokenizer=across.tokenizer("pieces"))
    (code,) = blocks_of("docs/distillation.md", "py")
    exec(code.replace('"other"', '"pieces"'), given)
    expected, share = across.expected(model, families["pieces"], pair_with("pieces"), samples)
    bounds.assert_loss(given["out"].loss, expected)
    assert given["out"].details.metrics["scored"] == pytest.approx(share)
