"""What one tenant's lone client keeps of its rate and its cached states, beside a greedy tenant.

Both distil from teachers by name. The lone client repeats a few batches. The greedy tenant's
clients never repeat one, so they also flood the cache and their teacher's queue.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path

import ml_dtypes
import numpy as np

import lossd
from lossd._base.threads import spawn
from lossd._base.transfers import outgoing
from lossd.v1 import teacher_pb2

TOKENS = {name: f"{name}-0123456789abcdef" for name in ("lone", "greedy")}
SIZES = {
    "cpu": {"rows": 512, "vocab": 8192, "hidden": 256, "seconds": 8.0},
    "cuda": {"rows": 1024, "vocab": 131072, "hidden": 2048, "seconds": 3.0},
}
OWN_BATCHES = 4
BATCHES_IN_CACHE = 64


def connect(address: str, tenant: str, connections: int = 8) -> lossd.Client:
    credentials = lossd.Credentials(token=TOKENS[tenant])
    return lossd.Client(address, credentials=credentials, connections=connections)


class Tenant:
    """A head, and a teacher whose worker takes no time."""

    def __init__(self, address: str, name: str, args: argparse.Namespace) -> None:
        self.client, self.sequences_run = connect(address, name), 0
        self._args = args
        dtype = ml_dtypes.bfloat16 if args.device == "cuda" else np.float32
        noise = np.random.default_rng(0).standard_normal((args.rows, args.hidden), np.float32)
        self._rows = noise.astype(dtype)
        weight = np.resize((noise * args.hidden**-0.5).astype(dtype), (args.vocab, args.hidden))
        self._head = self.client.put_head("head", weight)
        spec = teacher_pb2.TeacherSpec(name="t", version=bytes(16), head=self._head.info.ref())
        self._session = self.client.native.teach(spec.SerializeToString())
        self._teacher = self.client.teacher("t", None)
        spawn(self._teach)

    def _teach(self) -> None:
        while True:
            self._session.pull(self._args.rows)
            for sequence in teacher_pb2.Work.FromString(self._session.receive()).sequences:
                self.sequences_run += 1
                self._session.send_states(list(sequence.token_ids), outgoing(self._rows))

    def call(self, client: lossd.Client, batch: int) -> None:
        ids = np.resize(divmod(batch, self._args.vocab), self._args.rows)
        states = self._teacher(ids, prefetch=False)
        client.compute(lossd.JSD(), hidden=self._rows, head=self._head, teacher_hidden=states)


def flood(address: str, args: argparse.Namespace, parent: Connection) -> None:
    """Calls between the parent's two messages, and then tells it when each call ended."""
    tenant, batches, stop = Tenant(address, "greedy", args), itertools.count(), threading.Event()
    ended: list[float] = []

    def work() -> None:
        with connect(address, "greedy", connections=1) as client:
            while not stop.is_set():
                tenant.call(client, next(batches))
                ended.append(time.time())

    parent.send("ready")
    parent.recv()
    with ThreadPoolExecutor(args.clients) as threads:
        workers = [threads.submit(work) for _ in range(args.clients)]
        while len(ended) < BATCHES_IN_CACHE and not any(each.done() for each in workers):
            time.sleep(0.01)
        parent.send("the cache is full")
        parent.recv()
        stop.set()
    for each in workers:
        each.result()
    parent.send(ended)


def rate(call: Callable[[int], None], seconds: float) -> float:
    start, calls = time.time(), 0
    while time.time() < start + seconds:
        call(calls % OWN_BATCHES)
        calls += 1
    return calls / (time.time() - start)


@contextlib.contextmanager
def server(args: argparse.Namespace) -> Iterator[str]:
    batch_bytes = args.rows * args.hidden * (2 if args.device == "cuda" else 4)
    tenants = {"tenants": {name: {"tokens": [token]} for name, token in TOKENS.items()}}
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "tenants.json")).write_text(json.dumps(tenants))
        flags = {"tenants_file": file, "teacher_cache": BATCHES_IN_CACHE * batch_bytes}
        with lossd.local_server(device=args.device, **flags) as address:
            yield address


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.shares", description=__doc__)
    parser.add_argument("--device", choices=SIZES, default="cuda")
    parser.add_argument("--clients", type=int, default=32, help="of the greedy tenant")
    for name in ("rows", "vocab", "hidden"):
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--seconds", type=float, help="of timing beside it, and in all without it")
    parser.set_defaults(**SIZES[parser.parse_args().device])
    args = parser.parse_args()

    spawning = multiprocessing.get_context("spawn")
    greedy, its_end = spawning.Pipe()
    with server(args) as address:
        spawning.Process(target=flood, args=(address, args, its_end), daemon=True).start()
        its_end.close()
        lone = Tenant(address, "lone", args)

        def call(batch: int) -> None:
            lone.call(lone.client, batch)

        for batch in range(OWN_BATCHES):
            call(batch)
        greedy.recv()
        before = rate(call, args.seconds / 2)
        greedy.send("begin")
        greedy.recv()
        begin, beside = time.time(), rate(call, args.seconds)
        end = time.time()
        greedy.send("stop")
        others = sum(begin <= at < end for at in greedy.recv()) / (end - begin)
        alone = (before + rate(call, args.seconds / 2)) / 2
        print(lone.client.server_info().device)
    print(f"alone: {alone:.1f} calls/s")
    print(f"beside {args.clients} clients: {beside:.1f} calls/s, {beside / alone:.0%} of that")
    print(f"those {args.clients} together: {others:.1f} calls/s")
    print(f"its cached sequences that were run again: {lone.sequences_run - OWN_BATCHES}")


if __name__ == "__main__":
    main()
