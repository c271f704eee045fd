"""Servers for the tests. Every test that takes `client` runs on each back end."""

import functools
import shutil
import subprocess

import hypothesis
import pytest
import torch

import lossd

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
def client(backend):
    with lossd.local_server(**backend, workspace="256MiB") as address, lossd.Client(address) as c:
        yield c


@pytest.fixture(scope="session")
def cramped_client(backend):
    """Of a server that takes three rows at a time, and can hold G for only a few dozen."""
    with (
        lossd.local_server(**backend, workspace="64KiB", chunk_rows=3) as address,
        lossd.Client(address) as c,
    ):
        yield c


@pytest.fixture(params=["cpu", "cuda"])
def tensor_device(request):
    """Where the trainer's tensors are."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device(request.param)
