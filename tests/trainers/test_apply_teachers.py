"""With a teacher, the same line distils the rows that have a label."""

import copy
import pickle

import accelerate
import pytest
import torch
import transformers

import lossd
from lossd.transformers import ahead, apply
from lossd.worker import Worker
from tests import bounds
from tests.trainers import applied_runs, models
from tests.trainers.applied_runs import (
    STEPS,
    collate,
    run,
    samples,
    student,
    trainer,
    with_plain_kl,
)

pytestmark = pytest.mark.both_routes

BATCH = collate(samples(4))


@pytest.fixture
def taught(server, client, teachers, monkeypatch):
    """taught(model) has the teacher "capped", unless it is given another."""
    monkeypatch.setenv("LOSSD_ADDRESS", server.address)
    given = dict(teacher="capped", tokenizer=models.tokenizer(), client=client)
    return lambda model, **keywords: apply(model, **given | keywords)


@pytest.fixture
def asked(monkeypatch):
    """The first row of each batch that a teacher has been started on."""
    rows, call = [], lossd.Teacher.__call__

    def noting(self, ids, *arguments, **keywords):
        if ids[0].tolist() not in rows:
            rows.append(ids[0].tolist())
        return call(self, ids, *arguments, **keywords)

    monkeypatch.setattr(lossd.Teacher, "__call__", noting)
    return rows


@pytest.mark.parametrize("kind", ["tied", "lora"])
def test_a_trainer_distils_as_from_whole_logits(taught, teachers, tmp_path, kind):
    plain = student(kind)
    with_plain_kl(plain.get_base_model() if kind == "lora" else plain, teachers["capped"])
    runs = (run(trainer(model, tmp_path)) for model in (taught(student(kind)), plain))
    applied_runs.assert_same_run(*runs)


def test_a_trainers_teacher_is_a_step_ahead(taught, asked, tmp_path):
    model, counts = taught(student("llama")), []
    model.model.register_forward_pre_hook(lambda *_: counts.append(len(asked)))
    trainer(model, tmp_path).train()
    assert counts == [1, 2, *(2 * step for step in range(3, STEPS + 2) for _ in range(2))]


def test_so_is_a_loops(taught, asked):
    model, batches = taught(student("llama")), [collate([it]) for it in samples(5)]
    seen = [(id(batch), len(asked)) for batch in ahead(model, batches, 2)]
    assert seen == list(zip(map(id, batches), [3, 4, 5, 5, 5], strict=True))


@pytest.mark.parametrize("length", [3, 19])
def test_reading_ahead_moves_no_step_of_accelerates_and_loses_no_sample(taught, length):
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=4)
    loader = accelerator.prepare(
        torch.utils.data.DataLoader(samples(length), 2, collate_fn=collate)
    )
    model = taught(student("llama"))

    def seen(batches):
        for batch in batches:
            with accelerator.accumulate(model):
                gathered = accelerator.gather_for_metrics(batch["input_ids"])
                yield accelerator.sync_gradients, len(gathered)

    assert list(seen(ahead(model, iter(loader)))) == list(seen(loader))


def test_a_loader_that_saves_its_place_is_not_read_ahead(taught, asked):
    class Saving(list):
        state_dict = None

    batches = ahead(taught(student("llama")), Saving(collate([it]) for it in samples(3)))
    assert [len(asked) for _ in batches] == [1, 2, 3]


def on_the_left(batch):
    return {
        name: torch.stack(
            [
                row.roll(int(pad))
                for row, pad in zip(rows, (batch["attention_mask"] == 0).sum(1), strict=True)
            ]
        )
        for name, rows in batch.items()
    }


def packed(batch, **options):
    return transformers.DataCollatorWithFlattening(**options)(samples(4))


LAYOUTS = {
    "left": on_the_left,
    "packed": packed,
    "packed-with-offsets": lambda it: packed(
        it, return_flash_attn_kwargs=True, return_seq_idx=True
    ),
    "one-row-of-positions": lambda it: (
        it | {"position_ids": torch.arange(it["labels"].shape[1])[None]}
    ),
    "shifted": lambda it: it | {"shift_labels": it["labels"].roll(-1, 1)},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_layout_of_a_batch_does_not_matter(served, taught, layout):
    """Both count positions, so any slip between them would show."""
    teacher = models.build("absolute")
    with Worker("positions", teacher, models.tokenizer(), address=served.address):
        served.teacher("positions", None, wait=30)
        loss = taught(student("absolute"), teacher="positions")(**LAYOUTS[layout](BATCH)).loss
    bounds.assert_loss(loss, with_plain_kl(student("absolute"), teacher)(**BATCH)["loss"])


def test_an_objective_may_mix_in_the_labels(taught, teachers):
    model = taught(student("llama"), objective=lossd.KL(soft_weight=0.25, hard_weight=2))
    soft = with_plain_kl(student("llama"), teachers["capped"])(**BATCH)["loss"]
    output = model(**BATCH, skip_logits=False)
    own = student("llama")(**BATCH)
    bounds.assert_loss(output.loss, soft / 4 + 2 * own.loss)
    assert output.logits.equal(own.logits)


def test_a_batch_may_bring_a_teachers_top_tokens(client, teachers, tmp_path):
    teacher = teachers["capped"]
    top = teacher(BATCH["input_ids"]).logits.detach().log_softmax(-1).topk(models.VOCAB - 1)
    model = apply(student("llama"), objective=lossd.KL(), client=client)
    loss = model(**BATCH, teacher_top_ids=top.indices, teacher_top_log_probs=top.values).loss
    bounds.assert_loss(loss, with_plain_kl(student("llama"), teacher)(**BATCH)["loss"])
    with pytest.raises(lossd.InvalidArgument, match="KL needs teacher=, or teacher_top_ids"):
        model(**BATCH)
    columns = trainer(model, tmp_path)
    columns._set_signature_columns_if_needed()
    assert "teacher_top_ids" in columns._signature_columns


def test_a_copy_keeps_its_teacher_and_a_pickle_no_token(server, taught):
    client = lossd.Client(server.address, credentials=lossd.Credentials(token="hush-hush"))
    for model in (taught(student("llama")), taught(student("llama"), client=client)):
        pickled = pickle.dumps(model)
        assert b"hush-hush" not in pickled
        for other in (copy.deepcopy(model), pickle.loads(pickled)):
            assert other(**BATCH).loss == model(**BATCH).loss


def test_the_tokenizer_is_compared_and_by_default_is_the_models_own(taught, tmp_path):
    student("llama").save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(lossd.InvalidArgument, match="pass tokenizer="):
        taught(model, tokenizer=None)
    models.tokenizer(models.WORDS[::-1]).save_pretrained(tmp_path)
    with pytest.raises(lossd.Error, match="tokenizer"):
        taught(model, tokenizer=None)
    models.tokenizer().save_pretrained(tmp_path)
    assert taught(model, tokenizer=None)(**BATCH).loss > 0


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"pixel_values": torch.ones(4, 3)}, "pixel_values"),
        ({"attention_mask": torch.ones(4, 1, 9, 9)}, "attention_mask"),
        ({"position_ids": torch.arange(5, 5 + BATCH["labels"].shape[1])[None]}, "start at 0"),
        ({"inputs_embeds": torch.ones(4, 9, 16)}, "learned prompt"),
        ({"shift_labels": BATCH["labels"][:, -3:], "logits_to_keep": 3}, "shift_labels"),
        (on_the_left(BATCH) | {"output_hidden_states": True}, "padded on the right"),
        ({"past_key_values": transformers.DynamicCache()}, "past_key_values"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_what_the_teacher_cannot_read_is_refused(taught, keywords, message):
    with pytest.raises(lossd.InvalidArgument, match=message):
        taught(student("llama"))(**BATCH | keywords)


def test_a_trainer_that_would_make_its_own_loss_is_refused(taught, tmp_path):
    for keywords in ({}, {"teacher": None, "objective": lossd.CrossEntropy(z_loss=0.1)}):
        model = taught(student("llama"), **keywords)
        with pytest.raises(lossd.InvalidArgument, match="label_smoothing_factor"):
            trainer(model, tmp_path, {"label_smoothing_factor": 0.1}).train()
