"""Bare gRPC streams: the least time in which C++ can move that many bytes."""

import contextlib
import subprocess
from collections.abc import Iterator

from bench.timing import Bench

MIB = 1 << 20


@contextlib.contextmanager
def server() -> Iterator[str]:
    command = ["lossd-bench-wire", "--role=bare_server"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as bare:
        assert bare.stdout is not None
        yield bare.stdout.readline().strip()


def best_ms(bench: Bench, address: str, up_bytes: int, down_bytes: int) -> float:
    """Both directions at once, in 1 MiB messages, over the best of two numbers of connections."""
    up, down = up_bytes // MIB, down_bytes // MIB
    flags = {"role": "bare_client", "address": address, "up": up, "down": down}
    times = (bench.run_program("lossd-bench-wire", connections=n, **flags)["ms"] for n in (4, 8))
    return float(min(times))
