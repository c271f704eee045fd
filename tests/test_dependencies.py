"""The C++ code's dependencies point one way, as docs/architecture.md says."""

import re

import pytest

from tests.manual import ROOT

RPC = ("lossd/v1/", "grpc", "google/protobuf/")
FORBIDDEN = {
    "kernels/**/*": ("lossd/server/", "lossd/client/", *RPC),
    "server/**/*": ("lossd/client/", "cuda", "lossd/kernels/cuda/"),
    "server/*": RPC,
    "client/binding/*": ("lossd/server/", "lossd/client/", "cuda", "lossd/kernels/cuda/", *RPC),
    "client/cpp/**/*": ("lossd/server/", "lossd/kernels/", "cuda"),
    "client/cpp/*.h": ("lossd/client/internal/",),
}


@pytest.mark.parametrize("pattern", FORBIDDEN)
def test_includes(pattern):
    files = [path for path in ROOT.glob(pattern) if path.suffix in (".h", ".cc", ".cu", ".cuh")]
    forbidden = (*FORBIDDEN[pattern], "lossd/tests/", "lossd/bench/")
    assert files
    for path in files:
        for header in re.findall(r'^#include [<"](.*)[>"]', path.read_text(), re.M):
            assert not header.startswith(forbidden), path
