"""One of two ranks under DeepSpeed or FSDP version 1, which take gradients in the backward pass."""

import datetime
import sys
from pathlib import Path

import deepspeed.comm.torch
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel

import lossd
import lossd.torch
from tests.trainers import loop, rank


def under_deepspeed(model, stage):
    config = {
        "train_micro_batch_size_per_gpu": 3,
        "gradient_accumulation_steps": loop.MICRO_BATCHES,
        "gradient_clipping": 0.0,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 4096,
            "allgather_bucket_size": 4096,
        },
        "zero_allow_untested_optimizer": True,
    }
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    return engine, engine.backward, lambda last: engine.step()


def under_fsdp1(model, own_unit):
    options = {"device_id": torch.device("cpu"), "use_orig_params": not own_unit}
    if own_unit:
        model.head = FullyShardedDataParallel(model.head, **options)
    outer = FullyShardedDataParallel(model, **options)
    optimizer = torch.optim.SGD(outer.parameters(), 0.5)

    def step(last):
        if last:
            optimizer.step()
            optimizer.zero_grad()

    return outer, lambda loss: (loss / loop.MICRO_BATCHES).backward(), step


WRAPPERS = {
    **{f"zero-{stage}": (under_deepspeed, stage) for stage in (1, 2, 3)},
    "fsdp1-root": (under_fsdp1, False),
    "fsdp1-head": (under_fsdp1, True),
}


def train(wrap, option, client):
    """Its losses."""
    case = loop.Case()
    model = loop.Model(case)
    head, module = model.head, lossd.torch.FusedLinearCrossEntropyLoss(client=client)
    losses = []
    with lossd.torch.HeadAccumulator(head) as summed:
        outer, backward, step = wrap(model, option)
        for number in range(loop.STEPS):
            for micro_batch in range(loop.MICRO_BATCHES):
                tokens, labels = loop.batch(case, number, micro_batch, dist.get_rank())
                loss = outer(tokens, lambda x, y=labels: module(head.weight, x, y, head.bias))
                losses.append(loss.item())
                backward(loss)
                if last := micro_batch == loop.MICRO_BATCHES - 1:
                    summed.flush()
                step(last)
    return losses


def main(folder, number, address):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group(
        "gloo", f"file://{folder}/store", timeout, world_size=2, rank=int(number)
    )
    deepspeed.comm.torch.build_shm_op = lambda: None  # It would compile for a minute.
    results = {}
    try:
        for name, wrapper in WRAPPERS.items():
            for route, client in (("engine", lossd.Engine()), ("server", lossd.Client(address))):
                rank.watch()
                try:
                    results[name, route] = train(*wrapper, client)
                except lossd.InvalidArgument as error:
                    results[name, route] = str(error)
    finally:
        torch.save(results, Path(folder) / f"{number}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
