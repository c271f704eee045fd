"""The two processes of bench.link. Every route runs the same loop, in float32."""

import argparse
import contextlib
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor
from tqdm import tqdm

import lossd
import lossd.torch
from bench.link import SERVER_HOST, WORKLOADS, Backbone, Link, Workload
from lossd.cli._estimate import Route, Shapes, estimate, fastest
from lossd.cli._speed import measure_rates
from lossd.worker import Worker

_ADDRESS = f"{SERVER_HOST}:50551"
_LENGTH = 64
# A head's gradient is read ahead only from the second step on.
_WARM_UP_STEPS = 2

Teach = Callable[[Tensor], Iterable[Any]]
"""From a step's tokens to each micro-batch's teacher states. It is called a step ahead."""


def _random_model(vocab: int, backbone: Backbone) -> Any:
    config = transformers.LlamaConfig(
        vocab_size=vocab,
        hidden_size=backbone.hidden,
        intermediate_size=backbone.intermediate,
        num_hidden_layers=backbone.layers,
        num_attention_heads=backbone.hidden // 64,
        use_cache=False,
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def serve(args: argparse.Namespace) -> None:
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which a killed process would leak.
    flags = {"device": "cpu", "teacher_cache": "2GiB", "allow_unauthenticated": True}
    with lossd.local_server(listen=_ADDRESS, **flags), contextlib.ExitStack() as workers:
        for name in args.workloads:
            model = _random_model(WORKLOADS[name].vocab, WORKLOADS[name].teacher)
            workers.enter_context(Worker(name, model, None, address=_ADDRESS, private=True))
        signal.pause()


def _distil(workload: Workload, data: Tensor, teach: Teach, **route: Any) -> tuple[float, float]:
    """Tokens a second, and the last loss.

    The last step is not timed, so that every timed one has the next one's states on their way.
    """
    student = _random_model(workload.vocab, workload.student)
    weight = student.lm_head.weight
    optimizer = torch.optim.AdamW(student.parameters(), lr=1e-4, fused=True)
    starts, ahead = [], teach(data[0])
    with lossd.torch.HeadAccumulator(weight) as accumulator:
        for number, step in enumerate(data, 1):
            starts.append(time.perf_counter())
            of_step, ahead = ahead, teach(data[number]) if number < len(data) else ()
            for tokens, states in zip(step, of_step, strict=True):
                hidden = student.model(input_ids=tokens).last_hidden_state
                loss = lossd.torch.fused_loss(
                    lossd.JSD(), hidden, weight, teacher_hidden=states, **route
                ).loss
                (loss / len(step)).backward()
            accumulator.flush()
            optimizer.step()
            optimizer.zero_grad()
    return data[_WARM_UP_STEPS:-1].numel() / (starts[-1] - starts[_WARM_UP_STEPS]), loss.item()


def _by_name(name: str, data: Tensor, on_engine: bool) -> tuple[float, float]:
    with lossd.Client(_ADDRESS) as client:
        teacher = (
            lossd.Engine().teacher(name, None, server=client)
            if on_engine
            else client.teacher(name, None)
        )
        return _distil(WORKLOADS[name], data, lambda step: [teacher(tokens) for tokens in step])


def _in_trainer(workload: Workload, data: Tensor) -> tuple[float, float]:
    teacher = _random_model(workload.vocab, workload.teacher).eval().requires_grad_(False)

    def teach(step: Tensor) -> Iterator[Tensor]:
        return (teacher.model(input_ids=tokens).last_hidden_state for tokens in step)

    weight = teacher.lm_head.weight
    return _distil(workload, data, teach, teacher_weight=weight, client=lossd.Engine())


def _shapes(workload: Workload) -> Shapes:
    """As one would give them to lossd doctor."""
    student, teacher = (
        it.layers * it.hidden * (4 * it.hidden + 3 * it.intermediate)
        for it in (workload.student, workload.teacher)
    )
    return Shapes(
        tokens=workload.tokens,
        micro_batches=workload.micro_batches,
        vocab=workload.vocab,
        hidden=workload.student.hidden,
        teacher_hidden=workload.teacher.hidden,
        dtype="float32",
        trainable_head=True,
        student_parameters=student,
        teacher_parameters=teacher,
    )


def _compare(name: str, megabits: int, steps: int, seed: int) -> None:
    """Prints one row. The seed must be new to the server's cache."""
    workload = WORKLOADS[name]
    shapes = _shapes(workload)
    with lossd.Client(_ADDRESS) as client:
        rates = measure_rates(client, shapes)
    estimates = estimate(shapes, rates, rates.flops_per_second)

    size = (_WARM_UP_STEPS + steps + 1, shapes.micro_batches, shapes.tokens // _LENGTH, _LENGTH)
    data = torch.randint(shapes.vocab, size, generator=torch.Generator().manual_seed(seed))
    cold = _by_name(name, data, on_engine=True)
    results = {
        Route.ENGINE: _by_name(name, data, on_engine=True),
        Route.SERVER: _by_name(name, data, on_engine=False),
        Route.TRAINER: _in_trainer(workload, data),
    }
    if any(abs(loss / cold[1] - 1) > 1e-3 for _, loss in results.values()):
        sys.exit(f"the routes do not end with the same loss: {cold}, {results}")

    row = f"{name:14}{megabits:7}{cold[0]:14,.0f}"
    for route, (measured, _) in results.items():
        estimated = data[0].numel() / sum(estimates[route].values())
        row += f"{f'{measured:,.0f} ({estimated:,.0f})':>18}"
    advised = " or ".join(route.name.lower() for route in fastest(estimates))
    up, down = (8e-6 * rate for rate in (rates.up_bytes_per_second, rates.down_bytes_per_second))
    found = f"{up:.0f} up, {down:.0f} down, {rates.flops_per_second / 1e9:.0f} GFLOP/s"
    print(f"{row}  {advised} ({found})", flush=True)


def train(args: argparse.Namespace, link: Link) -> None:
    with lossd.Client(_ADDRESS, connect_timeout=120) as client:
        for name in args.workloads:
            client.teacher(name, None, wait=120)
        print(client.server_info().device)
    print("Tokens a second, with doctor's estimate in brackets:")
    routes = f"{'engine, cold':>14}{'engine':>18}{'server':>18}{'trainer':>18}"
    print(f"{'':14}{'Mbit/s':>7}{routes}  doctor advises (from)", flush=True)
    for name in args.workloads:
        for seed, megabits in enumerate(args.megabits):
            link.limit(megabits)
            _compare(name, megabits, args.steps, seed)
