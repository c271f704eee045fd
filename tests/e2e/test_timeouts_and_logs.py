"""What a timeout says, and what a client's text can do to a log."""

import logging
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lossd
from lossd import distribution
from tests.e2e.harness import Server, eventually
from tests.e2e.teachers import Model, Worker

ROWS = np.ones((2, 4), np.float32)
BREAKS = "\n\r\x0b\x0c\x1b\x1e\x7f\x85\x9b\u2028\u2029\u202e\u2066"


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path / "log", device="cpu") as server:
        yield server


@pytest.mark.parametrize("fault", ["freeze", "kill"])
def test_every_call_that_runs_out_of_time_names_its_server_and_its_limit(server, fault):
    client = lossd.Client(server.address, timeout=3)
    head, total = client.put_head("h", ROWS), client.accumulator()
    states = client.put_teacher("t", head, None, [([0, 1], ROWS)])([[0, 1]])
    call = {"hidden": ROWS, "head": head, "labels": [0, 1]}
    client.compute(lossd.CrossEntropy(), **call, accumulator=total)
    opened = client.forward(lossd.CrossEntropy(), **call, accumulator=client.accumulator())
    borrowed = {"hidden": ROWS[None], "head": lossd.BorrowedHead(ROWS), "teacher_hidden": states}
    operations = [
        client.server_info,
        client.list_teachers,
        head.release,
        total.read,
        opened.backward,
        lambda: client.put_head("other", ROWS),
        lambda: client.put_teacher("t", head, None, []),
        lambda: client.teacher("t", None),
        lambda: client.compute(lossd.CrossEntropy(), **call),
        lambda: client.compute_distribution(distribution.TVD(), ROWS, ROWS),
        lambda: lossd.Engine().compute(lossd.JSD(), **borrowed),
    ]
    getattr(server, fault)()
    with ThreadPoolExecutor(len(operations)) as pool:
        errors = [each.exception() for each in list(map(pool.submit, operations))]
    for error in errors:
        assert isinstance(error, lossd.DeadlineExceeded | lossd.Unavailable), errors
        assert str(error).count(f"gave up on {server.address} after its timeout of 3s") == 1, errors


def test_a_server_that_was_never_reached_names_the_connect_timeout(server):
    server.kill()
    with pytest.raises(lossd.Unavailable, match=f"{server.address}.* connect_timeout of 100ms"):
        lossd.Client(server.address, connect_timeout=0.1).list_heads()


def test_a_wait_for_a_teacher_names_its_limit(server):
    with lossd.Client(server.address, timeout=3) as client:
        with pytest.raises(lossd.NotFound, match=f"{server.address} has no .* wait of 200ms"):
            client.teacher("absent", None, wait=0.2)
        head = client.put_head("h", ROWS)
        states = client.put_teacher("t", head, None, [([0, 1], ROWS)])([[0, 1]])
        server.restart()
        with pytest.raises(lossd.NotFound, match=f"{server.address} after its timeout of 3s"):
            client.compute(lossd.JSD(), hidden=ROWS[None], head=head, teacher_hidden=states)


def test_a_clients_text_stays_on_its_line_of_the_servers_log(server):
    with lossd.Client(server.address) as client:
        Worker(client, f"é{BREAKS}名", Model()).kill()
    eventually(lambda: b"has left" in server.log_path.read_bytes(), "the worker's end is logged")
    log = server.log_path.read_bytes().decode()
    assert all(re.match(r"[IWE]\d{4} ", line) and line.isprintable() for line in log.splitlines())
    assert re.search(r'"é\S*\\u0085\S*\\u2028\\u2029\S*名" has joined', log)


def test_and_of_the_workers(caplog):
    import lossd.worker  # noqa: F401

    logging.getLogger("lossd.worker").warning("%s: 100%%", f"é{BREAKS}")
    (message,) = caplog.messages
    assert message.isprintable() and message.startswith("é\\n\\r") and message.endswith(": 100%")
