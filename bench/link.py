"""Distils over a link of limited rate by each route, and prints lossd doctor's advice beside it.

A CPU server with its teachers' workers, and a trainer, each get one core and a network namespace.
It needs root and iproute2.
"""

import argparse
import contextlib
import multiprocessing.connection
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

SERVER_HOST, _TRAINER_HOST = "10.0.0.1", "10.0.0.2"  # Only the two namespaces have these.
_DEVICE = "wire"


class Backbone(NamedTuple):
    hidden: int
    intermediate: int
    layers: int


class Workload(NamedTuple):
    vocab: int
    student: Backbone
    teacher: Backbone
    micro_batches: int
    tokens: int
    """In a micro-batch."""


WORKLOADS = {
    "wide-teacher": Workload(1024, Backbone(64, 256, 2), Backbone(1024, 1024, 1), 2, 2048),
    "large-head": Workload(16384, Backbone(256, 1024, 2), Backbone(512, 2048, 8), 2, 256),
}


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)


class Link(NamedTuple):
    """Two network namespaces, joined by a veth pair."""

    server: str
    trainer: str

    def limit(self, megabits: int) -> None:
        """Each way. The burst is 2 ms of traffic, but no less than one offloaded segment."""
        bucket = f"rate {megabits}mbit burst {max(250 * megabits, 80_000)} latency 100ms"
        for namespace in self:
            _run(f"tc -n {namespace} qdisc replace dev {_DEVICE} root tbf {bucket}")


@contextlib.contextmanager
def _temporary_link() -> Iterator[Link]:
    link = Link(*(f"lossd-{end}-{os.getpid()}" for end in Link._fields))
    with contextlib.ExitStack() as stack:
        for namespace in link:
            _run(f"ip netns add {namespace}")
            stack.callback(_run, f"ip netns delete {namespace}")
        peer = f"peer name {_DEVICE} netns {link.trainer}"
        _run(f"ip -n {link.server} link add name {_DEVICE} type veth {peer}")
        for namespace, host in zip(link, (SERVER_HOST, _TRAINER_HOST), strict=True):
            _run(f"ip -n {namespace} address add {host}/30 dev {_DEVICE}")
            for device in ("lo", _DEVICE):
                _run(f"ip -n {namespace} link set dev {device} up")
        yield link


def _play(role: str, namespace: str, core: int, *arguments: Any) -> None:
    with open(f"/run/netns/{namespace}") as handle:
        os.setns(handle, os.CLONE_NEWNET)
    os.sched_setaffinity(0, {core})
    os.environ["OMP_NUM_THREADS"] = "1"
    from bench import link_roles  # Only now, so that its libraries' threads inherit all three.

    getattr(link_roles, role)(*arguments)


@contextlib.contextmanager
def _process(role: str, namespace: str, core: int, *arguments: Any) -> Iterator[BaseProcess]:
    context = multiprocessing.get_context("spawn")
    child = context.Process(target=_play, args=(role, namespace, core, *arguments))
    child.start()
    try:
        yield child
    finally:
        child.kill()
        child.join()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.link", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--megabits", type=int, nargs="+", default=[2000, 400, 100], help="a second, each way"
    )
    parser.add_argument("--steps", type=int, default=4, help="optimizer steps for each figure")
    args = parser.parse_args()
    if min(args.steps, *args.megabits) < 1:
        parser.error("--steps and --megabits must be above 0")
    if os.geteuid() != 0 or not (shutil.which("ip") and shutil.which("tc")):
        sys.exit("this needs root, and iproute2's ip and tc")
    if len(cores := sorted(os.sched_getaffinity(0))) < 2:
        sys.exit("this needs two cores")
    for number in (signal.SIGTERM, signal.SIGHUP):  # So that the namespaces are removed.
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with (
        _temporary_link() as link,
        _process("serve", link.server, cores[0], args) as server,
        _process("train", link.trainer, cores[-1], args, link) as trainer,
    ):
        multiprocessing.connection.wait([server.sentinel, trainer.sentinel])
        if not server.is_alive():
            sys.exit("the server has failed")
        trainer.join()
        sys.exit(trainer.exitcode)


if __name__ == "__main__":
    main()
