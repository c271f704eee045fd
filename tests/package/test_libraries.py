"""The wheel's native files."""

import os
import re
import shutil
from pathlib import Path

import pytest

from tests.manual import ROOT
from tests.package.support import GLIBC, libraries_of, run, site_packages, symbols_of

BINDING, SERVER = "_core.abi3.so", "_native/bin/lossd-server"
SHARED = {"libstdc++", "libgcc_s", "libgomp"}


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


def test_no_other_copy_of_a_library_has_a_name_that_ours_offer_or_seek(package):
    def defined(libraries):
        copies = [ROOT / ".tools/cpp/lib" / file.name.replace(".lossd", "") for file in libraries]
        return symbols_of(copies, only="--defined-only")

    bundled = set(package.glob("_native/lib/*.so.*"))
    shared = {file for file in bundled if file.name.split(".")[0] in SHARED}
    theirs = defined(bundled - shared) - defined(shared)
    assert {"grpc_init", "SSL_new", "deflate", "ares_init", "dnnl_sgemm"} <= theirs
    assert symbols_of([package / BINDING, *bundled - shared]) & theirs == set()
