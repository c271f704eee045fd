"""The binding in one process with other packages, and with other copies of its libraries."""

import os
import re
import sys

import pytest

import lossd
from tests.manual import ROOT
from tests.package.support import as_user, site_packages, symbols_of

ORDERS = ["lossd torch jax grpc", "torch jax grpc lossd", "grpc jax lossd torch"]
# These load the toolchain's protobuf, Abseil, OpenSSL, c-ares, RE2 and zlib too.
COPIES = [str(ROOT / ".tools/cpp/lib" / name) for name in ("libgrpc++.so", "libdnnl.so")]
# Beside Python's functions, the wheel is meant to share only the C and C++ run times and OpenMP.
COMMON = re.compile(r"/(ld-linux|lib(c|m|stdc\+\+|gcc_s|g?omp))[.-][^/]*$")


@pytest.fixture(scope="module")
def program(python, certificates):
    """The arguments that run neighbours.py against the wheel's server."""
    flags = {"device": "cpu", "workspace": "64MiB"}
    tls = {"tls_cert": certificates / "server.pem", "tls_key": certificates / "server.key"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOSSD_SERVER", str(site_packages(python) / "lossd/_native/bin/lossd-server"))
        with lossd.local_server(**flags) as plain, lossd.local_server(**flags, **tls) as secure:
            patch.undo()
            by_name = secure.replace("127.0.0.1", "localhost")
            yield [ROOT / "tests/package/neighbours.py", plain, by_name, certificates / "ca.pem"]


def bindings_of(folder, *command, **variables):
    """Runs it. Each symbol that the loader bound, with the file that uses it and its supplier."""
    log = {"LD_DEBUG": "bindings", "LD_DEBUG_OUTPUT": folder / "log"}
    as_user(*command, JAX_PLATFORMS="cpu", **log, **variables)
    text = "".join(file.read_text() for file in folder.glob("log.*"))
    return re.findall(r"binding file ([^[]+) \[0\] to ([^[]+) \[0\]: \w+ symbol `([^']+)'", text)


def crossings(bindings):
    """The symbols, other than those of the common libraries, that we borrowed or lent."""

    def is_ours(file):
        return "/site-packages/lossd/" in file

    assert any(is_ours(to) and name.startswith("SSL_new") for _, to, name in bindings)
    common = filter(COMMON.search, {file for binding in bindings for file in binding[:2]})
    crossed = {name for file, to, name in bindings if is_ours(file) != is_ours(to)}
    crossed -= symbols_of(common, only="--defined-only")
    return {name for name in crossed if not re.match("_?Py", name)}


@pytest.mark.parametrize("order", ORDERS)
def test_in_any_order_it_shares_only_the_run_time_and_openmp(trainer, program, order, tmp_path):
    bindings = bindings_of(tmp_path, trainer, *program, *order.split())

    def supplier(user, symbol):
        (path,) = {
            os.path.realpath(to) for file, to, name in bindings if name == symbol and user in file
        }
        return path

    for symbol in ("__cxa_throw", "__cxa_begin_catch", "_Unwind_Resume"):
        assert supplier("lossd/_core", symbol) == supplier("nanobind_backend", symbol)
    for user in ("lossd/_core", "libdnnl.lossd"):
        assert supplier(user, "GOMP_parallel") == supplier("libtorch_cpu", "GOMP_parallel")
    assert crossings(bindings) == set()


@pytest.mark.parametrize(
    ("names", "variables"),
    [
        (["grpc", *COPIES, "lossd"], {}),
        (["grpc", "RTLD_GLOBAL", "lossd", *COPIES], {}),
        (["lossd", "grpc"], {"LD_PRELOAD": ":".join(COPIES)}),
    ],
    ids=["theirs global", "ours global", "theirs preloaded"],
)
def test_it_neither_borrows_from_other_copies_nor_lends(
    trainer, program, names, variables, tmp_path
):
    assert crossings(bindings_of(tmp_path, trainer, *program, *names, **variables)) == set()


@pytest.mark.parametrize("order", ORDERS)
def test_the_checkouts_build_works_in_any_order(program, order):
    as_user(sys.executable, *program, *order.split(), JAX_PLATFORMS="cpu")
