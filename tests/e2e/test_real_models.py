"""Real hidden states have outliers and a large common direction, which synthetic ones lack."""

import os

import pytest
import torch

import lossd
from tests import calls
from tests.oracle import Head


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
