"""The server's archive."""

import yaml

from tests.manual import ROOT, text_of
from tests.package.support import GLIBC, VERSION, libraries_of, run


def test_every_part_has_the_one_version(dist, home):
    assert run(home / ".local/bin/lossd-server", "--version").split() == ["lossd-server", VERSION]
    assert [f"-{VERSION}" in file.name for file in dist.iterdir()] == [True] * 3
    assert yaml.safe_load(text_of("deploy/helm/lossd/Chart.yaml"))["version"] == VERSION


def test_it_loads_its_own_libraries_whatever_else_is_on_the_path(home):
    root = home / ".local/lib/lossd"
    paths = libraries_of(root / "bin/lossd-server", LD_LIBRARY_PATH=ROOT / ".tools/cpp/lib")
    assert {"libgrpc", "libstdc++"} <= paths.keys()
    assert {name for name, path in paths.items() if not path.startswith(str(root))} <= GLIBC


def test_its_name_says_whether_it_has_the_cuda_back_end(dist, home):
    (archive,) = dist.glob("lossd-server-*")
    has_kernels = b".nv_fatbin" in (home / ".local/lib/lossd/bin/lossd-server").read_bytes()
    assert archive.name.endswith("-cuda13.tar.gz" if has_kernels else "-cpu.tar.gz")
