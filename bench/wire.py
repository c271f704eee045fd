"""lossd as a service, over loopback TCP, against bare streams and against staying in process."""

import dataclasses
import functools
import itertools
import json
import subprocess
import sys
import time
from typing import Any

import numpy as np
import torch

import lossd
import lossd.torch
from bench import bare, losses, peers, tenant
from bench.timing import Bench
from bench.workloads import WORKLOADS, Tensors

Figures = dict[str, Any]

CLIENT_PROCESSES = 8
MICRO_BATCHES = 8


def _record(report: Figures, name: str, **figures: float) -> None:
    report[name] = figures
    print(f"  {name:34}", ", ".join(f"{key} {v:.4g}" for key, v in figures.items()), flush=True)


def _python_transfers(bench: Bench, address: str, flags: Figures) -> dict[str, float]:
    with lossd.Client(address) as client:
        accumulator = client.accumulator()
        arguments = tenant.load(flags, client)
        call = functools.partial(client.compute, lossd.JSD(), accumulator=accumulator, **arguments)
        values = np.fromfile(flags["folder"] / "weight.bin", arguments["hidden"].dtype)
        weight = values.reshape(flags["vocab"], -1)
        figures = {
            "call_ms": bench.median_ms(call),
            "read_ms": bench.median_ms(accumulator.read, prepare=call),
            "put_ms": bench.median_ms(
                lambda: client.put_head("python", weight), lambda: client.drop_head("python")
            ),
        }
        client.drop_head("python")
        return figures


def transfers(bench: Bench, address: str, report: Figures) -> float:
    """Workload A from host memory, and its head up and down. Returns the engine's time."""
    tensors = Tensors(WORKLOADS["A"], bench.device)
    assert tensors.teacher is not None
    flags = tensors.save(bench.folder)
    engine_ms = bench.median_ms(functools.partial(peers.step, tensors, losses.on_engine(tensors)))
    down, head = tensors.hidden.nbytes, tensors.weight.nbytes
    up = down + tensors.teacher[0].nbytes
    with bare.server() as bare_address:
        of_languages = {
            "C++": bench.run_program("lossd-bench-wire", role="client", address=address, **flags),
            "Python": _python_transfers(bench, address, flags),
        }
        for name, key, sizes in (
            ("A", "call_ms", (up, down)),
            ("head up", "put_ms", (head, 0)),
            ("gradient down", "read_ms", (0, head)),
        ):
            against = {"bare_ms": bare.best_ms(bench, bare_address, *sizes)}
            if name == "A":
                against["engine_ms"] = engine_ms
            for language, ours in of_languages.items():
                ratio = ours[key] / max(against.values())
                _record(report, f"{name}, {language}", ms=ours[key], **against, ratio=ratio)
    return engine_ms


def sharing(bench: Bench, address: str, engine_ms: float, report: Figures) -> None:
    """Several processes send workload C and add to one accumulator, as a job's ranks would."""
    workload = WORKLOADS["C"]
    flags = json.dumps(Tensors(workload, bench.device).save(bench.folder), default=str)
    command = [sys.executable, "-m", "bench.tenant", address, flags]
    clients = [
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        for _ in range(CLIENT_PROCESSES)
    ]
    for client in clients:
        assert client.stdout is not None and client.stdout.readline() == "ready\n"
    begin, length = time.time() + bench.seconds, 2.5 * bench.seconds
    for client in clients:
        print(json.dumps([begin, begin + length]), file=client.stdin, flush=True)
    latencies = [each for client in clients for each in json.loads(client.communicate()[0])]
    with lossd.Client(address) as janitor:
        janitor.accumulator("shared").discard()
        janitor.drop_head("numpy")
    rate = len(latencies) * workload.rows / length
    p50, p99 = np.percentile(latencies, [50, 99]) * 1000
    share = rate / (WORKLOADS["A"].rows / engine_ms * 1000)
    name = f"C, {CLIENT_PROCESSES} processes"
    _record(report, name, rows_per_s=rate, of_engine_on_a=share, p50_ms=p50, p99_ms=p99)


def frozen(bench: Bench, address: str, report: Figures) -> None:
    """Frozen heads through lossd.torch on CUDA tensors, with both weights given as tensors."""
    for name in ("A", "small"):
        torch.compiler.reset()
        tensors = Tensors(dataclasses.replace(WORKLOADS[name], frozen=True), bench.device)

        def ms_of(loss: peers.Loss, tensors: Tensors = tensors) -> float:
            return bench.median_ms(functools.partial(peers.step, tensors, loss))

        against = {"engine_ms": ms_of(losses.on_engine(tensors))}
        if name == "small" and bench.peers:
            compiled = (it for peer, it in peers.pytorch(tensors).items() if "compile" in peer)
            against = {"compiled_ms": min(map(ms_of, compiled))}
        assert tensors.teacher is not None
        with lossd.Client(address) as client:
            arguments = (tensors.hidden, tensors.weight, *tensors.teacher, tensors.labels)
            ms = ms_of(functools.partial(lossd.torch.FusedLinearJSD(client=client), *arguments))
            for head in client.list_heads():
                client.drop_head(head.name)
        _record(report, f"{name}, frozen head", ms=ms, **against, ratio=ms / max(against.values()))


def training(bench: Bench, address: str, report: Figures) -> None:
    """Workload B through lossd.torch on CUDA tensors: one micro-batch, and whole steps."""
    torch.compiler.reset()
    tensors = Tensors(WORKLOADS["B"], bench.device)
    assert tensors.teacher is not None
    arguments = (tensors.hidden, tensors.weight, *tensors.teacher, tensors.labels)
    in_process = {}
    if bench.peers and (ligers := peers.liger(tensors)):
        steps = (functools.partial(peers.step, tensors, loss) for loss in ligers.values())
        in_process["liger_ms"] = min(bench.median_ms(step) for step in steps)

    def record(name: str, ms: float, micro_batches: int) -> None:
        against = {key: value * micro_batches for key, value in in_process.items()}
        ratio = {"ratio": ms / against["liger_ms"]} if against else {}
        _record(report, name, ms=ms, **against, **ratio)

    with lossd.Client(address) as client, lossd.torch.HeadAccumulator(tensors.weight) as summed:
        module = lossd.torch.FusedLinearJSD(client=client)

        def micro_batch() -> None:
            tensors.hidden.grad = None
            module(*arguments).backward()

        def optimizer_step(micro_batches: int) -> None:
            for _ in range(micro_batches):
                micro_batch()
            summed.flush()
            if tensors.weight.requires_grad:
                tensors.weight.grad = None
                tensors.weight.data[0, 0] += 1  # So the next step uploads it again.

        def end_step_when_due() -> None:
            if next(count) % MICRO_BATCHES == 0:
                summed.discard()
                micro_batch()  # The first of a step also makes its sum.

        count = itertools.count()
        optimizer_step(MICRO_BATCHES + 1)  # PyTorch pins the memory that a step's rows are kept in.
        record("B, lossd.torch", bench.median_ms(micro_batch, end_step_when_due), 1)
        summed.discard()
        for kind in ("trainable", "frozen"):
            tensors.weight.requires_grad_(kind == "trainable")
            ms = bench.median_ms(functools.partial(optimizer_step, MICRO_BATCHES))
            record(f"step of {MICRO_BATCHES} B, {kind} head", ms, MICRO_BATCHES)


def measure(bench: Bench, report: Figures) -> None:
    print(
        "The wire; ratio is lossd's time over the largest of the others",
        flush=True,
    )
    with lossd.local_server(device="cuda") as address:
        frozen(bench, address, report)
        training(bench, address, report)
        torch.cuda.empty_cache()
        sharing(bench, address, transfers(bench, address, report), report)
