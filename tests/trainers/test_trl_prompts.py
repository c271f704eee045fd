"""A teacher's own prompt under apply and TRL."""

import pytest

pytest.importorskip("trl")

import datasets
import numpy as np
import torch
import transformers
import trl

import lossd
import lossd.transformers
import lossd.trl
from tests.bounds import assert_within
from tests.trainers import models
from tests.trainers.prompted import (
    HINTS,
    PAIRS,
    mean_kl,
    samples,
    settings,
    sft_loss,
    tokenised,
    triples,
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


def test_a_prompt_may_be_a_list_of_numpys_integers():
    collator = lossd.transformers.PromptCollator(lambda samples: {}, "hint")
    assert collator([{"hint": [7, *np.array([8, 9])]}])["hint"].tolist() == [[7, 8, 9]]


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
