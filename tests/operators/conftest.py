import pytest

from tests.operators.support import DTYPES, Arena

LAYOUTS = {"dense": {}, "unaligned": {"offset": 1}, "padded": {"padding": 8}}


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request):
    return request.param


@pytest.fixture(params=LAYOUTS.values(), ids=LAYOUTS)
def arena(request, tensor_device, dtype):
    """Of each dtype and layout, on each back end."""
    made = Arena(tensor_device, dtype, **request.param)
    yield made
    made.check()


@pytest.fixture
def plain(tensor_device):
    """Of dense float32, on each back end."""
    made = Arena(tensor_device)
    yield made
    made.check()
