"""docs/adding-a-loss.md, followed in a copy of the source, gives a loss that is right."""

import os
import re
import shlex
import shutil
import sys

import pytest

import lossd
from tests.manual import ROOT, block_with, blocks_of
from tests.package.support import run

PAGE = "docs/adding-a-loss.md"
SOURCE = ("client", "cmake", "kernels", "proto", "server", "tests")
FILES = ("CMakeLists.txt", "VERSION", "pyproject.toml")
# The settings that say where the checkout's build found its tools.
TOOLS = "CMAKE_PREFIX_PATH|CMAKE_CXX_COMPILER|CMAKE_AR|CMAKE_RANLIB|Python_EXECUTABLE"


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    """Patched, with new stubs, and ready to build."""
    folder = tmp_path_factory.mktemp("lossd")
    for name in SOURCE:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so", "*.pyc"))
    for name in FILES:
        shutil.copy(ROOT / name, folder)
    (folder / "patch").write_text("".join(blocks_of(PAGE, "diff")))
    run("git", "apply", "patch", cwd=folder)

    # As `./run stubs` does, but with the protoc that is at hand.
    run("buf", "breaking", "proto", "--against", "proto/baseline.binpb", cwd=folder)
    run("buf", "lint", "proto", cwd=folder)
    run("protoc", "-Iproto", "--python_out=client/python", "lossd/v1/objective.proto", cwd=folder)

    cache = (ROOT / "build/CMakeCache.txt").read_text()
    options = [f"-D{each}" for each in re.findall(rf"^(?:{TOOLS}):.*", cache, re.M)]
    options.append(f"-DCMAKE_PROJECT_INCLUDE={folder}/tests/docs/new_loss/quick.cmake")
    run("cmake", "-B", "build", "-G", "Ninja", *options, cwd=folder)
    return folder


def build(copy, *targets):
    run("ninja", "-C", copy / "build", f"-j{len(os.sched_getaffinity(0))}", *targets)


def python(copy, binding, *arguments):
    shutil.copy(binding, copy / "client/python/lossd")
    variables = {
        "PYTHONPATH": copy / "client/python",
        "LOSSD_SERVER": copy / "build/bin/lossd-server",
    }
    return run(sys.executable, *arguments, cwd=copy, **variables)


def test_the_engine_agrees_with_the_oracle(copy):
    build(copy, "run_pairs")
    assert "agrees" in python(copy, lossd._core.__file__, "-m", "tests.docs.new_loss.compare")


def test_the_client_compiles(copy):
    build(copy, "include/lossd/v1/objective.pb.h")
    flags = ("-std=c++20", "-fsyntax-only", "-Ibuild/include")
    run("g++", *flags, "client/cpp/calls/batch.cc", cwd=copy)


@pytest.mark.skipif("LOSSD_TEST_REBUILD" not in os.environ, reason="for ./run newloss")
def test_the_pages_own_tests_pass_on_both_routes(copy):
    build(copy, "lossd-server", "lossd-binding")
    (arguments,) = re.findall(r"^\./run test (.*)", block_with(PAGE, "./run test", "sh"), re.M)
    command = ("-m", "pytest", "--verbose", "--backends=cpu", *shlex.split(arguments))
    report = python(copy, copy / "build/python/_core.abi3.so", *command)
    for route in ("server", "engine"):
        assert re.search(rf"{route}-DPOP.* PASSED", report), report
