"""A server that is killed at any point of a run, and a head's traffic behind the backbone."""

import contextlib
import gc
import itertools
import queue
import random
import signal
import threading
import time
import weakref

import pytest
import torch

import lossd
import lossd.torch
from lossd._base.threads import spawn
from lossd.accumulator import Accumulator
from tests import bounds
from tests.e2e.harness import Proxy, eventually
from tests.trainers import loop, meters

POINTS = ("forward", "backward", "flush", "step", "stepped")
VOCAB = 4099
HEAD_BYTES = VOCAB * loop.WIDTH * 4


def train(client, device="cpu", at=lambda step, point: None, micro_batches=(2, 2, 2), dtype=None):
    """The weights at the end. `at` is called before each point."""
    case = loop.Case(tied=True, vocab=VOCAB)
    model = loop.Model(case).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    module = lossd.torch.FusedLinearCrossEntropyLoss(client=client)
    with lossd.torch.HeadAccumulator(model.head) as summed:
        for step, count in enumerate(micro_batches):
            for micro_batch in range(count):
                tokens, labels = (it.to(device) for it in loop.batch(case, step, micro_batch, 0))
                at(step, "forward")
                with torch.autocast(tokens.device.type, dtype, enabled=dtype is not None):
                    loss = module(model.head.weight, model(tokens), labels, model.head.bias)
                at(step, "backward")
                (loss / count).backward()
            at(step, "flush")
            summed.flush()
            at(step, "step")
            optimizer.step()
            at(step, "stepped")
            optimizer.zero_grad()
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().cpu()


@pytest.fixture
def own(backend, tmp_path):
    with meters.Server(tmp_path / "log", **backend) as server, lossd.Client(server.address) as it:
        yield server, it


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("point", POINTS)
def test_a_kill_at_any_point_changes_no_weight(own, tensor_device, point):
    server, client = own
    expected, visits = train(client, tensor_device), itertools.count()

    def at(step, reached):
        if reached == point and (step > 0 or next(visits) == 0):
            server.restart()

    assert_same(train(client, tensor_device, at), expected)


def test_nor_do_kills_in_the_midst_of_calls(own):
    server, client = own
    steps, due = (3,) * 16, queue.SimpleQueue()
    expected, delays = train(client, micro_batches=steps), random.Random(0)

    def harass():
        for delay in iter(due.get, None):
            time.sleep(delay)  # It decides only which call the kill meets.
            server.restart()

    def at(step, point):
        if point == "step" and step % 2:
            due.put(delays.uniform(0, 0.03))

    killer = threading.Thread(target=harass)
    killer.start()
    try:
        assert_same(train(client, at=at, micro_batches=steps), expected)
    finally:
        due.put(None)
        killer.join()


def test_a_step_that_cannot_be_sent_again_is_lost_loudly(own):
    server, _ = own
    with lossd.Client(server.address, replay=0) as client, pytest.raises(lossd.StepLost):
        train(client, at=lambda step, point: point == "flush" and server.restart())


def test_a_flush_that_times_out_can_be_repeated(own):
    server, _ = own
    weight, hidden, labels = torch.eye(4).requires_grad_(), torch.ones(2, 4), torch.arange(2)
    with lossd.Client(server.address, timeout=1) as client:
        module = lossd.torch.FusedLinearCrossEntropyLoss(client=client)
        (expected,) = torch.autograd.grad(module(weight, hidden, labels), weight)
        with lossd.torch.HeadAccumulator(weight) as summed:
            module(weight, hidden, labels).backward()
            server.freeze()
            with pytest.raises(lossd.DeadlineExceeded):
                summed.flush()
            server.process.send_signal(signal.SIGCONT)
            with pytest.raises(lossd.FailedPrecondition, match="last flush"):
                module(weight, hidden, labels)
            summed.flush()
    assert weight.grad.equal(expected)


@pytest.mark.parametrize("through_torch", [False, True])
def test_a_step_whose_discard_fails_does_not_join_the_next(own, through_torch):
    server, _ = own
    weight, hidden, labels = torch.eye(4).requires_grad_(), torch.ones(2, 4), torch.arange(2)
    with lossd.Client(server.address, timeout=1) as client:
        module = lossd.torch.FusedLinearCrossEntropyLoss(client=client)
        (expected,) = torch.autograd.grad(module(weight, hidden, labels), weight)
        summed = lossd.torch.HeadAccumulator(weight) if through_torch else client.accumulator()
        call = dict(hidden=hidden, head=client.put_head("h", weight), labels=labels)

        def add():
            if through_torch:
                return module(weight, hidden, labels).backward()
            return client.compute(lossd.CrossEntropy(), **call, accumulator=summed)

        add()
        server.freeze()
        with contextlib.suppress(lossd.DeadlineExceeded):
            summed.discard()
        server.process.send_signal(signal.SIGCONT)
        add()
        if through_torch:
            summed.flush()
        assert expected.equal(weight.grad if through_torch else summed.read().grad_weight)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
def test_the_gradient_comes_before_the_flush_and_the_weights_go_before_the_loss(
    own, tensor_device, dtype, monkeypatch
):
    server, _ = own
    of_weight = HEAD_BYTES // (2 if dtype else 1)
    peeks, peek = [], Accumulator.peek
    monkeypatch.setattr(Accumulator, "peek", lambda *a, **k: peeks.append(1) or peek(*a, **k))
    with Proxy(server.address) as proxy, lossd.Client(proxy.address) as client:

        def carried(direction):
            return sum(tally[direction] for tally in proxy.carried)

        def at(step, point):
            if point == "flush" and step > 0:
                eventually(lambda: carried("down") > (step + 1) * HEAD_BYTES, "the gradient comes")
            if point == "stepped":
                eventually(lambda: carried("up") > (step + 2) * of_weight, "the weights go")

        train(client, tensor_device, at, dtype=dtype)
        client.versions.settle()
    assert len(peeks) == 1
    assert carried("down") < 4 * HEAD_BYTES and carried("up") < 5 * of_weight


def test_steps_of_other_lengths_than_guessed_are_right(own, tensor_device):
    lengths = (2, 3, 3, 1, 4, 2)
    expected = train(lossd.Engine(), tensor_device, micro_batches=lengths)
    actual = train(own[1], tensor_device, micro_batches=lengths)
    bounds.assert_within(actual, expected, 1e-5, "the weights")


def test_weights_that_change_again_after_the_step_are_the_ones_used(own, monkeypatch):
    def clip(optimizer, *_):
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.data.clamp_(-0.2, 0.2)

    step = torch.optim.SGD.step
    monkeypatch.setattr(torch.optim.SGD, "step", lambda self: (step(self), clip(self)))
    bounds.assert_within(train(own[1]), train(lossd.Engine()), 1e-5, "the weights")


def test_heads_of_ever_new_shapes_do_not_pile_up(own):
    weight, module = torch.eye(40), lossd.torch.FusedLinearCrossEntropyLoss(client=own[1])
    for vocab in range(2, 20):
        module(weight[:vocab], weight[:2], torch.arange(2))
    assert len(own[1].list_heads()) == 4


def test_work_that_fails_in_the_background_frees_its_arrays_without_the_collector():
    held = torch.ones(1)
    gone = weakref.ref(held)
    gc.disable()
    try:
        assert spawn(lambda tensor: tensor[1], held).exception()
        del held
        eventually(lambda: gone() is None, "the tensor is freed")
    finally:
        gc.enable()
