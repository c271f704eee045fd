"""Ctrl-C and the end of a program, while a server is frozen. The client would wait five minutes."""

import signal
import subprocess
import sys

import pytest

START = """
import os, signal, sys, threading
import numpy as np, lossd
client, server, device = lossd.Client(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
rows, labels = np.ones((8192, 2048), np.float32), np.zeros(8192, int)
head, total = client.put_head("h", rows[:5]), client.accumulator()
call = dict(hidden=rows, head=head, labels=labels, accumulator=total)
client.compute(lossd.CrossEntropy(), **call)
def freeze():
    os.kill(server, signal.SIGSTOP)
    while ") T " not in open(f"/proc/{server}/stat").read():
        pass
"""
TORCH = """
import torch, lossd.torch
weight = torch.ones(5, 2048, device=device, requires_grad=True)
module = lossd.torch.FusedLinearCrossEntropyLoss(client=client)
loss = module(weight, weight[:3].detach(), torch.arange(3, device=device))
"""
SUMMED = f"""{TORCH}
summed = lossd.torch.HeadAccumulator(weight)
def step():
    module(weight, weight[:3].detach(), torch.arange(3)).backward()
    summed.flush()
    torch.optim.SGD([weight], 1.0).step()
def flush():
    with summed:
        summed.flush()
"""
WAITS = {
    "call": ("", "client.compute(lossd.CrossEntropy(), **call)"),
    "upload": ("", "client.put_head('large', rows)"),
    "read": ("", "total.read()"),
    "future": ("", "client.submit(lossd.CrossEntropy(), **call).result()"),
    "late backward": ("opened = client.forward(lossd.CrossEntropy(), **call)", "opened.backward()"),
    "teacher": ("", "client.teacher('absent', None, wait=300)"),
    "flush": (SUMMED + "module(weight, weight[:3], torch.arange(3)).backward()", "flush()"),
    "backward": (TORCH, "loss.backward()"),
}


def run(server, program, device="cpu"):
    command = [sys.executable, "-c", program, server.address, str(server.process.pid), str(device)]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=60)
    finally:
        server.process.send_signal(signal.SIGCONT)


def interrupted(before, wait):
    """The timer's thread also shows that the wait has let go of the interpreter's lock."""
    return f"""{START}
{before}
signal.signal(signal.SIGINT, signal.default_int_handler)
freeze()
threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    {wait}
except KeyboardInterrupt:
    print("interrupted")
os.kill(server, signal.SIGCONT)
print(client.compute(lossd.CrossEntropy(), **call | dict(accumulator=None)).live_rows)
"""


@pytest.mark.parametrize("name", [name for name in WAITS if name != "backward"])
def test_ctrl_c_ends_a_wait_and_the_client_goes_on(start, name):
    ended = run(start()[0], interrupted(*WAITS[name]))
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "interrupted\n8192\n", "")


def test_so_it_does_in_a_backward_pass(start, tensor_device):
    ended = run(start()[0], interrupted(*WAITS["backward"]), tensor_device)
    assert (ended.returncode, ended.stdout) == (0, "interrupted\n8192\n"), ended.stderr


@pytest.mark.parametrize("freezes", [False, True])
def test_a_program_ends_cleanly_with_calls_under_way(start, freezes):
    program = f"""{START}
opened = client.forward(lossd.CrossEntropy(), **call)
if {freezes}:
    freeze()
def ask():
    while True:
        client.server_info()
threading.Thread(target=ask, daemon=True).start()
futures = [client.submit(lossd.CrossEntropy(), **call) for _ in range(3)]
"""
    ended = run(start()[0], program)
    assert (ended.returncode, ended.stderr) == (0, "")


def test_an_upload_under_way_holds_up_neither_a_forked_child_nor_an_exit_handler(start):
    program = f"""import atexit
atexit.register(lambda: print(step()))
{START}{SUMMED}
step()
if not os.fork():
    try:
        step()
    except lossd.FailedPrecondition:
        os._exit(0)
print(os.wait()[1])
step()
"""
    ended = run(start()[0], program)
    assert (ended.returncode, ended.stdout) == (0, "0\nNone\n"), ended.stderr


def test_an_exit_handler_waits_for_no_thread_that_the_exit_has_stopped(start):
    """The thread takes the uploads' lock as late as it can, and never lets go of it."""
    program = f"""import atexit
def last():
    begin.set()
    has_lock.wait()
    print(step(), type(pending.exception()).__name__)
atexit.register(last)
{START}{SUMMED}
from lossd._base.threads import spawn
begin, has_lock = threading.Event(), threading.Event()
def late():
    begin.wait()
    with client.versions._lock:
        has_lock.set()
        client.server_info()
pending = spawn(late)
"""
    ended = run(start()[0], program)
    assert (ended.returncode, ended.stdout) == (0, "None FailedPrecondition\n"), ended.stderr
