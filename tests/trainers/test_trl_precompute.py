"""lossd precompute writes what a trainer will ask for."""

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

import lossd
import lossd.transformers
import lossd.trl
from lossd._base.threads import spawn
from lossd._folder.folder import Folder
from lossd.cli import main
from tests.bounds import assert_within
from tests.e2e.harness import eventually
from tests.manual import block_with
from tests.trainers import models
from tests.trainers.prompted import (
    PAIRS,
    chat_tokenizer,
    samples,
    sft_loss,
    tokenised,
)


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


def test_a_files_last_suffix_gives_its_format(saved, tmp_path):
    path, folder = str(tmp_path / "converted.jsonl.parquet"), tmp_path / "states"
    datasets.Dataset.from_list([{"input_ids": [3, 4, 5]}]).to_parquet(path)
    main(["precompute", saved, path, str(folder), "--device=cpu"])
    assert len(Folder(folder)) == 1


def test_the_manuals_example_trains_from_a_folder(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models.build("llama").save_pretrained("student")
    chat_tokenizer().save_pretrained("student")
    main(["precompute", saved, write_lines(tmp_path / "chats.jsonl", MESSAGES), "states"])
    code = block_with("docs/states.md", "SFTTrainer")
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
        ([*samples(), {"prompt": "w1"}], [], "sample 4 has no completion"),
        ([], [], "it has no samples"),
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
