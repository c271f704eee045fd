"""local_server lives exactly as long as its program."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.e2e.harness import eventually

START = """
import os, signal, sys, time, lossd
signal.signal(signal.SIGINT, signal.default_int_handler)
with lossd.local_server(device="cpu", workspace="64MiB") as address:
"""


def run(body):
    """In a group of its own, as a shell would."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", START + body], start_new_session=True, **pipes)


def test_it_outlasts_a_ctrl_c_that_its_program_catches():
    body = """
    try:
        os.killpg(0, signal.SIGINT)
        time.sleep(60)
    except KeyboardInterrupt:
        print({len(lossd.Client(address).list_heads()) for _ in range(20)})
"""
    with run(body) as program:
        assert program.stdout.read() == "{0}\n"
    assert program.returncode == 0


def has_ended(pid):
    try:
        return ") Z " in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return True


@pytest.mark.parametrize("forks", [False, True])
def test_it_ends_when_its_program_is_killed_though_a_forked_child_lives_on(forks):
    body = f"""
    server = open(f"/proc/self/task/{{os.getpid()}}/children").read()
    if not {forks} or os.fork() == 0:
        print(server, flush=True)
    os.read(0, 1)
    os._exit(0)
"""
    with run(body) as program:
        server = int(program.stdout.readline())
        assert not has_ended(server)
        program.kill()
        eventually(lambda: has_ended(server), "the server ends")
