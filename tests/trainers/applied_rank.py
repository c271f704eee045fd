"""One of two ranks of a Trainer, under each of accelerate's ways to spread a model."""

import contextlib
import datetime
import itertools
import os
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from accelerate import DistributedType, PartialState
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import lossd
from tests.trainers import applied_runs, models, rank, trl_runs

WRAPPERS = ("ddp", "fsdp1", "fsdp2", "zero1", "zero2", "zero3")
ROUTES = ("engine", "server")
KINDS = ("tied", "lora", "taught")
# FSDP then gives the modules other tensors than the optimizer's, in another dtype.
IN_BF16 = list(itertools.product(("fsdp1", "fsdp2"), ("lora", "taught")))


def deepspeed_options(stage):
    small = {"stage": stage, "reduce_bucket_size": 4096, "allgather_bucket_size": 4096}
    if stage == 3:
        small |= {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    config = dict.fromkeys(
        ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto"
    )
    config |= {"gradient_clipping": "auto", "zero_allow_untested_optimizer": True}
    return {"deepspeed": config | {"zero_optimization": small}, "use_cpu": False}


@contextlib.contextmanager
def under(wrapper):
    """Gives the Trainer's options."""
    with mock.patch.dict(os.environ), contextlib.ExitStack() as stack:
        if wrapper.startswith("fsdp"):
            stack.enter_context(trl_runs.under_fsdp(int(wrapper[-1])))
        if wrapper.startswith("zero"):  # accelerate finds no back end for it without a GPU.
            gloo = ("gloo", DistributedType.MULTI_CPU)
            stack.enter_context(
                mock.patch.object(PartialState, "_prepare_backend", return_value=gloo)
            )
            stack.callback(unset_hf_deepspeed_config)
        yield deepspeed_options(int(wrapper[-1])) if wrapper.startswith("zero") else {}


def whole_weights(trainer):
    from deepspeed.runtime.zero import GatheredParameters

    model = trainer.model
    gathering = GatheredParameters(list(model.parameters()))
    if trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2:
        gathering = type(trainer.model_wrapped).summon_full_params(trainer.model_wrapped)
    with gathering:
        return {
            name.replace("_fsdp_wrapped_module.", ""): rank.loop.whole(weight).clone()
            for name, weight in model.named_parameters()
            if weight.requires_grad
        }


def train(folder, wrapper, kind, client, bf16=False):
    with under(wrapper) as options:
        if kind == "taught":
            keywords = {"teacher": "capped", "tokenizer": models.tokenizer()}
            model = applied_runs.applied("capped", client, **keywords)
            if client is None:
                applied_runs.with_plain_kl(model, models.build("capped"))
        else:
            model = applied_runs.applied(kind, client)
        start, options = (
            applied_runs.trained(model),
            options | {"ddp_backend": "gloo", "bf16": bf16},
        )
        trainer = applied_runs.trainer(model, folder, options)
        trainer.train()
        moved = {name: it - start[name] for name, it in whole_weights(trainer).items()}
        trainer.evaluate()  # This leaves FSDP2's rounded copies where the weights were.
        return {"logs": applied_runs.logs_of(trainer), "moved": moved}


def train_trl(folder, wrapper, name, client):
    with under(wrapper) as options:
        options |= {"ddp_backend": "gloo"}
        teacher = {"teacher_model" if name == "distillation" else "ref_model": "capped"}
        model, keywords = models.build("scaled", 2), {} if name == "sft" else teacher
        start = applied_runs.trained(model)
        trainer = trl_runs.build(
            lossd.trl, name, folder, model, options=options, client=client, **keywords
        )
        trainer.train()
        moved = {name: it - start[name] for name, it in whole_weights(trainer).items()}
        return {"logs": applied_runs.logs_of(trainer) * 2, "moved": moved}


TRL_CASES = [
    (it, name) for it in ("ddp", "fsdp1", "zero3") for name in ("sft", "dpo", "distillation")
]


def main(folder, number, address):
    import deepspeed.comm.torch

    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group(
        "gloo", f"file://{folder}/store", timeout, world_size=2, rank=int(number)
    )
    deepspeed.comm.torch.build_shm_op = lambda: None  # It would compile for a minute.
    os.environ["LOSSD_ADDRESS"] = address
    clients = {"engine": lossd.Engine(), "server": lossd.Client(address)}
    results = {}
    try:
        for wrapper in WRAPPERS:
            for kind in KINDS:
                for route in ROUTES:
                    rank.watch()
                    results[wrapper, kind, route] = train(folder, wrapper, kind, clients[route])
        for case, route in itertools.product(IN_BF16, (*ROUTES, "own loss")):
            rank.watch()
            results[(*case, route, "bf16")] = train(folder, *case, clients.get(route), bf16=True)
        for wrapper, name in TRL_CASES:
            rank.watch()
            results[wrapper, name] = train_trl(folder, wrapper, name, clients["engine"])
    finally:
        torch.save(results, Path(folder) / f"{number}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
