"""ComputeDistribution with a stock gRPC client, and under the server's limits."""

import contextlib
import itertools
import math
import queue
import signal
import urllib.request

import grpc
import numpy as np
import pytest

import lossd
from lossd import distribution
from lossd._base.threads import spawn
from lossd.v1 import distribution_pb2, tensor_pb2
from tests.e2e.harness import Proxy, Server, eventually, wait_until_free

Request = distribution_pb2.ComputeDistributionRequest
FLOAT32 = tensor_pb2.D_TYPE_FLOAT32


def header(total_rows=4, vocab=5, **fields):
    spec = {"dtype": FLOAT32, "shape": [total_rows, vocab]}
    usual = {"objective": {"tvd": {}}, "student": spec, "teacher": spec, "block_rows": 2}
    return Request(header=usual | {"grad_dtype": FLOAT32} | fields)


def block(rows=2, vocab=5):
    """Whose TVD is vocab / 2 in each row."""
    ones = np.ones((rows, vocab), np.float32)
    return Request(block={"student": ones.tobytes(), "teacher": (0 * ones).tobytes()})


@contextlib.contextmanager
def stream(address, requests):
    with grpc.insecure_channel(address) as channel:
        yield channel.stream_stream(
            "/lossd.v1.LossService/ComputeDistribution",
            Request.SerializeToString,
            distribution_pb2.ComputeDistributionResponse.FromString,
        )(iter(requests), timeout=60)


@contextlib.contextmanager
def half_sent(address, vocab=5):
    """A call that has had its first block scored, and the queue of its further requests."""
    more = queue.SimpleQueue()
    requests = itertools.chain([header(vocab=vocab), block(vocab=vocab)], iter(more.get, None))
    with stream(address, requests) as responses:
        next(responses)
        yield responses, more
        more.put(None)


def tvd(client, rows=4, vocab=5):
    ones = np.ones((rows, vocab), np.float32)
    return client.compute_distribution(distribution.TVD(), ones, 0 * ones)


@pytest.fixture
def start(backend, tmp_path):
    with contextlib.ExitStack() as stack:

        def start(**flags):
            server = stack.enter_context(Server(tmp_path / "server.log", **backend, **flags))
            return server, stack.enter_context(lossd.Client(server.address, timeout=60))

        yield start


def test_a_batch_far_past_the_servers_memory_passes_through_stock_message_limits(start):
    server, client = start(call_memory="16MiB")
    rows, vocab = 12, 1 << 20
    requests = [header(rows, vocab, block_rows=1), *[block(1, vocab)] * rows]
    received = 0
    with stream(server.address, requests) as responses:
        for response in responses:
            assert (np.frombuffer(response.grad, np.float32) == np.float32(0.5 / rows)).all()
            received += len(response.grad)
    assert (received, response.summary.loss) == (rows * vocab * 4, pytest.approx(vocab / 2))
    wait_until_free(client, "calls", "host")


def test_a_range_gives_its_share_of_the_batchs_mean_and_skips_ignored_rows(client):
    labels = np.array([0, 7, 0, 7, 0, 0], np.int64).tobytes()
    first = header(6, labels=labels, ignore_index=7, rows={"begin": 2, "end": 5})
    with stream(client.address, [first, block(1), block(2)]) as responses:
        *results, last = responses
    grad = np.frombuffer(b"".join(result.grad for result in results), np.float32)
    losses = np.frombuffer(b"".join(result.series.data for result in results), np.float32)
    assert grad.tolist() == [1 / 8] * 5 + [0] * 5 + [1 / 8] * 5
    assert losses.tolist() == [2.5, 0, 2.5]
    assert (last.summary.loss, last.summary.live_rows) == (5 / 4, 2)


def cross_entropy(*labels):
    given = {"objective": {"cross_entropy": {}}, "labels": np.array(labels, np.int64).tobytes()}
    return header(teacher=None, **given)


@pytest.mark.parametrize(
    ("requests", "message"),
    [
        ([], "before its header"),
        ([block()], "one header, and then only blocks"),
        ([header(), header()], "one header, and then only blocks"),
        ([header(), block()], "the input ended at row 2"),
        ([header(), block(), block(), block()], "follows the call's last row"),
        ([header(), block(3)], "60 bytes of the student, but must have 1 to 2 rows of 20 bytes"),
        ([header(), block(1, 6)], "24 bytes of the student"),
        ([header(), Request(block={"student": bytes(20)})], "0 bytes of the teacher"),
        ([header(objective={})], "objective is not set"),
        ([header(-1)], "student has shape [-1, 5]"),
        ([header(vocab=0)], "student has shape [4, 0]"),
        ([header(vocab=2**62)], "past the limit"),
        ([header(teacher={"dtype": FLOAT32, "shape": [4, 6]})], "teacher has shape [4, 6]"),
        ([header(block_rows=0)], "block_rows is 0"),
        ([header(vocab=1 << 20)], "block_rows is 2, but must be in [1, 1]"),
        ([header(rows={"begin": 3, "end": 5})], "rows is [3, 5)"),
        ([header(labels=bytes(31))], "labels has 31 bytes"),
        ([header(labels=bytes(24))], "labels has shape [3]"),
        ([header(grad_dtype=tensor_pb2.D_TYPE_INT64)], "the gradient"),
        ([header(piece_bytes=1)], "piece_bytes is 1"),
        ([header(denominators={"tokens": math.nan})], "the denominator for tokens is nan"),
        ([cross_entropy(0, -100, 5, 0)], "labels has 5 in row 2"),
    ],
)
def test_a_bad_stream_gets_a_named_error_and_keeps_no_memory(client, requests, message):
    with stream(client.address, requests) as responses, pytest.raises(grpc.RpcError) as failure:
        list(responses)
    past_limit = "limit" in message
    assert failure.value.code().name == ("RESOURCE_EXHAUSTED" if past_limit else "INVALID_ARGUMENT")
    assert message in failure.value.details()
    wait_until_free(client, "calls")


def test_a_call_queues_for_memory_and_one_that_can_never_fit_is_refused(start):
    server, client = start(call_memory="1MiB", metrics_listen="127.0.0.1:0")
    with pytest.raises(lossd.ResourceExhausted, match="call_memory"):
        tvd(client, 1, 100_000)
    with half_sent(server.address, 30_000) as (responses, _):
        waiting = spawn(tvd, client, 2, 30_000)
        eventually(lambda: "\nlossd_queued_calls 1" in metrics(server), "the second call queues")
        responses.cancel()
        assert waiting.result().loss == 15_000


def test_a_stalled_client_loses_its_call_and_its_memory(start):
    server, client = start(idle_timeout="300ms")
    with half_sent(server.address) as (responses, _), pytest.raises(grpc.RpcError) as failure:
        list(responses)
    assert "gave up waiting for the client to send" in failure.value.details()
    wait_until_free(client, "calls", "host")


def test_a_draining_server_finishes_its_call_and_takes_no_other(start):
    server, _ = start(grace_period="1m")
    with half_sent(server.address) as (responses, more):
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: "draining" in server.log_path.read_text(), "it drains")
        with (
            lossd.Client(server.address, timeout=1) as newcomer,
            pytest.raises(lossd.Unavailable, match="shutting down"),
        ):
            tvd(newcomer)
        more.put(block())
        more.put(None)
        assert list(responses)[-1].summary.loss == 2.5
    assert server.process.wait(60) == 0


def test_it_needs_a_token_where_the_server_does(start, tmp_path):
    (tmp_path / "tenants").write_text("tenants: {alice: {tokens: [a-token-for-this-test]}}")
    server, client = start(tenants_file=tmp_path / "tenants")
    with pytest.raises(lossd.Unauthenticated):
        tvd(client)
    credentials = lossd.Credentials(token="a-token-for-this-test")
    with lossd.Client(server.address, credentials=credentials) as alice:
        assert tvd(alice).loss == 2.5


def metrics(server):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return direct.open(server.metrics_url()).read().decode()


def test_metrics_count_its_calls_rows_and_bytes(start):
    server, client = start(metrics_listen="127.0.0.1:0")
    tvd(client)
    page = metrics(server).splitlines()
    assert 'lossd_calls_total{loss="distribution_tvd",status="OK"} 1' in page
    assert 'lossd_rows_total{loss="distribution_tvd"} 4' in page
    assert "lossd_received_bytes_total 160" in page and "lossd_sent_bytes_total 80" in page


@pytest.mark.parametrize("direction", ["up", "down"])
def test_the_client_repeats_a_range_whose_connection_is_cut(client, direction):
    with Proxy(client.address) as proxy, lossd.Client(proxy.address) as through:
        proxy.cut_after(direction, 3 << 20)
        out = tvd(through, 32, 50_000)
    assert proxy.cuts == 1 and out.loss == 25_000 and (out.grad == 1 / 64).all()
