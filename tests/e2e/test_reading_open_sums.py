"""Reading an accumulator without closing it."""

import numpy as np
import pytest
from grpc import StatusCode

from tests import bounds
from tests.e2e.stock import Stock, metrics, noise, refusal

WEIGHT = noise(4096, 256) / 16
HIDDEN, LABELS = noise(3, 256, seed=1), np.array([5, 0, 4095])


@pytest.fixture
def served(start):
    server, _ = start(metrics_listen="127.0.0.1:0")
    with Stock(server) as stock:
        stock.put_head("head", WEIGHT)
        yield server, stock


def contribute(stock, name):
    header = {
        "objective": {"cross_entropy": {"reduction": "sum"}},
        "head": {"name": "head", "version": bytes(16)},
        "outputs": [{"output": "OUTPUT_GRAD_WEIGHT"}],
        "contribution": {"accumulator": "sum", "id": name},
    }
    stock.compute(header, hidden=HIDDEN, labels=LABELS)


def read(stock, expected, keep_open=True):
    fields = {"name": "sum", "dtype": "D_TYPE_FLOAT32", "piece_bytes": 64 << 10}
    return stock.ask(
        "ReadAccumulator", expected_contributions=expected, keep_open=keep_open, **fields
    )


def check(responses, contributions):
    grad = np.exp(HIDDEN.astype(np.float64) @ WEIGHT.T)
    grad /= grad.sum(1, keepdims=True)
    grad[np.arange(len(LABELS)), LABELS] -= 1
    actual = np.frombuffer(bytearray().join(each.data for each in responses), np.float32)
    bounds.assert_loss(actual.reshape(WEIGHT.shape), contributions * grad.T @ HIDDEN, "the sum")


def test_a_sum_stays_open_until_a_read_closes_it(served):
    _, stock = served
    for count in (1, 2):
        contribute(stock, str(count))
        check(read(stock, count), count)
    check(read(stock, 2, keep_open=False), 2)
    check(read(stock, 2), 2)
    code, message = refusal(lambda: contribute(stock, "3"))
    assert code == StatusCode.FAILED_PRECONDITION and "has been read" in message


def test_a_contribution_ends_a_read_that_is_under_way_and_a_retry_does_not(served):
    _, stock = served
    contribute(stock, "1")
    rest = read(stock, 1)
    first = next(rest)
    contribute(stock, "1")
    check([first, *rest], 1)

    rest = read(stock, 1)
    next(rest)
    contribute(stock, "2")
    assert refusal(rest) == (
        StatusCode.FAILED_PRECONDITION,
        'the accumulator "sum" has 2 contributions, but 1 were expected',
    )
    check(read(stock, 2), 2)


def test_polling_leaves_no_trace_in_the_log_or_among_the_calls(served):
    server, stock = served
    log = server.log_path.read_text()
    assert refusal(read(stock, 2))[0] == StatusCode.NOT_FOUND
    contribute(stock, "1")
    assert refusal(read(stock, 2))[0] == StatusCode.FAILED_PRECONDITION
    assert server.log_path.read_text() == log
    calls = [name for name in metrics(server) if name.startswith("lossd_calls_total")]
    assert calls == ['lossd_calls_total{loss="cross_entropy",status="OK"}']
