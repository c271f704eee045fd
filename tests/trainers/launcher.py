"""Starts two ranks."""

import os
import subprocess
import sys

import torch

from tests.manual import ROOT

_VISIBLE, _VISIBLE_TO_SERVERS = "CUDA_VISIBLE_DEVICES", "SERVERS_CUDA_VISIBLE_DEVICES"


def servers_environment():
    """For a server that a rank starts, which sees the GPUs that the test does."""
    variables = dict(os.environ)
    del variables[_VISIBLE]
    if _VISIBLE_TO_SERVERS in variables:
        variables[_VISIBLE] = variables.pop(_VISIBLE_TO_SERVERS)
    return variables


def run_ranks(module, folder, *arguments, **variables):
    """What each has saved."""
    shared = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CI": "true"}
    shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    shared |= {"PYTHONFAULTHANDLER": "1"}
    shared |= {_VISIBLE: ""}  # The ranks train on the CPU; the servers have the GPU.
    if _VISIBLE in os.environ:
        shared[_VISIBLE_TO_SERVERS] = os.environ[_VISIBLE]
    with (folder / "log").open("w") as log:
        ranks = [
            subprocess.Popen(
                [sys.executable, "-m", f"tests.trainers.{module}", folder, number, *arguments],
                cwd=ROOT,
                env=os.environ | shared | variables | {"RANK": number, "LOCAL_RANK": number},
                stdout=log,
                stderr=log,
            )
            for number in "01"
        ]
    try:
        for process in ranks:
            process.wait(600)
    finally:
        for process in ranks:
            process.kill()
    saved, statuses = sorted(folder.glob("?.pt")), [it.returncode for it in ranks]
    # The end of the log has only the other rank's complaint about one that crashed.
    assert len(saved) == 2, f"they ended with {statuses}:\n{(folder / 'log').read_text()}"
    return [torch.load(path) for path in saved]
