"""Samples with a prompt for the teacher, and the loss that whole logits give on them."""

import datasets
import torch
import trl

import lossd
import lossd.transformers
import lossd.trl
from tests.trainers import models

# transformers 5.17 misplaces a generation that starts or ends on a space that is in no token.
TEMPLATE = (
    "{% for it in messages %}{% if it.role == 'user' %}w0 {{ it.content }} w1 {% else %}"
    "{% generation %}{{ it.content | trim }} <eos>{% endgeneration %} {% endif %}{% endfor %}"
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
