import pytest
import torch

import lossd
from tests.conftest import has_gpu


@pytest.fixture
def device(backend):
    return torch.device(backend["device"])


@pytest.fixture
def engine(backend):
    """engine(workspace) has the back end's kernels."""
    portable = backend.get("portable_kernels", False)
    return lambda workspace=None: lossd.Engine(workspace, portable_kernels=portable)


@pytest.fixture
def gpu():
    if not has_gpu():
        pytest.skip("needs a GPU")
    return torch.device("cuda")
