"""In a small workspace, a call works in its gradients' memory until it writes them."""

import dataclasses

import pytest
import torch

import lossd
from lossd.engine._fused import FusedLoss
from lossd.torch import fused_loss
from tests import bounds, calls, oracle
from tests.calls import label, random_call
from tests.client.python.torch_calls import assert_grads, keywords, leaves, trainable
from tests.routes import EngineOn

SIZES = {"shape": (4, 100), "vocab": 6001, "width": 512}
WORKSPACE = 1200 << 10


@pytest.fixture(autouse=True)
def schedules(monkeypatch):
    """Those of the forward passes, of which the last must have borrowed, and kept some columns."""
    seen, forward = [], FusedLoss.forward

    def record(self, *arguments):
        seen.append(self.schedule)
        return forward(self, *arguments)

    monkeypatch.setattr(FusedLoss, "forward", record)
    yield seen
    borrows, *kept = seen[-1][-3:]
    assert borrows and any(kept)


@pytest.mark.parametrize(
    ("objective", "dtype"),
    [
        (lossd.CrossEntropy(), torch.bfloat16),
        (lossd.LogProbs(temperature=0.8), torch.bfloat16),
        (lossd.DPO(beta=0.02), torch.bfloat16),
        (lossd.KL(), torch.bfloat16),
        (lossd.JSD(hard_weight=0.5), torch.float16),
        (lossd.CrossEntropy(label_smoothing=0.1), torch.float32),
    ],
    ids=label,
)
@pytest.mark.parametrize("softcap", [None, 6.0])
def test_gradients_meet_their_bounds(engine, device, objective, dtype, softcap):
    given = random_call(objective, dtype, **SIZES, bias=softcap is not None)
    if softcap:
        given["head"] = dataclasses.replace(given["head"], softcap=softcap, logit_scale=0.5)
    expected = oracle.evaluate(objective, **given, upstream_scale=-300)
    call = trainable(given, device)
    (fused_loss(objective, **keywords(call), client=engine(WORKSPACE)).loss * -300).backward()
    assert_grads(call, expected)


def test_a_second_backward_pass_projects_again_and_has_the_same_bits(engine, device, schedules):
    call = trainable(random_call(lossd.JSD(), torch.bfloat16, **SIZES), device)
    loss = fused_loss(lossd.JSD(), **keywords(call), client=engine(WORKSPACE)).loss / 3
    first = torch.autograd.grad(loss, leaves(call), retain_graph=True)
    copies = [each.clone() for each in first]
    assert len(schedules) == 1
    second = torch.autograd.grad(loss, leaves(call))
    for each in (first, second):
        assert all(map(torch.equal, each, copies))


def test_under_autocast_it_projects_no_more_often(engine, device, schedules):
    given = random_call(lossd.KL(), torch.bfloat16, **SIZES, bias=False)
    wide = given | {"hidden": given["hidden"].float()}
    call = trainable(wide | {"head": oracle.Head(given["head"].weight.float())}, device)
    with torch.autocast(device.type, torch.bfloat16):
        loss = fused_loss(lossd.KL(), **keywords(call), client=engine(WORKSPACE)).loss
    loss.backward()
    assert len(schedules) == 1
    expected = oracle.evaluate(lossd.KL(), **given)
    for leaf, wanted in zip(leaves(call), (expected.grad_input, expected.grad_weight), strict=True):
        bounds.assert_gradient(leaf.grad, wanted, torch.bfloat16)


def test_compute_with_a_cut_vocabulary(backend):
    call = random_call(lossd.KL(), torch.bfloat16, **SIZES) | {"cut_vocab": True}
    call["head"] = calls.random_head(SIZES["vocab"] + 900, SIZES["width"], torch.bfloat16)
    result = calls.check(EngineOn(backend, WORKSPACE), lossd.KL(), call)
    assert not result.grad_weight[SIZES["vocab"] :].any()
