"""Runs replica_cases.py in a process whose DNS it controls."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a compiler")
def test_the_cases_pass(tmp_path):
    library, records = tmp_path / "fake_dns.so", tmp_path / "records"
    build = ["g++", "-shared", "-fPIC", "-static-libstdc++", "-Wl,--exclude-libs,ALL"]
    subprocess.run([*build, HERE / "fake_dns.cc", "-ldl", "-o", library], check=True)
    records.mkdir()
    ended = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", HERE / "replica_cases.py"],
        env=os.environ | {"LD_PRELOAD": str(library), "FAKE_DNS": str(records)},
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stdout[-6000:] + ended.stderr[-2000:]
