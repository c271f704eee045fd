"""lossd.trl.SFTTrainer logs and learns what TRL's does, and distils as from whole logits."""

import pytest

pytest.importorskip("trl")

import datasets
import torch
import trl

import lossd
import lossd.transformers
import lossd.trl
from tests.trainers import applied_runs, models, prompted, trl_runs

pytestmark = pytest.mark.both_routes

RUNS = {
    "completions": dict(student="capped"),
    "tied-dft": dict(student="tied", options={"loss_type": "dft"}),
    "lora": dict(lora=True, options={"gradient_checkpointing": True}),
    "experts": dict(student="experts"),
    "packed": dict(options={"packing": True, "max_length": 12}),
}


def chats():
    def turns(sample):
        roles = {"user": sample["prompt"], "assistant": sample["completion"]}
        return {"messages": [{"role": role, "content": text} for role, text in roles.items()]}

    tokenizer = prompted.chat_tokenizer()
    data = datasets.Dataset.from_list([turns(it) for it in trl_runs.dataset("sft")])
    return dict(data=data, processing_class=tokenizer, options={"assistant_only_loss": True})


@pytest.mark.parametrize("run", [*RUNS, "messages"])
def test_logs_and_weights_match_stock_trl(client, tmp_path, run):
    keywords = RUNS.get(run) or chats()
    trl_runs.assert_same_run(*trl_runs.both("sft", tmp_path, client, teacher=None, **keywords))


@pytest.mark.parametrize("through_apply", [False, True])
def test_it_distils_the_assistants_turns(
    server, client, teachers, tmp_path, monkeypatch, through_apply
):
    monkeypatch.setenv("LOSSD_ADDRESS", server.address)
    teacher, model = teachers["capped"], models.build("scaled", 2)
    given = {"teacher": "capped", "client": client}
    if through_apply:
        model, given = lossd.transformers.apply(model, tokenizer=models.tokenizer(), **given), {}

    def plain(outputs, labels, num_items_in_batch):
        log_p = teacher(seen[-1]).logits.detach().log_softmax(-1)
        rows = (log_p.exp() * (log_p - outputs.logits.log_softmax(-1))).sum(-1)[:, :-1]
        rows = rows[labels[:, 1:] != -100]
        return rows.sum() / (num_items_in_batch or len(rows))

    own, seen = models.build("scaled", 2), []
    own.model.embed_tokens.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    ours = trl_runs.build(lossd.trl, "sft", tmp_path, model, **given, **chats())
    theirs = trl_runs.build(trl, "sft", tmp_path, own, compute_loss_func=plain, **chats())
    trl_runs.assert_same_run(trl_runs.run(ours), trl_runs.run(theirs))


def test_cross_entropy_has_its_options(client, tmp_path):
    def smoothed(outputs, labels, num_items_in_batch):
        logits, labels = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        total = torch.nn.functional.cross_entropy(logits, labels, None, reduction="sum", **options)
        return total / (num_items_in_batch or (labels != -100).sum())

    options = {"label_smoothing": 0.2}
    given = {"objective": lossd.CrossEntropy(**options), "client": client}
    ours = trl_runs.build(lossd.trl, "sft", tmp_path, models.build("llama"), **given)
    theirs = trl_runs.build(trl, "sft", tmp_path, models.build("llama"), compute_loss_func=smoothed)
    trl_runs.assert_same_run(trl_runs.run(ours), trl_runs.run(theirs))


@pytest.mark.served
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("action", ["train", "evaluate"])
def test_trls_own_trainer_may_not_go_round_apply(client, tmp_path, action, compiled):
    model = applied_runs.applied("llama", client, objective=lossd.CrossEntropy(z_loss=0.1))
    trainer = trl_runs.build(trl, "sft", tmp_path, model)
    if compiled:
        torch.compiler.reset()
        model.compile(backend="eager")
    with pytest.raises(lossd.InvalidArgument, match=r"the trainers of lossd\.trl"):
        getattr(trainer, action)()


@pytest.mark.served
@pytest.mark.parametrize("option", [{"loss_type": "dft"}, {"label_smoothing_factor": 0.1}], ids=str)
def test_an_option_that_would_drop_the_teacher_is_refused(client, teachers, tmp_path, option):
    keywords = dict(options=option, teacher="capped", client=client)
    with pytest.raises(lossd.InvalidArgument, match=next(iter(option))):
        trl_runs.build(lossd.trl, "sft", tmp_path, models.build("llama"), **keywords)
