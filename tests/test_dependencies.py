"""The C++ code's dependencies point one way, as docs/architecture.md says."""

import re

import pytest

from tests.manual import ROOT

RPC = ("lossd/v1/", "grpc", "google/protobuf/")
FORBIDDEN = {
    "kernels/**/*": ("lossd/server/", "lossd/client/", *RPC),
    "server/**/*": ("lossd/client/", "cuda", "lossd/kernels/cuda/"),
    "client/binding/*": ("lossd/server/", "cuda", "lossd/kernels/cuda/", "grpc"),
    "client/cpp/**/*": ("lossd/server/", "cuda"),
    "kernels/api/*": ("cuda",),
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


def test_the_clients_folders_include_downwards():
    """Any may include the public headers, which include no folder. Of the kernels, only api/."""
    order = ("calls", "teachers", "heads", "tensors", "transport")
    for path in sources("client/cpp/**/*"):
        is_public = path.parent.name == "cpp"
        below = order if is_public else order[order.index(path.parent.name) :]
        allowed = () if is_public and path.suffix == ".h" else below
        for header in includes(path):
            assert header.startswith("lossd/kernels/api/") or "lossd/kernels" not in header, path
            if folder := re.fullmatch(r"lossd/client/(\w+)/.*", header):
                assert folder[1] in allowed, (path, header)


def test_the_api_stands_alone():
    for path in sources("kernels/api/*"):
        own = [header for header in includes(path) if header.startswith("lossd/")]
        assert all(header.startswith("lossd/kernels/api/") for header in own), path
