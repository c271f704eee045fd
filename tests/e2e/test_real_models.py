"""Real hidden states have outliers and a large common direction, which synthetic ones lack."""

import os

import pytest
import torch

import lossd
from tests import bounds, calls, oracle
from tests.oracle import Head

pytestmark = pytest.mark.both_routes


@pytest.fixture(scope="module")
def states():
    if path := os.environ.get("LOSSD_REAL_STATES"):
        return torch.load(path)
    from scripts.real_states import real_states

    return real_states(rows=96, vocab=None)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "objective", [lossd.JSD(), lossd.KL(reverse=True, temperature=2.0, hard_weight=0.5)], ids=str
)
def test_gpt2_into_distilgpt2_meets_the_bounds(client, states, objective, dtype):
    call = {
        "hidden": states["student_hidden"].to(dtype),
        "head": Head(states["student_weight"].to(dtype)),
        "teacher_hidden": states["teacher_hidden"].to(dtype),
        "teacher_head": Head(states["teacher_weight"].to(dtype)),
        "labels": states["labels"],
    }
    calls.check(client, objective, call)


@pytest.mark.usefixtures("fp8")
@pytest.mark.parametrize(
    "objective", [lossd.JSD(), lossd.KL(), lossd.CrossEntropy()], ids=calls.label
)
def test_fast_gradients_meet_their_bound(client, states, objective, record_property):
    call = {
        "hidden": states["student_hidden"],
        "head": Head(states["student_weight"]),
        "labels": states["labels"],
    }
    if not isinstance(objective, lossd.CrossEntropy):
        call |= {
            "teacher_hidden": states["teacher_hidden"],
            "teacher_head": Head(states["teacher_weight"]),
        }
    actual = calls.run(client, objective, call, precision="fast")
    expected = oracle.evaluate(objective, **call)
    bounds.assert_values(actual, expected)
    for name in ("grad_input", "grad_weight"):
        ours, exact = getattr(actual, name), getattr(expected, name)
        record_property(name, float((ours - exact).norm() / exact.norm()))
        bounds.assert_within(ours, exact, bounds.FAST_BOUND, name)
