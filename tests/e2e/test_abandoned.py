"""What a finished run leaves makes room for the next, and what a live run uses never does."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import lossd
import lossd.torch
from tests import bounds, calls
from tests.e2e.harness import eventually
from tests.e2e.security import connect
from tests.e2e.teachers import TOKENIZER, Model, Student, Worker, tokens
from tests.e2e.test_security_tenants import TOKENS, tenancy
from tests.faults import raw

SHAPE = (256, 64)  # 64 KiB.
HIDDEN, LABELS = calls.noise(4, 64).float(), torch.arange(4)
METRICS = {"metrics_listen": "127.0.0.1:0"}


def room_for(heads):
    return {"resident_memory": f"{64 * heads + 32}KiB", **METRICS}


def weight(seed):
    return calls.noise(*SHAPE, seed=seed).float()


def names(client):
    return sorted(head.name for head in client.list_heads())


def wait_for_clients(server, count):
    """Each has one stream while it is at rest."""
    eventually(lambda: raw.metric(server, "open_streams") == count, "the server sees who has gone")


@pytest.mark.parametrize("how", ["put_head", "fused_loss"])
def test_runs_go_on_past_the_room_for_their_heads(start, how):
    server, client = start(**room_for(16))
    for run in range(20):
        with lossd.Client(server.address) as own:
            if how == "put_head":
                own.put_head(f"{run:02}", weight(run))
                continue
            loss = lossd.CrossEntropy()
            out = lossd.torch.fused_loss(loss, HIDDEN, weight(run), labels=LABELS, client=own)
            logits = HIDDEN.double() @ weight(run).double().T
            bounds.assert_loss(out.loss, torch.nn.functional.cross_entropy(logits, LABELS))
    assert len(names(client)) == 16
    assert how != "put_head" or names(client)[0] == "04"


KILLED_IN_MID_STEP = """
import sys, numpy as np, lossd
client = lossd.Client(sys.argv[1])
head, total = client.put_head("killed", np.ones((256, 64), np.float32)), client.accumulator()
rows = np.ones((1, 64), np.float32)
client.compute(lossd.CrossEntropy(), hidden=rows, head=head, labels=[0], accumulator=total)
print("ready", flush=True)
input()
"""


def test_a_run_keeps_its_head_and_its_sum_until_it_is_killed(start):
    server, client = start(**room_for(2))
    command = [sys.executable, "-c", KILLED_IN_MID_STEP, server.address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        assert run.stdout.readline() == b"ready\n"
        with pytest.raises(lossd.ResourceExhausted, match="--resident_memory"):
            client.put_head("next", weight(0))
        run.kill()
    wait_for_clients(server, 0)
    head, total = client.put_head("next", weight(0)), client.accumulator()
    client.compute(lossd.CrossEntropy(), hidden=HIDDEN, head=head, labels=LABELS, accumulator=total)
    assert total.read().grad_weight.any() and names(client) == ["next"]


def test_a_head_stays_if_it_is_kept_or_another_client_has_it(start):
    server, client = start(**room_for(4))
    with lossd.Client(server.address) as finished:
        finished.put_head("kept", weight(0), keep=True)
        for name in ("looked up", "put twice", "left"):
            finished.put_head(name, weight(1))
        client.get_head("looked up")
        client.put_head("put twice", weight(1))
    wait_for_clients(server, 1)
    with pytest.raises(lossd.ResourceExhausted):
        client.put_head("can never fit", np.ones((5 * 256, 64), np.float32))
    assert "left" in names(client)
    client.put_head("new", weight(2))
    with pytest.raises(lossd.ResourceExhausted):
        client.put_head("one too many", weight(3))
    assert names(client) == ["kept", "looked up", "new", "put twice"]


def test_a_client_holds_its_heads_again_after_a_restart(start):
    server, client = start(**room_for(1))
    with lossd.Client(server.address) as run:
        head = run.put_head("restored", weight(0))
        server.restart()
        run.compute(lossd.CrossEntropy(), hidden=HIDDEN, head=head, labels=LABELS)
        with pytest.raises(lossd.ResourceExhausted):
            client.put_head("next", weight(1))
    wait_for_clients(server, 0)
    client.put_head("next", weight(1))


def test_a_teacher_without_workers_stays_for_as_long_as_a_client_has_it(start):
    server, client = start(**room_for(2))
    model, large = Model(64), torch.ones(2 * 256, 64)
    with lossd.Client(server.address) as run:
        with lossd.Client(server.address) as own, Worker(own, "big", model):
            teacher, student = run.teacher("big", TOKENIZER), Student(run)
            student.distil(teacher, model, tokens())
        wait_for_clients(server, 1)
        with pytest.raises(lossd.ResourceExhausted):
            client.put_head("large", large)
        student.distil(teacher, model, tokens())
    wait_for_clients(server, 0)
    client.put_head("large", large)
    assert not client.list_teachers()


def test_room_is_made_of_another_tenants_heads_but_not_against_a_quota(tmp_path):
    with tenancy(tmp_path, **room_for(24)) as t:
        for name in ("alice", "carol"):
            with connect(t.server, token=TOKENS[name]) as finished:
                finished.put_head("left", torch.ones(10 * 256, 64))
        wait_for_clients(t.server, 0)
        t.carol.put_head("next", torch.ones(10 * 256, 64))
        assert (names(t.alice), names(t.carol)) == (["left"], ["next"])
        t.bob.put_head("next", torch.ones(10 * 256, 64))
        assert not names(t.alice)
