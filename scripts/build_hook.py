"""Hatchling's hook, which puts the binding, the server and their libraries into the wheel.

It builds them as ./run would, unless $LOSSD_BUILD names a folder in which they have been built.
"""

import contextlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SERVER, BINDING = "bin/lossd-server", "python/_core.abi3.so"
# As deep as build/, or the compiler's cache would miss.
OWN_BUILD = "build-wheel"
# What pip sets for this process, or the user for lossd's own installation, would misdirect the pip
# that installs the toolchain.
_MISLEADING = re.compile(
    r"PYTHON(PATH|NOUSERSITE)|_?PIP_(BUILD_TRACKER|PREFIX|PYTHON|REQUIRE_\w+|ROOT|TARGET|USER)"
)


def compile_native_code(root: Path) -> Path:
    variables = {key: value for key, value in os.environ.items() if not _MISLEADING.fullmatch(key)}
    programs = Path(sys.executable).parent
    if (programs / "pip").exists():  # The machine's other python3 may have none.
        variables["PATH"] = os.pathsep.join([str(programs), *os.get_exec_path()])
    script = (
        "source scripts/setup.sh; only_to_build=1;"
        "say building the server and the binding, which takes ten to twenty minutes on two cores;"
        f"build_for_wheel {OWN_BUILD} -DLOSSD_BUILD_TESTS=OFF;"
        "say packing the wheel"
    )
    command = ["bash", "-euo", "pipefail", "-c", f"exec 2>&1; {script}"]
    with subprocess.Popen(
        command, cwd=root, env=variables, stdout=subprocess.PIPE, text=True, errors="replace"
    ) as build:
        for line in build.stdout or ():
            print(line, end="", file=sys.stderr, flush=True)
            show_progress(line)
    if build.returncode:
        sys.exit("lossd: the server and the binding did not build; the reason is above")
    return root / OWN_BUILD


def show_progress(line: str) -> None:
    """On the terminal, if there is one, since pip hides a build's output unless it fails."""
    if step := re.match(r"\[(\d+)/(\d+)\] (Building|Linking)", line):
        line = f"lossd: compiled {step[1]} of {step[2]} "
    if line.startswith("lossd: ") and not sys.stderr.isatty():
        with contextlib.suppress(OSError), open("/dev/tty", "w") as terminal:
            terminal.write(f"\r\033[K{line}")


def platform_tag(root: Path, package: Path) -> str:
    """Names the newest glibc that any of its files asks for."""
    files = [package / "_core.abi3.so", *package.glob("_native/*/*")]
    (readelf,) = root.glob(".tools/cpp/bin/*-readelf")
    needs = subprocess.check_output([readelf, "--version-info", *files], text=True)
    minor = max(map(int, re.findall(r"Name: GLIBC_2\.(\d+)\S* +Flags", needs)))
    return f"manylinux_2_{minor}_{platform.machine()}"


class NativeHook(BuildHookInterface[Any]):
    stage: Path | None = None

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if sys.platform != "linux":
            sys.exit(f"lossd runs only on Linux, not {sys.platform}; use a Linux container or WSL")
        if version == "editable":  # ./run links the binding into it.
            return
        root = Path(self.root)
        build = Path(os.environ.get("LOSSD_BUILD") or compile_native_code(root)).resolve()
        self.stage = Path(tempfile.mkdtemp())
        package, licenses = self.stage / "lossd", self.stage / "licenses"
        collect = [sys.executable, str(root / "scripts/licenses.py"), str(licenses), str(build)]
        subprocess.run([*collect, SERVER, BINDING], check=True)
        subprocess.run([root / "scripts/stage_wheel.sh", build, package], check=True)
        build_data["pure_python"] = False
        build_data["tag"] = f"cp310-abi3-{platform_tag(root, package)}"
        build_data["force_include"] |= {
            str(package): "lossd",
            str(licenses): f"lossd-{self.metadata.version}.dist-info/licenses",
        }

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if self.stage:
            shutil.rmtree(self.stage)
