"""examples/distill_chat.py, on tiny models."""

import argparse
import json
import sys

import pytest

pytest.importorskip("trl")

import datasets

from examples import distill_chat
from tests.trainers import models, trl_runs

TEMPLATE = (
    "{% for it in messages %}{% if it.role == 'user' %}w0 {{ it.content }} w1 {% else %}"
    "{{ it.content }} <eos> {% endif %}{% endfor %}"
)


@pytest.fixture
def example(tmp_path, monkeypatch):
    """example(folder, *flags) runs it, and returns each method's curve."""
    tokenizer = models.tokenizer()
    tokenizer.chat_template = TEMPLATE
    for role, kind in {"teacher": "capped", "student": "llama"}.items():
        models.build(kind).save_pretrained(tmp_path / role)
        tokenizer.save_pretrained(tmp_path / role)
    samples = (
        {"question": it["prompt"], "answer": it["completion"]} for it in trl_runs.dataset("sft")
    )
    (tmp_path / "chats.jsonl").write_text("\r\n".join(map(json.dumps, samples)), "utf-8-sig")
    monkeypatch.chdir(tmp_path)
    curves, plot = [], distill_chat.plot
    monkeypatch.setattr(distill_chat, "plot", lambda it, path: curves.append(it) or plot(it, path))

    def example(folder, *flags):
        command = "- chats.jsonl --teacher teacher --student student --steps 4 --batch 1 --every 2"
        given = [*command.split(), "--held-out", "2", "--folder", folder, *flags]
        monkeypatch.setattr(sys, "argv", given)
        distill_chat.main()
        return curves.pop()

    return example


def test_a_stopped_run_goes_on_to_the_same_curves(example, tmp_path, monkeypatch):
    whole = example("whole")
    assert [list(it) for it in whole.values()] == [[0, 2, 4]] * 3
    assert whole["exact"][4] < whole["exact"][0] == whole["text"][0]
    assert "The text alone" in (tmp_path / "whole/held_out_kl.svg").read_text()

    def stop(self, args, state, *_, **__):
        if state.global_step == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(distill_chat.HeldOutKL, "on_step_begin", stop)
        example("stopped", "--methods", "exact")
    with pytest.raises(SystemExit, match="a run whose batch is 1"):
        example("stopped", "--batch", "2")
    assert example("stopped", "--methods", "exact")["exact"] == pytest.approx(whole["exact"])


def test_a_data_set_of_messages_is_read_as_the_hub_has_it(tmp_path):
    turns = [{"role": role, "content": role} for role in ("system", "user", "assistant")]
    datasets.Dataset.from_list([{"messages": turns}] * 3).to_parquet(tmp_path / "train.parquet")
    args = argparse.Namespace(data=str(tmp_path), held_out=1, steps=9, batch=1)
    train, held_out = distill_chat.read_chats(args)
    assert [*train, *held_out] == [{"prompt": turns[:2], "completion": turns[2:]}] * 3
