import contextlib
import os

import pytest

import lossd
from tests.trainers import meters

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Leaves the server some of a GPU.


@pytest.fixture(autouse=True)
def _without_telemetry(monkeypatch):
    monkeypatch.setenv("CI", "true")  # Otherwise TRL reports each trainer to the Hub.


@pytest.fixture(scope="session")
def server(backend, tmp_path_factory):
    with meters.Server(tmp_path_factory.mktemp("server") / "log", **backend) as server:
        yield server


@pytest.fixture(scope="session")
def client(server):
    with lossd.Client(server.address, timeout=60) as client:
        yield client


@pytest.fixture(scope="session")
def teachers(client):
    """The models that workers serve, by name."""
    from lossd.worker import Worker
    from tests.trainers import models

    served = {name: models.build(name) for name in models.TEACHERS}
    with contextlib.ExitStack() as stack:
        for name, model in served.items():
            stack.enter_context(Worker(name, model, models.tokenizer(), address=client.address))
            client.teacher(name, None, wait=30)
        yield served
