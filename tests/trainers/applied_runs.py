"""Short runs under transformers' Trainer, with lossd's loss or with the model's own."""

import random

import peft
import torch
import transformers

import lossd.transformers
from tests import bounds
from tests.trainers import models

STEPS = 4
# The model's own logits, and each micro-batch's gradient, are rounded to bfloat16.
BF16_BOUND = 5e-2


def samples(count=32):
    """Of different lengths, and with prompts that have no labels."""
    rng = random.Random(0)
    drawn = (
        [rng.randrange(3, models.VOCAB) for _ in range(rng.randint(4, 9))] for _ in range(count)
    )
    return [{"input_ids": ids, "labels": [-100] * 2 + ids[2:]} for ids in drawn]


def collate(samples):
    def padded(rows, value):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(it) for it in rows], True, value)

    ids = padded([it["input_ids"] for it in samples], 0)
    labels = padded([it["labels"] for it in samples], -100)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


def with_lora(model, targets=("v_proj", "lm_head"), **options):
    """Its adapters matter from the first step."""
    torch.manual_seed(3)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=3, target_modules=list(targets), init_lora_weights=False, **options
    )
    return peft.get_peft_model(model, config)


def student(kind):
    if kind == "lora":
        return with_lora(models.build("scaled", seed=2))
    model = models.build(kind, seed=2)
    if kind == "experts":
        model.config.output_router_logits = True
    return model


def with_plain_kl(model, teacher):
    """As `apply` with that teacher would make it, from whole logits."""
    own = model.forward

    def forward(input_ids, attention_mask, labels, num_items_in_batch=None, **_):
        log_q = own(input_ids, attention_mask=attention_mask).logits.double().log_softmax(-1)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            log_p = (
                teacher(input_ids, attention_mask=attention_mask).logits.double().log_softmax(-1)
            )
        rows = (log_p.exp() * (log_p - log_q)).sum(-1)[:, :-1][labels[:, 1:] != -100]
        return {"loss": (rows.sum() / (num_items_in_batch or len(rows))).float()}

    model.forward = forward
    return model


def trainer(model, folder, options=None, **keywords):
    """SGD, since Adam would hide a gradient of the wrong size. Every step is clipped."""
    common = dict(optim="sgd", learning_rate=0.5, max_grad_norm=0.1, max_steps=STEPS, use_cpu=True)
    common |= dict(per_device_train_batch_size=2, gradient_accumulation_steps=2)
    common |= dict(logging_steps=1, save_strategy="no", report_to=[], disable_tqdm=True)
    common |= dict(train_sampling_strategy="sequential", per_device_eval_batch_size=2)
    return transformers.Trainer(
        model,
        transformers.TrainingArguments(str(folder), **common | (options or {})),
        data_collator=collate,
        train_dataset=samples(),
        eval_dataset=samples(4),
        **keywords,
    )


def applied(kind, client, **keywords):
    model = student(kind)
    return model if client is None else lossd.transformers.apply(model, client=client, **keywords)


def trained(model):
    return {n: w.detach().clone() for n, w in model.named_parameters() if w.requires_grad}


def logs_of(trainer):
    keys = ("loss", "grad_norm", "eval_loss")
    return [float(log[key]) for log in trainer.state.log_history for key in keys if key in log]


def run(trainer, **keywords):
    start = trained(trainer.model)
    trainer.train(**keywords)
    trainer.evaluate()
    moved = {name: weight - start[name] for name, weight in trained(trainer.model).items()}
    return {"logs": logs_of(trainer), "moved": moved}


def assert_same_run(actual, expected, bound=1e-4):
    assert len(expected["logs"]) >= STEPS
    for ours, theirs in zip(actual["logs"], expected["logs"], strict=True):
        bounds.assert_within(ours, theirs, bound, "a logged value")
    assert actual["moved"].keys() == expected["moved"].keys()
    for name, moved in expected["moved"].items():
        assert moved.any(), name
        # Each step rounds the weight itself.
        bounds.assert_within(actual["moved"][name], moved, bound, name, floor=1e-6)
