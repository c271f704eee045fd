"""A teacher's own prompt under apply and TRL, from a server and from a precomputed folder."""

import codecs
import json
import os
import pickle
import signal
import subprocess
import sys
import time

import pytest

pytest.importorskip("trl")

import datasets
import torch
import transformers
import trl

import lossd
import lossd.transformers
import lossd.trl
from lossd._base.threads import spawn
from lossd._folder.folder import Folder
from lossd.cli import main
from tests.bounds import assert_within
from tests.e2e.harness import eventually
from tests.manual import blocks_of
from tests.trainers import models

TEMPLATE = (
    "{% for it in messages %}{% if it.role == 'user' %}w0 {{ it.content }} w1 {% else %}"
    "{% generation %}{{ it.content }} <eos> {% endgeneration %}{% endif %}{% endfor %}"
)
PAIRS = [
    ("w3 w4", " w5 w6 w7"),
    ("w8", " w9"),
    ("w2 w3 w4 w5", " w6 w7"),
    ("w9 w9", " w3 w4 w5 w6"),
]
HINTS = [None, "w20 w21 w22 w23 w8", "w24", "w25 w26 w27"]


def chat_tokenizer():
    tokenizer = models.tokenizer()
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def ids_of(text):
    return models.tokenizer()(text).input_ids


def samples():
    return [
        {"prompt": prompt, "completion": completion, "hint": hint}
        for (prompt, completion), hint in zip(PAIRS, HINTS, strict=True)
    ]


@torch.no_grad()
def mean_kl(student, teacher, triples):
    """From whole logits, of the student's prompt, the teacher's, and the completion."""
    rows = []
    for own, teachers, completion in triples:
        log_q, log_p = (
            model(torch.tensor([prompt + completion]))
            .logits[0, len(prompt) - 1 : -1]
            .log_softmax(-1)
            for model, prompt in ((student, own), (teacher, teachers))
        )
        rows.append((log_p.exp() * (log_p - log_q)).sum(-1))
    return torch.cat(rows).mean()


def triples(hints=HINTS):
    return [
        (ids_of(prompt), ids_of(hint or prompt), [*ids_of(completion), 1])
        for (prompt, completion), hint in zip(PAIRS, hints, strict=True)
    ]


def tokenised():
    return [
        {"input_ids": own + end, "labels": [-100] * len(own) + end, "hint": hint}
        for (own, _, end), hint in zip(triples(), HINTS, strict=True)
    ]


def settings(kind, tmp_path, **more):
    given = dict(max_steps=1, per_device_train_batch_size=4, use_cpu=True, bf16=False, report_to=[])
    return kind(tmp_path / "run", save_strategy="no", disable_tqdm=True, **given | more)


def sft_loss(tmp_path, data, options=None, **keywords):
    return (
        lossd.trl.SFTTrainer(
            models.build("llama", 2),
            args=settings(trl.SFTConfig, tmp_path, **options or {}),
            train_dataset=datasets.Dataset.from_list(data),
            processing_class=chat_tokenizer(),
            **keywords,
        )
        .train()
        .training_loss
    )


@pytest.mark.both_routes
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("source", ["column", "function"])
def test_apply_takes_a_column_or_a_function(served, client, teachers, tmp_path, source, side):
    tokenizer, model = models.tokenizer(), models.build("llama", 2)
    tokenizer.padding_side = side
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    if source == "column":
        prompt, hints, collator = "hint", HINTS, lossd.transformers.PromptCollator(collator, "hint")
    else:
        prompt, hints = lambda ids: f"w20 {tokenizer.decode(ids)}", [f"w20 {it}" for it, _ in PAIRS]
    expected = mean_kl(model, teachers["capped"], triples(hints))
    teacher = served.teacher("capped", tokenizer)
    lossd.transformers.apply(
        model, teacher=teacher, teacher_prompt=prompt, tokenizer=tokenizer, client=client
    )
    args = settings(transformers.TrainingArguments, tmp_path)
    loss = transformers.Trainer(model, args, collator, tokenised()).train().training_loss
    assert_within(torch.tensor(loss), expected, 1e-5)


def test_apply_never_drops_a_prompt_in_silence(served, teachers):
    given = dict(teacher="capped", tokenizer=models.tokenizer(), client=served)
    model = lossd.transformers.apply(models.build("llama"), teacher_prompt="hint", **given)
    ids = torch.tensor([[3, 4, 5]])
    with pytest.raises(lossd.InvalidArgument, match=r"lacks 'hint'.*PromptCollator"):
        model(ids, labels=ids)
    with pytest.raises(lossd.InvalidArgument, match="no prompt for the teacher's to replace"):
        model(ids, labels=ids, hint=["w20"])
    with pytest.raises(lossd.InvalidArgument, match="teacher_prompt needs teacher="):
        lossd.transformers.apply(model, teacher_prompt="hint")


@pytest.mark.parametrize(
    "options", [{}, {"padding_free": True, "max_length": None, "pad_to_multiple_of": 16}]
)
def test_sft_takes_a_column(served, teachers, tmp_path, options):
    loss = sft_loss(
        tmp_path, samples(), options, teacher="capped", teacher_prompt="hint", client=served
    )
    expected = mean_kl(models.build("llama", 2), teachers["capped"], triples())
    assert_within(torch.tensor(loss), expected, 1e-5)


def test_sft_takes_a_function_that_gives_messages(served, teachers, tmp_path):
    def as_a_chat(sample):
        return [{"role": "user", "content": sample["prompt"]}]

    loss = sft_loss(tmp_path, samples(), teacher="capped", teacher_prompt=as_a_chat, client=served)
    hints = [f"w0 {prompt} w1" for prompt, _ in PAIRS]
    expected = mean_kl(models.build("llama", 2), teachers["capped"], triples(hints))
    assert_within(torch.tensor(loss), expected, 1e-5)


def test_on_policy_distillation_scores_the_students_samples_after_the_teachers_prompt(
    served, teachers, tmp_path
):
    seen, student = [], models.build("llama", 2)

    class Watched(lossd.trl.DistillationTrainer):
        def _compute_loss(self, model, inputs, count):
            seen.append(inputs)
            return super()._compute_loss(model, inputs, count)

    trainer = Watched(
        models.build("llama", 2),
        "capped",
        settings(
            trl.DistillationConfig,
            tmp_path,
            beta=0.0,
            max_completion_length=4,
            remove_unused_columns=True,
        ),
        train_dataset=datasets.Dataset.from_list(samples()).remove_columns("completion"),
        processing_class=models.tokenizer(),
        teacher_prompt="hint",
        client=served,
    )
    loss, (batch,) = trainer.train().training_loss, seen
    hint_for = {tuple(own): hint for own, hint, _ in triples()}
    prompts, ends = (
        [
            ids[mask == 1].tolist()
            for ids, mask in zip(batch[f"{it}_ids"], batch[f"{it}_mask"], strict=True)
        ]
        for it in ("prompt", "completion")
    )
    sampled = [(own, hint_for[tuple(own)], end) for own, end in zip(prompts, ends, strict=True)]
    assert_within(torch.tensor(loss), mean_kl(student, teachers["capped"], sampled), 1e-5)


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """The teacher's folder. Nothing is cached outside the test's own."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    models.build("scaled").save_pretrained(tmp_path / "teacher")
    chat_tokenizer().save_pretrained(tmp_path / "teacher")
    return str(tmp_path / "teacher")


def write_lines(path, data, start=b"", end="\n"):
    path.write_bytes(start + "".join(json.dumps(it) + end for it in data).encode())
    return str(path)


def turns(prompt, completion):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]


MESSAGES = [{"messages": turns(*it) + turns(*PAIRS[0])} for it in PAIRS]
TEXT = [{"text": "".join(it)} for it in PAIRS]
DATA = {
    "text": (TEXT, [], {}),
    "cut": (TEXT, ["--max-length=4"], {"max_length": 4}),
    "completions": (samples(), [], {}),
    "hints": (samples(), ["--teacher-prompt=hint"], {}),
    "whole": (samples(), ["--all-tokens"], {"completion_only_loss": False}),
    "chat-completions": (
        [{"prompt": turns(*it)[:1], "completion": turns(*it)[1:]} for it in PAIRS],
        [],
        {},
    ),
    "messages": (MESSAGES, [], {}),
    "assistant": (MESSAGES, ["--assistant-only-loss"], {"assistant_only_loss": True}),
    "ids": (tokenised(), [], {}),
    "bfd": (samples(), ["--packing=bfd", "--max-length=10"], {"packing": True, "max_length": 10}),
    "wrapped": (
        TEXT,
        ["--packing=wrapped", "--max-length=8"],
        {"packing": True, "packing_strategy": "wrapped", "max_length": 8},
    ),
}


@pytest.mark.parametrize("kind", DATA)
def test_a_precomputed_folder_has_what_the_trainer_asks_for(
    served, teachers, saved, tmp_path, kind
):
    (data, flags, options), folder = DATA[kind], tmp_path / "states"
    if kind == "messages":
        datasets.Dataset.from_list(data).to_parquet(path := str(tmp_path / "data.parquet"))
    else:  # As Windows saves it.
        path = write_lines(tmp_path / "data [1].jsonl", data, codecs.BOM_UTF8, "\r\n")
    main(["precompute", saved, path, str(folder), "--device=cpu", *flags])
    prompt = {"teacher_prompt": "hint"} if kind == "hints" else {}
    stored, live = (
        torch.tensor(sft_loss(tmp_path, data, options, **given, **prompt))
        for given in ({"teacher": folder}, {"teacher": "scaled", "client": served})
    )
    assert_within(stored, live, 1e-5)


def test_the_manuals_example_trains_from_a_folder(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")  # Or a student on a GPU needs the network.
    models.build("llama").save_pretrained("student")
    chat_tokenizer().save_pretrained("student")
    main(["precompute", saved, write_lines(tmp_path / "chats.jsonl", MESSAGES), "states"])
    (code,) = blocks_of("docs/states.md")
    given = {"student": "student", "data": datasets.Dataset.from_list(MESSAGES)}
    exec(code.replace("lossd.trl.SFTTrainer", "done = lossd.trl.SFTTrainer"), given)
    assert given["done"].training_loss > 0


def test_a_pickled_model_finds_its_folder_again(saved, tmp_path):
    main(["precompute", saved, write_lines(tmp_path / "a.jsonl", tokenised()), str(tmp_path / "s")])
    model = lossd.transformers.apply(
        models.build("llama"), teacher=tmp_path / "s", tokenizer=models.tokenizer()
    )
    batch = {name: torch.tensor([tokenised()[0][name]]) for name in ("input_ids", "labels")}
    assert pickle.loads(pickle.dumps(model))(**batch).loss == model(**batch).loss > 0


@pytest.mark.parametrize(
    ("lines", "flags", "message"),
    [
        ([{"question": "w1"}], [], "has the columns question, but needs input_ids"),
        ([{"input_ids": [3, 99]}], [], "sample 0: it has the token id 99"),
        ([{"input_ids": [3.5, 4.5]}], [], "input_ids of sample 0 is float64"),
        (samples(), ["--teacher-prompt=clue"], "column 'clue', but the data has only prompt"),
        (samples(), ["--teacher-prompt=hint", "--packing=bfd"], "packing cannot be used"),
        (
            [{"text": "w1 w2", "hint": "w3"}],
            ["--teacher-prompt=hint"],
            "no prompt for the teacher's",
        ),
        (None, [], "there is no file"),
    ],
)
def test_bad_data_is_named(saved, tmp_path, lines, flags, message):
    path = tmp_path / "data.jsonl"
    if lines is not None:
        write_lines(path, lines)
    with pytest.raises(SystemExit, match=message):
        main(["precompute", saved, str(path), str(tmp_path / "states"), *flags])


def test_processes_share_the_work_and_finish_that_of_one_that_is_killed(saved, tmp_path):
    ids = torch.randint(3, models.VOCAB, (400, 12), generator=torch.Generator().manual_seed(0))
    data = write_lines(tmp_path / "data.jsonl", [{"input_ids": it} for it in ids.tolist()])
    folder = tmp_path / "states"
    arguments = ["precompute", saved, data, str(folder), "--shard-tokens=24", "--device=cpu"]

    def count():
        return len(list(folder.glob("states-*")))

    with subprocess.Popen([sys.executable, "-m", "lossd", *arguments]) as other:
        try:
            while not count():
                assert other.poll() is None
                time.sleep(0.002)
            other.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, other.pid, os.WSTOPPED)
            before = {it: it.stat().st_ino for it in folder.glob("states-*")}

            def kill_once_only_its_shard_is_left():
                try:
                    eventually(lambda: count() >= 199, "the rest is done")
                finally:
                    other.kill()

            killing = spawn(kill_once_only_its_shard_is_left)
            main(arguments)
            killing.result()
        finally:
            other.kill()
    assert 0 < len(before) < 199 and (count(), len(Folder(folder))) == (200, 400)
    assert all(path.stat().st_ino == inode for path, inode in before.items())
