"""One of two ranks. It runs every case, since starting costs more than they do."""

import contextlib
import datetime
import faulthandler
import importlib.util
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import lossd
from tests.e2e.harness import Server
from tests.trainers import launcher, loop, meters
from tests.trainers.loop import Case

LARGE = [
    Case("ddp", "weight", vocab=4011),
    Case("fsdp-root", "layer", vocab=4012),
    Case("fsdp-head", "layer", vocab=4013),
    Case("fsdp-after", "weight", tied=True, vocab=4015),
]
CASES = [
    *(
        Case(wrap, summed, tied, clip=tied)
        for wrap in ("ddp", "ddp-unused", "fsdp-root", "fsdp-head", "fsdp-after")
        for summed in (None, "layer")
        for tied in (False, True)
        if not (tied and wrap == "fsdp-head")  # FSDP2 wants a tied weight in one unit.
    ),
    Case("fsdp-root", "weight", clip=True),
    Case("fsdp-root", "layer", sums=True),
    Case("fsdp-head", sums=True),
    Case("fsdp-freed", tied=True),
    Case("fsdp-freed", "layer"),
    Case("fsdp-root", "layer", idles=True),
    Case("ddp", lora=True),
    Case("fsdp-head", lora=True),
    Case("fsdp-root", "layer", dtype=torch.bfloat16),
    Case("fsdp-after", dtype=torch.bfloat16),
    Case("ddp", "layer", servers=2),
    Case("fsdp-head", "layer", servers=2),
    Case("fsdp-root", tied=True, servers=2),
    Case("ddp", "layer", servers=2, restarts=True),
    *LARGE,
]
SHARING_A_RESTART = [
    Case(wrap, "layer", restarts=True) for wrap in ("ddp", "fsdp-freed", "fsdp-head")
]
IN_PROCESS = [case for case in CASES if case.servers == 1 and case not in LARGE]
TRL_STUDENTS = {"dpo": "scaled", "distillation": "tied"}


def watch():
    """Ends the rank, with its stacks in the log, if it hangs before the next call."""
    faulthandler.dump_traceback_later(180, exit=True)


def traffic(metrics_url, client):
    client.versions.settle()
    dist.barrier()
    counts = [meters.read(metrics_url, f"{way}_bytes_total") for way in ("received", "sent")]
    dist.barrier()
    return torch.tensor(counts, dtype=torch.float64)


def run_trl(results, folder, client):
    from tests.trainers import trl_runs

    for wrap, each in (("stock", None), ("ddp", client), ("fsdp2", client)):
        for name, student in TRL_STUDENTS.items():
            watch()
            with trl_runs.under_fsdp(2) if wrap == "fsdp2" else contextlib.nullcontext():
                results[f"{name}-{wrap}"] = trl_runs.train(
                    each, name, folder, student, by_name=True
                )


def main(folder, rank, metrics_url, address, device):
    folder, rank = Path(folder), int(rank)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=2, rank=rank)
    second = rank == 0 and Server(  # It ends with its stdin.
        folder / "second.log", environment=launcher.servers_environment(), device=device
    )
    addresses = [address, second and second.address]
    dist.broadcast_object_list(addresses)

    def restart():
        dist.barrier()
        if second:
            second.restart()
        dist.barrier()

    clients = {count: lossd.Client(",".join(addresses[:count])) for count in (1, 2)}
    results = {}
    try:
        for case in CASES:
            watch()
            client = clients[case.servers]
            before = traffic(metrics_url, client)
            results[str(case)] = loop.train(
                case, client, [rank], between=restart if case.restarts else lambda: None
            ) | {
                "traffic": traffic(metrics_url, client) - before,
                "server": client.server,
                "versions": sum(head.vocab == case.vocab for head in client.list_heads()),
            }
        for case in SHARING_A_RESTART:
            watch()
            results[str(case)] = loop.train(
                case, lossd.Client(addresses[1]), [rank], between=restart
            )
        for case in IN_PROCESS:
            watch()
            results[f"{case} in process"] = loop.train(case, lossd.Engine(), [rank])
        if importlib.util.find_spec("trl"):
            run_trl(results, folder, clients[1])
    finally:
        torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
