"""Bare gRPC streams: the least time in which each language can move that many bytes."""

import contextlib
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc

from bench.timing import Bench
from lossd.v1 import accumulator_pb2, head_pb2, tensor_pb2

MIB = 1 << 20


@contextlib.contextmanager
def server() -> Iterator[str]:
    command = ["lossd-bench-wire", "--role=bare_server"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as bare:
        assert bare.stdout is not None
        yield bare.stdout.readline().strip()


def _python_ms(
    bench: Bench, address: str, connections: int, up: int, down: int, cached: bool
) -> float:
    """With threads and ready-made messages, and without parsing what comes back."""
    message = head_pb2.PutHeadRequest(weight=b"x" * MIB)
    upload = [message.SerializeToString() for _ in range(1 if cached else up)] * (
        up if cached else 1
    )

    def send(channel: grpc.Channel, index: int) -> None:
        channel.stream_unary("/lossd.v1.LossService/PutHead")(iter(upload[index::connections]))

    def receive(channel: grpc.Channel, index: int) -> None:
        count = (down + index) // connections
        request = accumulator_pb2.ReadAccumulatorRequest(rows=tensor_pb2.RowRange(end=count))
        read = channel.unary_stream("/lossd.v1.LossService/ReadAccumulator")
        for _ in read(request.SerializeToString()):
            pass

    with contextlib.ExitStack() as stack:
        options = [("grpc.use_local_subchannel_pool", 1)]
        channels = [
            stack.enter_context(grpc.insecure_channel(address, options)) for _ in range(connections)
        ]
        threads = stack.enter_context(ThreadPoolExecutor(2 * connections))

        def exchange() -> None:
            moves = [
                threads.submit(move, channel, i)
                for i, channel in enumerate(channels)
                for move, total in ((send, up), (receive, down))
                if total
            ]
            for move in moves:
                move.result()

        return bench.median_ms(exchange)


def best_ms(
    bench: Bench, address: str, language: str, up_bytes: int, down_bytes: int, cached: bool = False
) -> float:
    """Both directions at once, in 1 MiB messages, over the best of two numbers of connections.

    `cached` sends one message again and again, so that nothing is read from main memory.
    """
    up, down = up_bytes // MIB, down_bytes // MIB
    if language == "Python":
        return min(_python_ms(bench, address, count, up, down, cached) for count in (2, 4))
    flags = {"role": "bare_client", "address": address, "up": up, "down": down, "cached": cached}
    times = (bench.run_program("lossd-bench-wire", connections=n, **flags)["ms"] for n in (4, 8))
    return float(min(times))
