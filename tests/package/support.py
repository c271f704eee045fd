"""Commands as a user runs them, away from the checkout, and the call that each package makes."""

import os
import re
import subprocess
import sys
import sysconfig

import pytest
import torch

from tests.manual import ROOT, text_of

VERSION = text_of("VERSION").strip()
SYSTEM_PATH = "/usr/bin:/bin"
GLIBC = {"libc", "libm", "libdl", "librt", "libpthread", "libresolv"}


def run(*command, cwd=None, status=0, **variables):
    """Its output. Nothing in its environment leads to the checkout's package or server."""
    own = {name: value for name, value in os.environ.items() if not name.startswith("LOSSD_")}
    own["LOSSD_EVERY_GPU"] = os.environ.get("LOSSD_EVERY_GPU", "ON")  # For the compiler's cache.
    own.pop("PYTHONPATH", None)
    ended = subprocess.run(
        command,
        cwd=cwd or "/",
        env=own | {name: str(value) for name, value in variables.items()},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=1800,
    )
    assert ended.returncode == status, ended.stdout
    return ended.stdout


def as_user(*command, **variables):
    """Likewise, for one who has installed no other server."""
    return run(*command, **{"HOME": "/nonexistent", "PATH": SYSTEM_PATH, **variables})


def pip(python, *arguments):
    """The command. A dependency that came as source might need a compiler."""
    settings = ["PIP_ONLY_BINARY=:all:", "PIP_NO_BINARY=", "PIP_COMPILE=0"]
    return ["env", *settings, sys.executable, "-m", "pip", "--python", python, *arguments]


def environment(folder, base=sys.executable):
    run(base, "-m", "venv", "--without-pip", folder)
    return folder / "bin/python"


def install(folder, *requirements, base=sys.executable):
    """The Python of a new environment that has only those."""
    python = environment(folder, base)
    run(*pip(python, "install", *requirements))
    return python


def site_packages(python):
    (folder,) = python.parents[1].glob("lib/python*/site-packages")
    return folder


def with_frameworks(python):
    """Lends it our packages, but for the checkout's lossd, which only a .pth file leads to."""
    (site_packages(python) / "frameworks.pth").write_text(sysconfig.get_path("platlib"))
    return python


def snapshot(folder):
    """Makes `folder` a git repository of the source as it is now, committed or not."""
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run(*git, "init", "--bare", "--initial-branch=main", folder)
    git += [f"--git-dir={folder}", f"--work-tree={ROOT}"]
    run(*git, "add", "--all", "--", ":(exclude,glob).*/**", cwd=ROOT)
    run(*git, "commit", "--no-gpg-sign", "--message=Snapshot", cwd=ROOT)
    return folder.as_uri()


def libraries_of(file, **variables):
    """The path of each that it loads, by a name such as libgrpc."""
    return dict(re.findall(r"(lib[^.\s]+)\S* => (.*)", run("ldd", file, **variables)))


def symbols_of(files, only="--extern-only"):
    """The names that they offer to the loader or seek from it, apart from those of versions."""
    listed = run("nm", "--dynamic", "--portability", "--without-symbol-versions", only, *files)
    symbols = [line.split() for line in listed.splitlines() if not line.endswith(":")]
    return {name for name, kind, *_ in symbols if kind != "A"}


def check_jsd(output):
    """Of examples/remote_jsd.cc, or a program that makes the same call."""
    x = torch.tensor([1.0, 2.0], dtype=torch.float64, requires_grad=True)
    q = torch.stack([x[0], x[1], x.sum()]).softmax(0)
    p = torch.tensor([6.0, 4.0, 2.0], dtype=torch.float64).softmax(0)
    loss = sum((side * (2 * side / (p + q)).log()).sum() for side in (p, q)) / 2
    loss.backward()
    lines = [line for line in output.splitlines() if line.startswith(("loss ", "grad_input"))]
    numbers = [float(line.split()[-1]) for line in lines]
    assert numbers == pytest.approx([loss.item(), *x.grad.tolist()], rel=1e-4)
