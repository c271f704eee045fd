"""Commands as a user runs them, away from the checkout, and the call that each package makes."""

import os
import subprocess

import pytest
import torch

from tests.manual import ROOT, text_of

VERSION = text_of("VERSION").strip()
SYSTEM_PATH = "/usr/bin:/bin"


def run(*command, cwd=None, status=0, **variables):
    """Its output. Nothing in its environment leads to the checkout's package or server."""
    own = {name: value for name, value in os.environ.items() if not name.startswith("LOSSD_")}
    own.pop("PYTHONPATH", None)
    ended = subprocess.run(
        command,
        cwd=cwd or "/",
        env=own | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=1800,
    )
    assert ended.returncode == status, ended.stdout
    return ended.stdout


def snapshot(folder):
    """Makes `folder` a git repository of the source as it is now, committed or not."""
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run(*git, "init", "--bare", "--initial-branch=main", folder)
    git += [f"--git-dir={folder}", f"--work-tree={ROOT}"]
    run(*git, "add", "--all", "--", ":(exclude,glob).*/**", cwd=ROOT)
    run(*git, "commit", "--no-gpg-sign", "--message=Snapshot", cwd=ROOT)
    return folder.as_uri()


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
