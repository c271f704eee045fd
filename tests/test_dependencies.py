"""The C++ code's dependencies point one way, as docs/architecture.md says."""

import re

import pytest

from tests.manual import ROOT

RPC = ("lossd/v1/", "grpc", "google/protobuf/")
FORBIDDEN = {
    "kernels/**/*": ("lossd/server/", "lossd/client/", *RPC),
    "server/**/*": ("lossd/client/", "cuda", "lossd/kernels/cuda/"),
    "client/binding/*": ("lossd/server/", "lossd/client/", "cuda", "lossd/kernels/cuda/", *RPC),
    "client/cpp/**/*": ("lossd/server/", "lossd/kernels/", "cuda"),
    "client/cpp/*.h": ("lossd/client/internal/",),
}
# A folder of the server includes only itself and those after it.
SERVER = (".", "rpc", "rpc/handlers", "rpc/messages", "calls", "state", "scheduling", "teachers")
SERVER += ("stores", "tenants", "base")


def sources(pattern):
    files = [path for path in ROOT.glob(pattern) if path.suffix in (".h", ".cc", ".cu", ".cuh")]
    assert files
    return files


def includes(path):
    return re.findall(r'^#include [<"](.*)[>"]', path.read_text(), re.M)


@pytest.mark.parametrize("pattern", FORBIDDEN)
def test_includes(pattern):
    forbidden = (*FORBIDDEN[pattern], "lossd/tests/", "lossd/bench/")
    for path in sources(pattern):
        for header in includes(path):
            assert not header.startswith(forbidden), path


def test_the_servers_folders_include_downwards():
    for path in sources("server/**/*"):
        folder = path.parent.relative_to(ROOT / "server").as_posix()
        assert folder in SERVER, path
        for header in includes(path):
            assert folder.startswith("rpc") or not header.startswith(RPC), path
            if header.startswith("lossd/server/"):
                included = header.removeprefix("lossd/server/").rpartition("/")[0]
                assert included in SERVER[SERVER.index(folder) :], (path, header)
