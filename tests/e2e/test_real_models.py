"""Real hidden states have outliers and a large common direction, which synthetic ones lack."""

import functools
import os

import pytest
import torch

import lossd
from tests import bounds, calls, oracle
from tests.conftest import has_gpu
from tests.oracle import Head

pytestmark = pytest.mark.both_routes


@pytest.fixture(scope="module")
def states():
    if path := os.environ.get("LOSSD_REAL_STATES"):
        return torch.load(path)
    from scripts.real_states import real_states

    # Hopper projects in int8 only from 512 rows on.
    return real_states(rows=1000, vocab=None) if has_gpu() else real_states(rows=96, vocab=12288)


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
    "objective",
    [
        loss(temperature=temperature)
        for loss in (lossd.JSD, lossd.KL, functools.partial(lossd.KL, reverse=True), lossd.LogProbs)
        for temperature in (1, 2)
    ]
    + [lossd.CrossEntropy()],
    ids=calls.label,
)
def test_fast_precision_meets_its_bounds(client, states, objective):
    call = {
        "hidden": states["student_hidden"],
        "head": Head(states["student_weight"]),
        "labels": states["labels"],
    }
    if isinstance(objective, lossd.JSD | lossd.KL):
        call |= {
            "teacher_hidden": states["teacher_hidden"],
            "teacher_head": Head(states["teacher_weight"]),
        }
    actual = calls.run(client, objective, call, precision="fast")
    bounds.assert_fast(actual, oracle.evaluate(objective, **call))
