"""The wheel's native files, and how they share a process with other packages'."""

import os
import re
import shutil
from pathlib import Path

import pytest

from tests.manual import ROOT
from tests.package.support import GLIBC, as_user, libraries_of, run, site_packages

BINDING, SERVER = "_core.abi3.so", "_native/bin/lossd-server"
SHARED = {"libstdc++", "libgcc_s", "libgomp"}

WORK = """
import jax.numpy, torch
assert (torch.ones(512, 512) @ torch.ones(512, 512)).sum() == 512**3
assert jax.numpy.ones(3).sum() == 3
"""


@pytest.fixture(scope="module")
def package(python):
    return site_packages(python) / "lossd"


def test_the_wheel_is_small(wheel):
    assert wheel.stat().st_size < 48 << 20


def test_its_tag_names_the_glibc_that_it_needs(wheel, package):
    symbols = run("nm", "--dynamic", package / BINDING, *package.glob("_native/*/*"))
    newest = max(map(int, re.findall(r"@GLIBC_2\.(\d+)", symbols)))
    assert wheel.stem.endswith(f"-cp310-abi3-manylinux_2_{newest}_{os.uname().machine}")


@pytest.mark.parametrize(("file", "shared"), [(SERVER, set()), (BINDING, SHARED)])
def test_it_needs_no_cuda_and_loads_its_own_libraries(package, file, shared):
    needed = run("ldd", package / file, LD_LIBRARY_PATH=ROOT / ".tools/cpp/lib")
    paths = dict(re.findall(r"\s(lib\S+) => (.*)", needed))
    own = {name for name, path in paths.items() if path.startswith(str(package))}
    assert "libdnnl.lossd.so.3" in own and all(".lossd.so" in name for name in own)
    assert {name.split(".")[0] for name in paths.keys() - own} <= GLIBC | shared


@pytest.mark.parametrize("file", [SERVER, BINDING])
def test_it_looks_where_pip_puts_cublas(package, file, tmp_path):
    copy = shutil.copytree(package, tmp_path / "lossd") / file
    (folder := tmp_path / "nvidia/cu13/lib").mkdir(parents=True)
    run("g++", "-shared", "-xc++", "/dev/null", "-o", folder / "libprobe.so")
    run("patchelf", "--add-needed", "libprobe.so", copy)
    assert Path(libraries_of(copy)["libprobe"].split()[0]).resolve().parent == folder


def test_the_binding_exports_only_its_entry(package):
    listed = run("nm", "--dynamic", "--defined-only", "--format=just-symbols", package / BINDING)
    assert listed.split() == ["PyInit__core"]


def test_nothing_looks_in_the_folder_of_its_toolchain(package):
    toolchain = bytes(ROOT / ".tools/cpp")
    assert [file for file in package.glob("_native/lib/*") if toolchain in file.read_bytes()] == []


@pytest.mark.parametrize(
    "order",
    [
        "lossd._core, torch, jax, grpc",
        "torch, jax, grpc, lossd._core",
        "grpc, jax, lossd._core, torch",
    ],
)
def test_in_any_order_the_process_has_one_run_time_and_one_openmp(trainer, order, tmp_path):
    log = {"LD_DEBUG": "bindings", "LD_DEBUG_OUTPUT": tmp_path / "log"}
    as_user(trainer, "-c", f"import {order}\n{WORK}", JAX_PLATFORMS="cpu", **log)
    text = "".join(file.read_text() for file in tmp_path.glob("log.*"))
    pattern = r"binding file ([^[]+) \[0\] to ([^[]+) \[0\]: \w+ symbol `([^']+)'"
    bindings = re.findall(pattern, text)

    def supplier(user, symbol):
        (path,) = {
            os.path.realpath(to) for file, to, name in bindings if name == symbol and user in file
        }
        return path

    for symbol in ("__cxa_throw", "__cxa_begin_catch", "_Unwind_Resume"):
        assert supplier(BINDING, symbol) == supplier("nanobind_backend", symbol)
    for user in (BINDING, "libdnnl.lossd"):
        assert supplier(user, "GOMP_parallel") == supplier("libtorch_cpu", "GOMP_parallel")

    # Nor do we use the process's Abseil or oneDNN, or lend ours.
    ours = str(site_packages(trainer) / "lossd")
    crossing = {name for file, to, name in bindings if (ours in file) != (ours in to)}
    assert {name for name in crossing if re.search("absl|dnnl|lossd", name)} == set()
