"""Servers for the tests. Every test that takes `client` runs on each back end.

One that is marked both_routes, and not also served, runs on an Engine too.
"""

import contextlib
import functools
import shutil
import subprocess

import hypothesis
import pytest
import torch

import lossd
from tests.routes import EngineOn

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25
)
hypothesis.settings.load_profile("seeded")

BACKENDS = {
    "cpu": {"device": "cpu"},
    "cuda": {"device": "cuda"},
    "cuda-portable": {"device": "cuda", "portable_kernels": True},
}


@functools.cache
def has_gpu():
    smi = shutil.which("nvidia-smi")
    return smi is not None and subprocess.run([smi, "-L"], capture_output=True).returncode == 0


def pytest_addoption(parser):
    parser.addoption("--backends", default=",".join(BACKENDS), help="those to test, with commas")


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        names = metafunc.config.getoption("backends").split(",")
        metafunc.parametrize("backend", names, indirect=True, scope="session")
    marks = {mark.name for mark in metafunc.definition.iter_markers()}
    if "route" in metafunc.fixturenames and "both_routes" in marks and "served" not in marks:
        metafunc.parametrize("route", ["server", "engine"], indirect=True, scope="session")


@pytest.fixture(scope="session")
def route(request):
    return getattr(request, "param", "server")


@pytest.fixture(scope="session")
def backend(request):
    """The flags that choose a back end."""
    flags = BACKENDS[request.param]
    if flags["device"] == "cuda" and not has_gpu():
        pytest.skip("needs a GPU")
    return flags


@pytest.fixture(scope="session")
def fp8(backend):
    """For tests of precision="fast"."""
    if backend["device"] == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with fp8")


@pytest.fixture(scope="session")
def hopper(backend):
    if backend != BACKENDS["cuda"] or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper's kernels")


@pytest.fixture(scope="session")
def connect(backend):
    """connect(**flags) is a client of the one server that has them."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def connect(**flags):
            address = stack.enter_context(lossd.local_server(**backend, **flags))
            return stack.enter_context(lossd.Client(address))

        yield connect


@pytest.fixture(scope="session")
def client(backend, route, connect):
    return EngineOn(backend) if route == "engine" else connect(workspace="256MiB")


@pytest.fixture(scope="session")
def cramped_client(backend, route, connect):
    """Takes a few rows at a time, and can hold G for only a few dozen."""
    if route == "engine":
        return EngineOn(backend, "64KiB")
    return connect(workspace="64KiB", chunk_rows=3)


@pytest.fixture(params=["cpu", "cuda"])
def tensor_device(request):
    """Where the trainer's tensors are."""
    if request.param == "cuda" and not has_gpu():
        pytest.skip("needs a GPU")
    return torch.device(request.param)
