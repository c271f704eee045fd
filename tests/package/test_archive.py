"""The server's archive."""

import re
import shutil

import pytest
import yaml

from tests.manual import ROOT, text_of
from tests.package.support import SYSTEM_PATH, VERSION, run


def test_every_part_has_the_one_version(dist, home):
    assert run(home / ".local/bin/lossd-server", "--version").split() == ["lossd-server", VERSION]
    assert [f"-{VERSION}" in file.name for file in dist.iterdir()] == [True] * 3
    assert yaml.safe_load(text_of("deploy/helm/lossd/Chart.yaml"))["version"] == VERSION


def test_it_loads_its_own_libraries_whatever_else_is_on_the_path(home):
    root = home / ".local/lib/lossd"
    program = next(root.glob("libexec/*"), root / "bin/lossd-server")
    loaded = run("ldd", program, LD_LIBRARY_PATH=ROOT / ".tools/cpp/lib")
    paths = dict(re.findall(r"(lib[^.\s]+)\S* => (.*)", loaded))
    others = {name for name, path in paths.items() if not path.startswith(str(root))}
    assert {"libgrpc", "libstdc++"} <= paths.keys()
    glibc = {"libc", "libm", "libdl", "librt", "libpthread", "libresolv"}
    assert others <= glibc | {"libcublasLt"}


def test_without_cublas_it_says_what_to_do(home, tmp_path):
    root = shutil.copytree(home / ".local/lib/lossd", tmp_path / "moved")
    program = root / "libexec/lossd-server"
    if not program.exists():
        pytest.skip("needs a build with CUDA")
    (needed,) = re.findall("libcublas.*", run("patchelf", "--print-needed", program))
    run("patchelf", "--replace-needed", needed, "libcublasLt.so.0", program)
    (message,) = run(root / "bin/lossd-server", status=1, PATH=SYSTEM_PATH).splitlines()
    assert "needs libcublasLt.so.0" in message and "./run package --cpu" in message
