import contextlib
import itertools

import pytest

import lossd
from tests.e2e.harness import Server


@pytest.fixture
def start(backend, tmp_path):
    """start(**flags) gives a server of the test's own, and a client of it."""
    numbers = itertools.count()
    with contextlib.ExitStack() as stack:

        def start(**flags):
            log = tmp_path / f"server-{next(numbers)}.log"
            server = stack.enter_context(Server(log, **backend, **flags))
            return server, stack.enter_context(lossd.Client(server.address, timeout=60))

        yield start
