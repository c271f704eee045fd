"""usage: licenses.py FOLDER BUILD FILE...

Copies into FOLDER/PACKAGE/ the licence texts of every package that went into those FILEs of the
build: as a header, as a static library, or as a library that they load. Fails if one has no text.
"""

import csv
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
TOOLS = (ROOT / ".tools").resolve()
# These stay on the machine, as does glibc, whose headers are in the sysroot.
NOT_SHIPPED = re.compile(r"/sysroot/|/(ld-linux.*|lib(c|m|dl|rt|pthread|resolv|cublas\w*))\.so")

Texts = dict[str, bytes]  # By file name.


def inputs_of(build: Path, files: list[str]) -> set[Path]:
    def output(*command: str | Path) -> str:
        return subprocess.check_output(command, cwd=build, text=True)

    ninja = TOOLS / "cpp/bin/ninja"
    linked = output(ninja, "-t", "inputs", "--no-shell-escape", *files).splitlines()
    objects = [name for name in linked if name.endswith(".o")]
    headers = re.findall(r"^ +(.+)", output(ninja, "-t", "deps", *objects), re.M)
    loaded = re.findall(r"=> (/.+) \(", output("ldd", *files))
    if not headers:
        sys.exit(f"ninja has no record of the headers that {build} includes; build it again")
    paths = {(build / name).resolve() for name in {*linked, *headers, *loaded}}
    return {path for path in paths if path.is_file() and not NOT_SHIPPED.search(str(path))}


def read(paths: Iterable[Path]) -> Texts:
    return {path.name: path.read_bytes() for path in paths if path.is_file()}


def conda_texts(record: dict[str, Any]) -> Texts:
    """Conda leaves them in its cache of packages."""
    return read(Path(record["extracted_package_dir"]).glob("info/licenses/**/*"))


def conda_packages(prefix: Path, paths: set[Path]) -> Iterator[tuple[str, set[Path], Texts]]:
    records = [json.loads(file.read_bytes()) for file in prefix.glob("conda-meta/*.json")]
    for record in records:
        used = paths.intersection(prefix / name for name in record["files"])
        if not used:
            continue
        if "GCC-exception" in record.get("license", ""):
            # GCC's packages have its exception alone. The linker's has the GPL that it amends.
            (linker,) = (each for each in records if each["name"].startswith("ld_impl"))
            gpl = conda_texts(linker).get("COPYING3")
            exception = read(prefix.glob("share/licenses/gcc/*"))
            yield "gcc", used, {"COPYING3": gpl, **exception} if gpl and exception else {}
            continue
        yield record["name"], used, conda_texts(record)
        if record["name"] == "prometheus-cpp":  # It has CivetWeb inside, whose header has the text.
            comment, end, _ = (
                (prefix / "include/prometheus/civetweb.h").read_bytes().partition(b"*/")
            )
            yield "civetweb", used, {"LICENSE": comment + end} if b"Permission" in comment else {}


def pip_packages(prefix: Path, paths: set[Path]) -> Iterator[tuple[str, set[Path], Texts]]:
    for info in prefix.glob("lib/python*/site-packages/*.dist-info"):
        if (record := info / "RECORD").exists():
            rows = csv.reader(record.read_text().splitlines())
            if used := paths.intersection(info.parent / row[0] for row in rows):
                texts = read([*info.glob("LICENSE*"), *info.glob("licenses/**/*")])
                yield info.name.split("-")[0], used, texts


def cuda_toolkit(build: Path, paths: set[Path]) -> Iterator[tuple[str, set[Path], Texts]]:
    """The machine's own, from NVIDIA's installer, its Debian or RPM packages, or its wheels."""
    for compiler in build.glob("CMakeFiles/*/CMakeCUDACompiler.cmake"):
        settings = dict(re.findall(r'CMAKE_CUDA_COMPILER_(\w+) "(.*)"', compiler.read_text()))
        root = Path(settings["TOOLKIT_ROOT"]).resolve()
        used = {path for path in paths if root in path.parents and ROOT not in path.parents}
        release = "-".join(settings["VERSION"].split(".")[:2])
        texts: Texts = {}
        for part, wheel in (("cudart", "runtime"), ("cccl", "cccl")):
            places = [
                *map(Path, filter(None, [os.environ.get("LOSSD_CUDA_LICENSE")])),
                root / "EULA.txt",
                Path(f"/usr/share/doc/cuda-{part}-{release}/copyright"),
                Path(f"/usr/share/licenses/cuda-{part}-{release}/LICENSE"),
                *root.glob(f"*/nvidia_cuda_{wheel}-*.dist-info/licenses/*"),
                *root.parent.parent.glob(f"nvidia_cuda_{wheel}-*.dist-info/licenses/*"),
            ]
            if found := next(filter(Path.is_file, places), None):
                texts[f"LICENSE.{part}"] = found.read_bytes()
        if used and "LICENSE.cudart" not in texts:
            sys.exit(
                f"found no licence text for the CUDA in {root}; name it in $LOSSD_CUDA_LICENSE"
            )
        if used:
            yield "cuda", used, texts


def main(folder: Path, build: Path, files: list[str]) -> None:
    paths = inputs_of(build, files)
    packages = [
        *conda_packages((TOOLS / "cpp").resolve(), paths),
        *conda_packages((TOOLS / "binding").resolve(), paths),
        *pip_packages((TOOLS / "binding").resolve(), paths),
        *cuda_toolkit(build, paths),
    ]
    for name, used, texts in packages:
        if not texts:
            sys.exit(
                f"found no licence text for {name}, which supplies {min(used)}. If conda's cache "
                f"of packages has been cleaned, delete {TOOLS}/*.stamp and build again"
            )
        paths -= used
        (folder / name).mkdir(parents=True, exist_ok=True)
        for file, text in texts.items():
            (folder / name / file).write_bytes(text)
    for path in sorted(paths):
        if TOOLS in path.parents or not {ROOT, build}.intersection(path.parents):
            sys.exit(f"found no licence text for {path}, which belongs to no installed package")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]).resolve(), sys.argv[3:])
