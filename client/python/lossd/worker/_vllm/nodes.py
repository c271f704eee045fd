"""Keeps the other nodes of a model in step with the first, which may load it twice."""

import contextlib
import datetime
import multiprocessing
import time
from typing import Any

import torch.distributed as dist
from vllm.v1.executor.multiproc_executor import MultiprocExecutor

from lossd.errors import Unavailable
from lossd.worker._vllm.launch import Launch, exit_with_parent, kill_with_children

_TO_MEET = datetime.timedelta(hours=2)  # The first node may be downloading the model.
_BETWEEN_LOOKS_SECONDS = 0.5
GENERATE, POOL = "generate", "pool"


def _store(args: Any) -> Any:
    """On the port after vLLM's own."""
    return dist.TCPStore(  # type: ignore[attr-defined]
        args.master_addr,
        args.master_port + 1,
        is_master=args.node_rank == 0,
        timeout=_TO_MEET,
        wait_for_workers=False,
    )


def arguments(launch: Launch, stage: str) -> Any:
    args = launch.to_pool() if stage == POOL else launch.to_generate()
    if stage == GENERATE and args.nnodes > 1:
        args.master_port += 2  # Or a quick node might join the load that is ending.
    return args


class FirstNode:
    """The others serve for as long as this exists."""

    def __init__(self, args: Any) -> None:
        self._store = _store(args) if args.nnodes > 1 else None

    def begin(self, stage: str) -> None:
        if self._store is not None:
            self._store.set("stage", stage)


def _work(launch: Launch, stage: str) -> None:
    """As `vllm serve --headless` does."""
    exit_with_parent()
    config = arguments(launch, stage).create_engine_config(headless=True)
    MultiprocExecutor(config, monitor_workers=False).start_worker_monitor(inline=True)


def follow(launch: Launch) -> None:
    """Runs this node's part of the model, until the first node has gone."""
    store = _store(launch.to_generate())
    stage = store.get("stage").decode()
    with contextlib.suppress(dist.DistError):
        while True:
            process = multiprocessing.get_context("spawn").Process(
                None, _work, args=(launch, stage)
            )
            process.start()
            try:
                stage = _next_stage(store, stage, process)
            finally:
                if process.is_alive():
                    kill_with_children(process.pid)
                process.join()


def _next_stage(store: Any, stage: str, process: Any) -> str:
    while (now := str(store.get("stage").decode())) == stage:
        if process.exitcode is not None and stage == POOL:
            raise Unavailable("vLLM has ended on this node")
        time.sleep(_BETWEEN_LOOKS_SECONDS)
    return now
