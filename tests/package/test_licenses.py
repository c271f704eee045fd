"""The licence texts that go with the wheel and the archive."""

import json
import shutil
import sys

import pytest

from tests.manual import ROOT
from tests.package.support import VERSION, run, site_packages

SERVER = {
    "c-ares": "MIT License",
    "civetweb": "the Civetweb developers",
    "gcc": "GNU GENERAL PUBLIC LICENSE",
    "libabseil": "Apache License",
    "libgrpc": "Apache License",
    "libprotobuf": "Google Inc.",
    "libre2-11": "The RE2 Authors",
    "libzlib": "Mark Adler",
    "onednn": "Xbyak",
    "openssl": "Apache License",
    "prometheus-cpp": "Jupp Mueller",
    "xsimd": "QuantStack",
    "yaml-cpp": "Jesse Beder",
}
CUDA = {"cuda": "NVIDIA", "cutlass": "NVIDIA"}
BINDING = {
    "jaxlib": "Apache License",
    "nanobind": "Wenzel Jakob",
    "python": "PYTHON SOFTWARE FOUNDATION",
    "xxhash": "Yann Collet",
}


def check(folder, phrases, dist):
    for name, phrase in (phrases | (CUDA if any(dist.glob("*-cuda*")) else {})).items():
        assert any(phrase.encode() in file.read_bytes() for file in folder.glob(f"{name}/*")), name
    assert "RUNTIME LIBRARY EXCEPTION" in (folder / "gcc/RUNTIME.LIBRARY.EXCEPTION").read_text()


def test_the_wheel_has_them(python, dist):
    check(site_packages(python) / f"lossd-{VERSION}.dist-info/licenses", SERVER | BINDING, dist)


def test_the_archive_has_them(home, dist):
    check(home / ".local/lib/lossd/licenses", SERVER, dist)


@pytest.fixture
def project(tmp_path):
    """A built program that includes one header, which is in its toolchain's folder."""
    (tmp_path / "scripts").mkdir()
    shutil.copy(ROOT / "scripts/licenses.py", tmp_path / "scripts")
    prefix = tmp_path / ".tools/cpp"
    for folder in ("bin", "include", "conda-meta"):
        (prefix / folder).mkdir(parents=True)
    (prefix / "bin/ninja").symlink_to(shutil.which("ninja"))
    (prefix / "include/tiny.h").write_text("int main() {}")
    (tmp_path / "main.c").write_text('#include ".tools/cpp/include/tiny.h"')
    (tmp_path / "build.ninja").write_text(
        "rule cc\n command = gcc -MD -c $in -o $out\n depfile = main.d\n deps = gcc\n"
        "rule link\n command = gcc -Wl,--as-needed $in -o $out\n"
        "build main.o: cc main.c\nbuild main: link main.o\n"
    )
    run("ninja", cwd=tmp_path)
    return tmp_path


def test_a_header_without_a_text_fails_the_build(project):
    collect = [sys.executable, project / "scripts/licenses.py", project / "out", project, "./main"]
    assert "tiny.h, which belongs to no installed package" in run(*collect, status=1)

    record = {"name": "tiny", "files": ["include/tiny.h"], "extracted_package_dir": str(project)}
    (project / ".tools/cpp/conda-meta/tiny.json").write_text(json.dumps(record))
    assert "no licence text for tiny" in run(*collect, status=1)

    (project / "info/licenses").mkdir(parents=True)
    (project / "info/licenses/COPYING").write_text("Its terms")
    run(*collect)
    assert (project / "out/tiny/COPYING").read_text() == "Its terms"
