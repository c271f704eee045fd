"""What a head's rows have in common cancels in grad_input, but would not once G is rounded."""

import pytest
import torch

import lossd
from tests import bounds, calls, oracle

pytestmark = pytest.mark.both_routes

RATIO = 30  # |W| / |W - mean row|
OBJECTIVES = [lossd.KL(), lossd.JSD(), lossd.CrossEntropy(), lossd.DPO(), lossd.GRPO()]


def with_common_row(objective, dtype, vocab=2003, width=64, spread=2, **head):
    call = calls.random_call(objective, shape=(4, 9), width=width, vocab=vocab, bias=False)
    own = spread * call["head"].weight
    common = calls.noise(width, seed=11)
    common *= (RATIO**2 - 1) ** 0.5 * own.norm() / vocab**0.5 / common.norm()
    call["head"] = oracle.Head((own + common).to(dtype), **head)
    call["hidden"] = call["hidden"].to(dtype)
    if "teacher_head" in call:
        teacher = (spread * call["teacher_head"].weight).to(dtype)
        call |= {
            "teacher_head": oracle.Head(teacher),
            "teacher_hidden": call["teacher_hidden"].to(dtype),
        }
    return calls.without(call, "old_log_probs")


def check(client, objective, call, bound, **outputs):
    actual = calls.run(client, objective, call, grad_input_dtype="float32", **outputs)
    expected = oracle.evaluate(objective, **call)
    bounds.assert_within(actual.grad_input, expected.grad_input, bound, "grad_input")


@pytest.mark.parametrize("dtype", bounds.DTYPES, ids=calls.label)
@pytest.mark.parametrize("objective", OBJECTIVES, ids=calls.label)
def test_grad_input_keeps_its_bound(client, objective, dtype):
    check(client, objective, with_common_row(objective, dtype), bounds.GRADIENT_BOUNDS[dtype])


@pytest.mark.parametrize("objective", OBJECTIVES, ids=calls.label)
def test_and_that_of_fast_precision(client, fp8, objective):
    call = with_common_row(objective, torch.bfloat16)
    check(client, objective, call, bounds.FAST_BOUND, precision="fast")


@pytest.mark.parametrize("spread", [0.1, 2, 10])
@pytest.mark.parametrize("objective", [lossd.KL(), lossd.CrossEntropy()], ids=calls.label)
def test_and_over_a_real_vocabulary(client, objective, spread):
    call = with_common_row(objective, torch.bfloat16, vocab=128_256, spread=spread)
    check(client, objective, call, bounds.GRADIENT_BOUNDS[torch.bfloat16])


@pytest.mark.parametrize("objective", [lossd.KL(), lossd.DPO()], ids=calls.label)
def test_and_in_little_memory_with_a_scale(cramped_client, objective):
    call = with_common_row(objective, torch.bfloat16, vocab=503, logit_scale=0.5)
    check(cramped_client, objective, call, bounds.GRADIENT_BOUNDS[torch.bfloat16])
