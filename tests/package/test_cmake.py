"""The C++ libraries in a user's project, written as docs/install.md says."""

import os
import shutil

import pytest

import lossd
from tests.manual import ROOT, blocks_of
from tests.package.support import VERSION, check_jsd, run

FIND_PACKAGE, FETCH_CONTENT = blocks_of("docs/install.md", "cmake")
TOOLS = blocks_of("docs/install.md", "sh")[2].splitlines()[0]


def configure(folder, example, lines, *options, status=0, **variables):
    shutil.copy(ROOT / f"examples/{example}.cc", folder / "main.cc")
    start = "cmake_minimum_required(VERSION 3.28)\nproject(user CXX)\n"
    (folder / "CMakeLists.txt").write_text(f"{start}add_executable(trainer main.cc)\n{lines}")
    cmake = ["cmake", "-S", folder, "-B", folder / "build", "-GNinja", *options]
    return run("bash", "-c", f'{TOOLS} && "$@"', "_", *cmake, cwd=ROOT, status=status, **variables)


def build(folder):
    run("cmake", "--build", folder / "build", "--parallel", str(len(os.sched_getaffinity(0))))
    return folder / "build"


def without(*packages):
    return [f"-DCMAKE_DISABLE_FIND_PACKAGE_{package}=ON" for package in packages]


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Where lossd is installed. It has been moved there since."""
    folder = tmp_path_factory.mktemp("cmake")
    run("cmake", "--install", ROOT / "build", "--prefix", folder / "first")
    return (folder / "first").rename(folder / "second")


@pytest.fixture
def address(prefix, monkeypatch):
    monkeypatch.setenv("LOSSD_SERVER", str(prefix / "bin/lossd-server"))
    with lossd.local_server(device="cpu", workspace="64MiB") as address:
        yield address


def test_the_installed_client_distils_and_needs_no_cuda(prefix, address, tmp_path):
    lines = FIND_PACKAGE + 'message("version ${lossd_VERSION}.")'
    options = without("CUDAToolkit", "dnnl", "OpenMP")
    log = configure(tmp_path, "remote_jsd", lines, *options, lossd_ROOT=prefix)
    assert f"version {VERSION}." in log
    check_jsd(run(build(tmp_path) / "trainer", address))


def test_the_installed_kernels_distil_and_need_no_grpc(prefix, tmp_path):
    lines = "set(kernels mine.cu)\n" + FIND_PACKAGE.replace("client", "kernels")
    configure(tmp_path, "local_jsd", lines, *without("gRPC", "Protobuf"), lossd_ROOT=prefix)
    check_jsd(run(build(tmp_path) / "trainer", "auto"))


def test_the_installed_operators_need_no_onednn(prefix, tmp_path):
    lines = FIND_PACKAGE.replace("client", "operators")
    configure(tmp_path, "operators", lines, *without("gRPC", "dnnl"), lossd_ROOT=prefix)
    assert run(build(tmp_path) / "trainer") == run(ROOT / "build/bin/operators")


def test_installed_headers_include_only_each_other(prefix, tmp_path):
    lines = [f'#include "{path}"\n' for path in (prefix / "include").rglob("*.h")]
    (tmp_path / "all.cc").write_text("".join(lines))
    needed = run("g++", "-std=c++20", "-MM", f"-I{prefix}/include", tmp_path / "all.cc")
    assert "client.h" in needed and "engine.h" in needed


def test_the_clients_internal_folders_are_not_installed(prefix):
    installed = {path.name for path in (prefix / "include/lossd/client").iterdir()}
    assert installed == {path.name for path in ROOT.glob("client/cpp/*.h")}


def test_a_mistyped_component_is_named(prefix, tmp_path):
    lines = FIND_PACKAGE.replace("client", "kernel")
    log = configure(tmp_path, "local_jsd", lines, status=1, lossd_ROOT=prefix)
    assert "no component kernel, only client, operators, kernels" in log


def test_a_project_that_fetches_the_client_needs_nothing_of_the_kernels(git_url, tmp_path):
    options = without("CUDAToolkit", "dnnl", "xsimd", "OpenMP", "GTest")
    configure(tmp_path, "remote_jsd", FETCH_CONTENT, *options, LOSSD_GIT=git_url)
    rules = (tmp_path / "build/build.ninja").read_text()
    assert "liblossd_client.a" in rules and "lossd_kernels" not in rules


def test_a_project_may_fetch_lossd_from_git(git_url, address, tmp_path):
    shutil.copy(ROOT / "examples/local_jsd.cc", tmp_path)
    lines = FETCH_CONTENT.replace("KERNELS OFF", "KERNELS ON")
    lines += "add_executable(local local_jsd.cc)\ntarget_link_libraries(local lossd::kernels)\n"
    quick = ["-DCMAKE_BUILD_TYPE=Debug", "-DCMAKE_CXX_FLAGS_DEBUG=-O0", "-DLOSSD_CUDA=OFF"]
    configure(tmp_path, "remote_jsd", lines, *quick, LOSSD_GIT=git_url)
    programs = build(tmp_path)
    check_jsd(run(programs / "trainer", address))
    check_jsd(run(programs / "local", "cpu"))
