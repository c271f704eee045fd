"""Short runs of TRL's trainers and of lossd's, on the same data."""

import contextlib
import random
from unittest import mock

import accelerate
import datasets
import peft
import torch
import transformers
import trl

import lossd.trl
from tests import bounds
from tests.trainers import loop, models

STEPS = 3
CLASSES = {"dpo": "DPO", "kto": "KTO", "grpo": "GRPO", "distillation": "Distillation"}
OPTIONS = {
    "grpo": {"num_generations": 2, "max_completion_length": 5, "beta": 0.3, "temperature": 0.8},
    "distillation": {"max_completion_length": 5, "beta": 0.3, "temperature": 0.8},
}


def dataset(name):
    rng = random.Random(0)

    def text():
        return " " + " ".join(rng.choices(models.WORDS, k=rng.randint(1, 5)))

    def sample():
        return {
            "dpo": {"chosen": text(), "rejected": text()},
            "kto": {"completion": text(), "label": rng.random() < 0.5},
            "grpo": {},
            "sft": {"completion": text()} if name == "sft" else {},
            "distillation": {"teacher_id": rng.choice(["a", "b"])},
        }[name] | {"prompt": text()}

    return datasets.Dataset.from_list([sample() for _ in range(24)])


def reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def build(library, name, folder, model, *, lora=False, options=None, **keywords):
    """SGD, since Adam would hide a gradient of the wrong size."""
    common = dict(optim="sgd", learning_rate=0.1, max_grad_norm=1.0, max_steps=STEPS, bf16=False)
    common |= dict(per_device_train_batch_size=2, gradient_accumulation_steps=2, use_cpu=True)
    common |= dict(logging_steps=1, save_strategy="no", report_to=[], disable_tqdm=True)
    common |= dict(gradient_checkpointing=False, per_device_eval_batch_size=2)
    config = getattr(trl, f"{CLASSES.get(name, 'SFT')}Config")
    if name == "grpo":
        keywords["reward_funcs"] = reward
    if lora:
        keywords["peft_config"] = peft.LoraConfig(r=2, target_modules=["v_proj", "down_proj"])
    keywords.setdefault("processing_class", models.tokenizer())
    data = keywords.pop("data", None) or dataset(name)
    return getattr(library, f"{CLASSES.get(name, 'SFT')}Trainer")(
        model,
        args=config(str(folder), **common | OPTIONS.get(name, {}) | (options or {})),
        train_dataset=data,
        eval_dataset=data.select(range(4)),
        **keywords,
    )


def run(trainer):
    """All that it logs but times, and how far each trained weight moved."""
    trained = {n: w for n, w in trainer.model.named_parameters() if w.requires_grad}
    start = {name: weight.detach().clone() for name, weight in trained.items()}
    trainer.train()
    end = {name: loop.whole(trainer.model.get_parameter(name)) for name in start}
    sharded = hasattr(trainer.model.get_output_embeddings().weight, "full_tensor")
    trainer.evaluate()
    timed = ("time", "second", "flos")
    logs = [
        {key: value for key, value in log.items() if not any(word in key for word in timed)}
        for log in trainer.state.log_history
    ]
    moved = {name: end[name] - start[name] for name in start}
    return {"logs": logs, "moved": moved, "sharded": sharded}


def train(client, name, folder, student="scaled", teacher="capped", by_name=False, **keywords):
    """lossd's run, or without a client TRL's. `teacher` is the reference too, and may be a dict."""
    argument = "teacher_model" if name == "distillation" else "ref_model"
    model = models.build(student, seed=2)
    if client:
        keywords["client"] = client
    if client and by_name:
        keywords[argument] = teacher
    elif name == "grpo" and teacher:  # It loads its reference from where its policy came from.
        models.build(teacher).save_pretrained(folder / "reference")
        model.config._name_or_path = str(folder / "reference")
    elif isinstance(teacher, dict):
        keywords[argument] = {key: models.build(kind) for key, kind in teacher.items()}
    elif teacher:
        keywords[argument] = models.build(teacher)
    return run(build(lossd.trl if client else trl, name, folder, model, **keywords))


def both(name, folder, client, **keywords):
    return [train(each, name, folder, **keywords) for each in (client, None)]


@contextlib.contextmanager
def under_fsdp(version):
    """accelerate offers FSDP only on accelerators, though it runs on the CPU. This turns it on."""
    create = transformers.Trainer.create_accelerator_and_postprocess
    options = {"reshard_after_forward": True} if version == 2 else {"use_orig_params": True}

    def with_fsdp(trainer):
        create(trainer)
        trainer.is_fsdp_enabled, state = True, trainer.accelerator.state
        for each in (state, accelerate.PartialState()):
            each.distributed_type = accelerate.DistributedType.FSDP
            each.device = torch.device("cpu")  # Version 1 would take cpu:0 for another device.
        state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
            fsdp_version=version, auto_wrap_policy="transformer_based_wrap", **options
        )
        if trainer.args.bf16:
            state.fsdp_plugin.set_mixed_precision("bf16", override=True)

    # accelerate names no mesh, and FSDP2's default is the device that PyTorch was built for.
    on_cpu = mock.patch.object(torch._C, "_get_accelerator", lambda *_: torch.device("cpu"))
    with on_cpu, mock.patch.object(transformers.Trainer, create.__name__, with_fsdp):
        yield
    accelerate.PartialState().distributed_type = accelerate.DistributedType.MULTI_CPU


def assert_same_run(actual, expected, bound=1e-3):
    assert len(expected["logs"]) == STEPS + 2
    for ours, theirs in zip(actual["logs"], expected["logs"], strict=True):
        assert ours.keys() == theirs.keys()
        for key, value in theirs.items():
            if value is None:
                assert ours[key] is None, key
            else:
                bounds.assert_within(ours[key], value, bound, key, floor=bound / 100)
    for name, moved in expected["moved"].items():
        assert moved.any(), name
        bounds.assert_within(actual["moved"][name], moved, bound, name)
