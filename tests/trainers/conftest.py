import contextlib
import os

import pytest

import lossd
from tests.routes import EngineOn
from tests.trainers import meters

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Leaves the server some of a GPU.


@pytest.fixture(autouse=True)
def _without_the_hub(monkeypatch):
    monkeypatch.setenv("CI", "true")  # Otherwise TRL reports each trainer to it.
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")  # Or a student on a GPU downloads its kernels.


@pytest.fixture(scope="session")
def server(backend, tmp_path_factory):
    with meters.Server(tmp_path_factory.mktemp("server") / "log", **backend) as server:
        yield server


@pytest.fixture(scope="session")
def served(server):
    with lossd.Client(server.address, timeout=60) as client:
        yield client


@pytest.fixture(scope="session")
def client(backend, route, served):
    return EngineOn(backend) if route == "engine" else served


@pytest.fixture(scope="session")
def teachers(served):
    """The models that workers serve, by name."""
    from lossd.worker import Worker
    from tests.trainers import models

    built = {name: models.build(name) for name in models.TEACHERS}
    with contextlib.ExitStack() as stack:
        for name, model in built.items():
            stack.enter_context(Worker(name, model, models.tokenizer(), address=served.address))
            served.teacher(name, None, wait=30)
        yield built


@pytest.fixture(scope="session")
def served_families(served):
    """Likewise, each with its own tokenizer."""
    from lossd.worker import Worker
    from tests.trainers import across

    built = {name: across.build(name) for name in across.TEACHERS}
    with contextlib.ExitStack() as stack:
        for name, model in built.items():
            stack.enter_context(Worker(name, model, across.tokenizer(name), address=served.address))
            served.teacher(name, None, wait=30)
        yield built


@pytest.fixture
def families(server, served_families, monkeypatch):
    """An Engine finds their names too."""
    monkeypatch.setenv("LOSSD_ADDRESS", server.address)
    return served_families
