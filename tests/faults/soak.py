"""32 clients against a server with room for 16 calls, which is killed twice on the way.

It fails on a wrong answer, on an operation that hangs, and on memory that grows. The server keeps
what it has freed, so its RSS rises until it has met its busiest moments. Memory is therefore
measured only after a warm-up, which on a slow machine makes the run longer than --seconds.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import json
import os
import random
import re
import statistics
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import torch

import lossd
from tests.e2e import teachers
from tests.e2e.harness import Server, wait_until_free
from tests.faults import raw
from tests.faults.requests import SMALL, WIDE
from tests.faults.workload import Trainer, Workload

CLIENTS = 32
RUNNING_CALLS, QUEUED_CALLS = 4, 12
KILLS = 2
STALL_SECONDS = 5  # At most.
MOST_GROWTH_MIB = 16
WARM_UP_ACTIONS = 600  # With the GPU's sizes, RSS levels off after about 500.


class Soak:
    def __init__(self, device, log_path):
        self.device, self.workload = device, Workload(device)
        self.server = Server(
            log_path,
            # With an arena for each thread, each would have a peak of its own to reach.
            environment=os.environ | {"MALLOC_ARENA_MAX": "1"},
            device=device,
            metrics_listen="127.0.0.1:0",
            call_memory=int((RUNNING_CALLS + 0.9) * self.workload.call_bytes),
            max_queued_calls=QUEUED_CALLS,
            teacher_cache=self.workload.cache_bytes,
            chunk_rows=self.workload.rows // 3,
            grace_period="10m",
        )
        self.over = threading.Event()
        self.counts = collections.Counter()
        self.worker, self.actions = None, 0

    def client(self):
        return lossd.Client(
            self.server.address, connections=2, timeout=raw.PATIENCE, connect_timeout=raw.PATIENCE
        )

    def train(self, number, ready):
        counts = collections.Counter()
        with self.client() as client:
            trainer = Trainer(client, self.workload, random.Random(number))
            ready.release()
            while not self.over.is_set():
                counts[trainer.act()] += 1
                self.actions += 1
        return counts

    def furnish(self, client):
        """Gives a new server what the trainers do not: the teacher, and heads for raw calls."""
        self.worker = teachers.Worker(client, "teacher", self.workload.teacher, timeout=None)
        with raw.connect(self.server.address) as channel:
            for batch in (SMALL, WIDE):
                batch.put(channel)

    def count_refusals(self):
        self.counts["refused_by_a_full_queue"] += self.server.log_path.read_text().count(
            "the queue is full"
        )

    def kill_and_restart(self, client):
        self.count_refusals()
        self.server.restart()
        self.counts["kills"] += 1
        self.worker.kill()
        self.furnish(client)

    def memory_mib(self):
        status = Path(f"/proc/{self.server.process.pid}/status").read_text()
        memory = {"rss": int(re.search(r"VmRSS:\s*(\d+)", status)[1]) / 1024}
        if self.device == "cuda":  # Of the whole GPU, since a container hides each process's.
            query = [
                "nvidia-smi",
                "--id=0",
                "--query-gpu=memory.used",
                "--format=csv,noheader,nounits",
            ]
            memory["device"] = float(subprocess.check_output(query))
        return memory

    def watch(self, seconds, trainers, actions=0):
        """Samples the queue and the memory, for that long and for that many actions at least.

        Raises at once what a trainer raises.

        Clients in one Python process are slower than the server. So for part of the time a stalled
        call takes most of its memory, until the queue has been full for a while. What is left may
        serve them all, so another waits for that memory, and no call may overtake it.
        """
        samples, end, last_action = [], time.monotonic() + seconds, self.actions + actions
        large = WIDE.header(rows=(RUNNING_CALLS * self.workload.call_bytes - 2**20) // 2500)

        def stall():
            return raw.Stream(channel, "Compute", large, timeout=STALL_SECONDS)

        def sample():
            for failed in concurrent.futures.wait(trainers, 0.05, "FIRST_EXCEPTION").done:
                failed.result()
            samples.append(self.memory_mib() | {"queue": raw.metric(self.server, "queued_calls")})
            return samples[-1]["queue"]

        with raw.connect(self.server.address) as channel:
            while time.monotonic() < end or self.actions < last_action:
                stalled = [stall(), stall()]
                while sample() < QUEUED_CALLS and not any(each.ended() for each in stalled):
                    pass
                sample()
                for each in stalled:
                    each.cancel()
                for _ in range(4):
                    sample()
        return samples

    def run(self, seconds, warm_up_actions=0):
        with (
            self.server,
            self.client() as client,
            concurrent.futures.ThreadPoolExecutor(CLIENTS) as threads,
            contextlib.ExitStack() as stack,
        ):
            stack.callback(self.over.set)
            self.furnish(client)
            ready = threading.Semaphore(0)
            trainers = [threads.submit(self.train, number, ready) for number in range(CLIENTS)]
            assert all(ready.acquire(timeout=raw.PATIENCE) for _ in trainers)
            for _ in range(KILLS):
                self.watch(seconds / 4 / KILLS, trainers)
                self.kill_and_restart(client)
            self.watch(seconds / 4, trainers, warm_up_actions)
            samples = self.watch(seconds / 2, trainers)
            self.over.set()
            for trainer in trainers:
                self.counts += trainer.result(3 * raw.PATIENCE)

            self.count_refusals()
            self.counts["teacher_tokens"] = int(raw.metric(self.server, "teacher_tokens_total"))
            wait_until_free(client, "calls", "open_calls", "host")
            raw.stop(self.server)
            self.worker.kill()
        return dict(self.counts) | summarize(samples)


def summarize(samples):
    """Memory is compared between the first and the last quarter of the samples."""
    queue, quarter = [sample.pop("queue") for sample in samples], len(samples) // 4
    summary = {"longest_queue": int(max(queue)), "mean_queue": round(statistics.mean(queue), 1)}
    for kind in samples[0]:
        parts = samples[:quarter], samples[-quarter:]
        summary[f"{kind}_mib"] = [round(statistics.median(s[kind] for s in p), 1) for p in parts]
    return summary


def check_load(report):
    assert report["longest_queue"] > 0, "no call ever queued"
    assert report["refused_by_a_full_queue"] > 0, "the queue was never full"
    for action in ("call", "by_name", "step", "bad_call", "cancelled_call"):
        assert report.get(action), f"no {action} was made"


def check_memory(report):
    for kind in ("rss_mib", "device_mib"):
        early, late = report.get(kind, (0, 0))
        assert late - early <= MOST_GROWTH_MIB, f"{kind} grew from {early} to {late}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seconds", type=float, default=120)
    flags = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        report = Soak(flags.device, Path(folder) / "log").run(flags.seconds, WARM_UP_ACTIONS)
    print(json.dumps(report, sort_keys=True))
    check_load(report)
    check_memory(report)


if __name__ == "__main__":
    main()
