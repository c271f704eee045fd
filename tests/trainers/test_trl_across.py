"""teacher_tokenizer= in TRL's trainers, with folders for them, and its example."""

import json
import re
import sys

import pytest

pytest.importorskip("trl")

import datasets
import safetensors.torch
import torch

import lossd
import lossd.transformers
import lossd.trl
from examples import distill_across
from lossd.cli import main
from tests import bounds
from tests.trainers import across, trl_runs

ONE_STEP = dict(max_steps=1, learning_rate=1.0, max_grad_norm=0)


def trainer_of(name, folder, model, data, options=None, **keywords):
    """Its one step takes all four samples, and moves the weights by their gradient."""
    keywords |= {"processing_class": across.tokenizer(), "data": datasets.Dataset.from_list(data)}
    options = ONE_STEP | (options or {})
    return trl_runs.build(lossd.trl, name, folder, model, options=options, **keywords)


def assert_step(trainer, model, expected, share):
    """`model` is the student as it was before the step."""
    log = trainer.state.log_history[0]
    bounds.assert_loss(log["loss"], expected)
    assert log["scored_share"] == pytest.approx(share)
    moved = across.weights(model) - across.weights(trainer.model)
    bounds.assert_gradient(moved, across.gradient(model, expected), torch.float32)


def sft_step(folder, teacher, /, options=None, student=None, **keywords):
    """Checks one step of an SFTTrainer whose teacher is the model of the family "pieces"."""
    own, model = across.tokenizer("pieces"), across.build()
    trainer = trainer_of(
        "sft", folder, student or across.build(), across.chats(), options, **keywords
    )
    trainer.train()
    prompts = None
    if "teacher_prompt" in keywords:
        prompts = [own(it["hint"]).input_ids for it in across.chats()]
    pair = lossd.TokenizerPair(across.tokenizer(), own)
    expected = across.expected(model, teacher, pair, across.samples(), prompts=prompts)
    assert_step(trainer, model, *expected)
    return trainer


CASES = {
    "padded": ({}, {}, []),
    "hinted": ({}, {"teacher_prompt": "hint"}, ["--teacher-prompt=hint"]),
    "packed": ({"packing": True, "max_length": 512}, {}, ["--packing=bfd", "--max-length=512"]),
}


@pytest.mark.both_routes
@pytest.mark.parametrize("case", CASES)
def test_sft_takes_the_step_of_whole_logits(client, families, tmp_path, case):
    options, keywords, _ = CASES[case]
    given = dict(teacher="pieces", teacher_tokenizer=across.tokenizer("pieces"), client=client)
    sft_step(tmp_path, families["pieces"], options, **given, **keywords)


def test_sft_takes_what_apply_gave(served, families, tmp_path):
    pair = lossd.TokenizerPair(across.tokenizer(), across.tokenizer("pieces"))
    student = lossd.transformers.apply(
        across.build(), teacher="pieces", teacher_tokenizer=pair, client=served
    )
    trainer = sft_step(tmp_path, families["pieces"], student=student)
    assert trainer.evaluate()["eval_scored_share"] == trainer.state.log_history[0]["scored_share"]


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """The working folder has both models. Nothing is cached outside it."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    for name in ("student", "pieces"):
        across.build(name).save_pretrained(name)
        across.tokenizer(name).save_pretrained(name)
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, across.chats())))


@pytest.mark.parametrize("case", CASES)
def test_a_precomputed_folder_serves_another_family(saved, tmp_path, case):
    options, keywords, flags = CASES[case]
    main(
        ["precompute", "pieces", "chats.jsonl", "s", "--tokenizer=student", "--device=cpu", *flags]
    )
    given = {"teacher": tmp_path / "s", **keywords}
    with pytest.raises(lossd.InvalidArgument, match="teacher_tokenizer="):
        trainer_of("sft", tmp_path, across.build(), across.chats(), options, **given)
    sft_step(tmp_path, across.build("pieces"), options, **given, teacher_tokenizer="pieces")


@pytest.mark.both_routes
@pytest.mark.parametrize("hinted", [False, True])
@pytest.mark.parametrize("names", [["bytes"] * 4, ["pieces", "kin", "bytes", "pieces"]])
def test_distillation_takes_the_step_of_whole_logits(client, families, tmp_path, names, hinted):
    data = [
        {"prompt": it["prompt"], "hint": it["hint"], "teacher_id": name}
        for it, name in zip(across.chats(), names, strict=True)
    ]
    given = {"teacher_model": "bytes", "teacher_tokenizer": across.tokenizer("bytes")}
    if "kin" in names:
        tokenizers = {name: across.tokenizer(name) for name in ("bytes", "pieces")}
        given = {"teacher_model": {it: it for it in names}, "teacher_tokenizer": tokenizers}
    options = {"temperature": 1.0, "beta": 0.5, "max_completion_length": 8}
    given |= {"client": client, "teacher_prompt": "hint" if hinted else None}
    trainer = trainer_of("distillation", tmp_path, across.build(), data, options, **given)
    generate, drawn = trainer._generate_and_score_completions, []

    def recorded(inputs):
        drawn.append((inputs, generate(inputs)))
        return drawn[-1][1]

    trainer._generate_and_score_completions = recorded
    trainer.train()

    ((inputs, batch),), model = drawn, across.build()
    total, tokens, scored, labelled = 0, 0, 0, 0
    for row, each in enumerate(inputs):
        prompt, completion = (
            batch[f"{part}_ids"][row][batch[f"{part}_mask"][row] != 0].tolist()
            for part in ("prompt", "completion")
        )
        sample = {"input_ids": prompt + completion, "labels": [-100] * len(prompt) + completion}
        name = each.get("teacher_id", "bytes")
        pair = lossd.TokenizerPair(across.tokenizer(), across.tokenizer(name))
        hint = pair.teacher(each["hint"]).input_ids if hinted else None
        loss, rows = across.summed_loss(model, families[name], pair, sample, across.jsd, hint)
        total, tokens = total + loss, tokens + len(completion)
        if not pair.is_same:
            scored, labelled = scored + rows, labelled + len(completion)
    assert_step(trainer, model, total / tokens, scored / labelled)


def test_a_tokenizer_for_no_teacher_is_refused(served, families, tmp_path):
    given = dict(teacher_model={"a": "kin"}, teacher_tokenizer={"b": across.tokenizer()})
    with pytest.raises(lossd.InvalidArgument, match="teacher_tokenizer has the key 'b'"):
        trainer_of("distillation", tmp_path, across.build(), across.chats(), **given, client=served)


def test_the_example_learns_and_runs_its_teacher_once(saved, monkeypatch, capsys):
    def run(*flags):
        command = "- chats.jsonl chats.jsonl --teacher pieces --student student --batch 1"
        monkeypatch.setattr(sys, "argv", [*command.split(), "--learning-rate=1e-2", *flags])
        distill_across.main()
        shown = capsys.readouterr().out
        return shown, *map(float, re.findall(r"(\S+) held-out bits a byte", shown))

    (first, before, taught), (second, _, mixed) = run(), run("--hard-weight=1")
    _, same, alone = run("--objective=text")
    assert "wrote 4 sequences" in first and "wrote 0 sequences" in second
    assert "The teacher scored" in first
    assert alone < before == same and mixed < taught
    stored = safetensors.torch.load_file("across/states/head.safetensors")["weight"]
    assert stored.dtype == (torch.bfloat16 if torch.cuda.is_available() else torch.float32)
